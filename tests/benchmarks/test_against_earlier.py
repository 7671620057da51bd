"""This checkout against earlier ones, in one process. AMDTUNE_TEST_EARLIER lists their folders, like PATH."""

import contextlib
import importlib
import operator
import os
import re
import shutil
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import pytest
import torch

import amdtune
from tests.benchmarks import processes
from tests.benchmarks.test_interception import CALLS, ROUNDS, calls_on
from tests.benchmarks.test_models import folder, workload  # noqa: F401

FOLDERS = [Path(each) for each in os.environ.get("AMDTUNE_TEST_EARLIER", "").split(os.pathsep) if each]
FORMS = {"decorator": {}, "graph": {"graph": True, "keep_strides": False}}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Each package under a name of its own. Its kernels keep their version, so that all share one results file."""
    if not FOLDERS:
        pytest.skip("needs AMDTUNE_TEST_EARLIER")
    root, packages = tmp_path_factory.mktemp("earlier"), {}
    sys.path.append(str(root))
    for number, source in enumerate(FOLDERS):
        name = f"amdtune_{number}"
        shutil.copytree(source / "amdtune", root / name)
        for path in (root / name).rglob("*.py"):
            path.write_text(re.sub(r"\bamdtune(?=\.\w| import )", name, path.read_text("utf-8")), "utf-8")
        own_kernels = importlib.import_module(f"{name}.backends.own_kernels")
        own_kernels.kernels = type(sys)("kernels")
        own_kernels.kernels.__file__ = source / "amdtune/kernels/__init__.py"
        packages[source.name] = sys.modules[name]
    return packages


@pytest.mark.parametrize("name", calls_on("cpu"))
@torch.inference_mode()
def test_a_call(name, earlier, device, benchmark, figures):
    call = calls_on(device)[name]
    calls, inside = timeit.Timer(call), contextlib.ExitStack()
    ours, scopes = amdtune.tuned(), {label: package.tuned() for label, package in earlier.items()}
    theirs = {label: [] for label in earlier}

    def time_theirs_and_enter():
        inside.close()
        for label, scope in scopes.items():
            with scope:
                call()
                theirs[label].append(calls.timeit(CALLS))
        inside.enter_context(ours)
        call()

    with inside:
        benchmark.pedantic(lambda: calls.timeit(CALLS), setup=time_theirs_and_enter, rounds=ROUNDS)
    ratios = {k: statistics.median(map(operator.truediv, v, benchmark.stats.stats.data)) for k, v in theirs.items()}
    figures("a call's speed over an earlier checkout's", name, **ratios)


def speed_ups(workload, earlier, in_turn, policy_of):  # noqa: F811
    packages = {**earlier, "this": amdtune}
    models = {label: workload.settled(package, **policy_of(label)) for label, package in packages.items()}
    runs = {**{label: partial(workload.call, model) for label, model in models.items()}, "stock": workload.stock}
    sides = {label: partial(processes.seconds_of, run) for label, run in runs.items()}
    speed = in_turn(sides, processes.rounds_for(workload.name))
    return {label: speed(label, "stock") for label in packages}


@pytest.mark.parametrize("form", FORMS)
def test_a_model(form, workload, earlier, folder, in_turn, figures):  # noqa: F811
    """With the same winners, so that only the core differs. Leaving Triton out saves minutes of compiling."""
    policy = {"backends": ["torch", "hip"], "persist": folder / f"{workload.name}-shared.jsonl", **FORMS[form]}
    ratios = speed_ups(workload, earlier, in_turn, lambda _: policy)
    figures(f"{form}: speed-up over stock, by checkout", workload.name, **ratios)


def test_own_winners(workload, earlier, folder, in_turn, figures):  # noqa: F811
    """Each checkout tunes the model for itself, so that its kernels and the races that it skips count too."""

    def policy_of(label):
        return {"backends": ["torch", "hip", "triton"], "persist": folder / f"{workload.name}-{label}.jsonl"}

    ratios = speed_ups(workload, earlier, in_turn, policy_of)
    figures("own winners: speed-up over stock, by checkout", workload.name, **ratios)
