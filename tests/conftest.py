import os

import pytest
import torch

import amdtune
from amdtune import _private
from amdtune.cli import main
from amdtune.intercept.stay import PROCESS_TALLY
from amdtune.tuning import pending, timing
from tests.fakes import Fakes
from tests.pretend import pretend_gpu  # noqa: F401


def pytest_collection_modifyitems(items):
    for item in items:
        if "benchmark" not in item.fixturenames:  # a warning of ours that a test does not expect is a failure
            item.add_marker(pytest.mark.filterwarnings("error:amdtune"), append=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """Each test has a results file of its own, and must leave no mode behind."""
    path = tmp_path / "results.jsonl"
    monkeypatch.setenv("AMDTUNE_PERSIST", str(path))
    monkeypatch.delenv("AMDTUNE_DISABLE", raising=False)
    torch.manual_seed(0)
    yield path
    amdtune.enable()
    pending.QUEUE.clear()
    PROCESS_TALLY.counts.clear()  # it lists only so many calls
    assert _private.function_modes() == []
    assert _private.dispatch_modes() == []


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fakes(monkeypatch):
    """Candidates with stated costs, and the timer that believes them."""
    fakes = Fakes()
    monkeypatch.setattr(timing, "timer_for", lambda *_: fakes.timer)
    yield fakes
    fakes.remove_all()


@pytest.fixture
def however_small(monkeypatch):
    """Built-in candidates take calls that are too small to gain from them."""
    for name in (
        "own_kernels.LEAST_ELEMENTS",
        "own_kernels.LEAST_MULTIPLY_ADDS",
        "torch.conv._MIN_WORK",
        "torch.gemm._MIN_WORK",
    ):
        monkeypatch.setattr(f"amdtune.backends.{name}", 0)


@pytest.fixture(params=["function", "dispatch"])
def intercept(request):
    return request.param


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def cli(capfd):
    def run(*arguments, status=0):
        capfd.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as error:
            code = error.code
        out, errors = capfd.readouterr()
        assert code == status, errors
        return out, errors

    return run
