"""`compile=True, graph=True, keep_strides=False` and torch.compile, each against stock and from empty caches.

Choose workloads and contenders with `-k`. BENCHMARK_JOBS says how many get ready side by side. Each takes up to 8 GB
of the GPU, and keeps it until all of its workload's contenders have been timed.
BENCHMARK_POLICY adds keywords, as JSON. `{"backends": ["stock"]}` races no kernels, to show what the forms alone gain.
"""

import itertools
import operator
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
JOBS, TURNS = int(os.environ.get("BENCHMARK_JOBS", 1)), 4


def time_in_turns(name, entrants):
    """Of one workload's contenders, once all are ready. They alternate, as a host's speed drifts."""
    rounds = {contender: [] for contender, (_, ready) in entrants.items() if not ready.exception()}
    for _, contender in itertools.product(range(TURNS), rounds):
        rounds[contender] += entrants[contender][0].submit(contenders.take_a_turn).result()
    speeds = {contender: contenders.speed(each) for contender, each in rounds.items()}
    for contender, (process, ready) in entrants.items():
        if contender in speeds:
            print(name, contender, ready.result() | speeds[contender], flush=True)  # a long run may be cut short
        process.shutdown()
    return speeds


@pytest.fixture(scope="module")
def measure(request, tmp_path_factory):
    """Gives a workload's figures for a contender. All the chosen ones start now."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    lock, entrants = tmp_path_factory.getbasetemp() / "gpu.lock", defaultdict(dict)

    def get_ready(process, *args):
        return process.submit(contenders.get_ready, *args, lock).result()

    with ThreadPoolExecutor(len(chosen)) as judges, ThreadPoolExecutor(JOBS) as pool:
        for name, contender in map(operator.itemgetter("name", "contender"), chosen):
            process, folder = processes.new_process(), tmp_path_factory.mktemp(name)
            entrants[name][contender] = process, pool.submit(get_ready, process, name, contender, folder)
        speeds = {name: judges.submit(time_in_turns, name, each) for name, each in entrants.items()}
        yield lambda name, contender: entrants[name][contender][1].result() | speeds[name].result()[contender]
        pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def best():
    """The speed-ups so far, by workload: ours, and those of torch.compile's best mode."""
    return {"compiled": {}, "compile": {}}


@pytest.mark.parametrize(("name", "contender"), list(itertools.product([*workloads.SUITE, GENERATE], [OURS, *MODES])))
def test_against_compile(name, contender, measure, best, benchmark, figures):
    measured = benchmark.pedantic(measure, (name, contender), rounds=1)
    figures("from empty caches", f"{name} {contender}", **measured)
    side = best[column := "compiled" if contender == OURS else "compile"]
    if name != GENERATE:
        side[name] = max(measured["speed_up"], side.get(name, 0))
        figures(SPEED, "geometric mean", **{column: statistics.geometric_mean(side.values())})
        figures(SPEED, name, **{column: side[name]})
    if contender == OURS:
        dtype = torch.bfloat16 if name == GENERATE else workloads.SUITE[name][1]
        rounding = torch.finfo(dtype).eps  # on a small output, stock may be closer than that by luck
        assert measured["error"] <= 2 * max(measured["stock_error"], rounding)
