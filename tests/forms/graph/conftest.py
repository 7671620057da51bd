import pytest
import torch

from amdtune.forms.graph import form as graphs
from amdtune.tuning import timing
from tests.forms.graph.stand_in import StandIn


@pytest.fixture(autouse=True)
def graphs_win(monkeypatch, fakes):
    """The whole-call timer is replaced, so that a graph wins whenever there can be one."""

    def time_whole_call(run):
        return run(), 0.1 if isinstance(run.func.__self__, graphs.Graph) else 1.0

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    with torch.no_grad():
        yield


@pytest.fixture
def gpu(monkeypatch, device):
    """The GPU if there is one, and otherwise a stand-in. `helpers.DEVICE` is its device."""
    if device.type == "cuda":
        return graphs.gpu_of(device)
    stand_in = StandIn()
    monkeypatch.setattr(graphs, "gpu_of", lambda _: stand_in)
    # Models ask, and then leave out their checks of a tensor's values.
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", stand_in.is_capturing)
    return stand_in
