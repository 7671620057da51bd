"""`compile=True, graph=True, keep_strides=False` and torch.compile, each against stock and from empty caches.

Choose workloads and contenders with `-k`. BENCHMARK_JOBS says how many workloads run side by side. Each of a
workload's contenders takes up to 15 GB of the GPU, and twice that on wan-vae and llama-1b-prefill. Give "max-autotune"
a run of its own, with one job: its thousands of timings keep the others from their turns.
BENCHMARK_POLICY adds keywords, as JSON. `{"backends": ["stock"]}` races no kernels, to show what the forms alone gain.
"""

import contextlib
import itertools
import os
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.benchmarks import contenders, processes, workloads
from tests.benchmarks.contenders import GENERATE, OURS
from tests.benchmarks.test_models import SPEED

MODES = ("default", "reduce-overhead", "max-autotune")  # of torch.compile
TURNS = 4


def contest(name, folders, lock):
    """One workload's figures, by contender. They are timed in alternation, as a host's speed drifts."""
    with contextlib.ExitStack() as stack:
        sides = {contender: stack.enter_context(processes.new_process()).submit for contender in folders}
        ready = {side: run(contenders.get_ready, name, side, folders[side], lock) for side, run in sides.items()}
        figures, rounds = {side: each.result() for side, each in ready.items()}, defaultdict(list)
        for _, side in itertools.product(range(TURNS), sides):
            rounds[side] += sides[side](contenders.take_a_turn).result()
        for side, each in figures.items():
            each.update(contenders.speed(rounds[side]))
            print(name, side, each, flush=True)  # a long run may be cut short
    return figures


@pytest.fixture(scope="module")
def contests(request, tmp_path_factory):
    """All the chosen ones start now."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    lock, folders = tmp_path_factory.getbasetemp() / "gpu.lock", defaultdict(dict)
    for chosen in (item.callspec.params for item in request.session.items if item.module is request.module):
        folders[chosen["name"]][chosen["contender"]] = tmp_path_factory.mktemp(chosen["name"])
    with ThreadPoolExecutor(int(os.environ.get("BENCHMARK_JOBS", 1))) as pool:
        yield {name: pool.submit(contest, name, each, lock) for name, each in folders.items()}
        pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def best():
    """The speed-ups so far, by workload: ours, and those of torch.compile's best mode."""
    return {"compiled": {}, "compile": {}}


@pytest.mark.parametrize("contender", [OURS, *MODES])
@pytest.mark.parametrize("name", [*workloads.SUITE, GENERATE, *workloads.MORE])
def test_against_compile(name, contender, contests, best, benchmark, figures):
    measured = benchmark.pedantic(contests[name].result, rounds=1)[contender]
    figures("from empty caches", f"{name} {contender}", **measured)
    side = best[column := "compiled" if contender == OURS else "compile"]
    if name in workloads.SUITE:
        side[name] = max(measured["speed_up"], side.get(name, 0))
        figures(SPEED, "geometric mean", **{column: statistics.geometric_mean(side.values())})
        figures(SPEED, name, **{column: side[name]})
    if contender == OURS:
        dtype = torch.bfloat16 if name == GENERATE else (workloads.SUITE | workloads.MORE)[name][1]
        rounding = torch.finfo(dtype).eps  # on a small output, stock may be closer than that by luck
        assert measured["error"] <= 2 * max(measured["stock_error"], rounding)
