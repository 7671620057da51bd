"""`compile=True, graph=True, keep_strides=False` and torch.compile, each against stock and from empty caches.

Choose workloads and contenders with `-k`. BENCHMARK_JOBS says how many run side by side, each in up to 8 GB of the GPU.
BENCHMARK_POLICY adds keywords, as JSON. `{"backends": ["stock"]}` races no kernels, to show what the forms alone gain.
"""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.benchmarks import contenders, processes, workloads
from tests.benchmarks.contenders import GENERATE, OURS
from tests.benchmarks.test_models import SPEED

MODES = ("default", "reduce-overhead", "max-autotune")  # of torch.compile


def in_a_new_process(*args):
    with processes.new_process() as process:
        return process.submit(contenders.measure, *args).result()


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """All the chosen ones start now."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    items = (item for item in request.session.items if item.module is request.module)
    chosen = [(item.callspec.params["name"], item.callspec.params["contender"]) for item in items]
    lock, new_folder = tmp_path_factory.getbasetemp() / "gpu.lock", tmp_path_factory.mktemp
    with ThreadPoolExecutor(int(os.environ.get("BENCHMARK_JOBS", 1))) as pool:
        yield {job: pool.submit(in_a_new_process, *job, new_folder(job[0]), lock) for job in chosen}
        pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def best():
    """The speed-ups so far, by workload: ours, and those of torch.compile's best mode."""
    return {"compiled": {}, "compile": {}}


@pytest.mark.parametrize("contender", [OURS, *MODES])
@pytest.mark.parametrize("name", [*workloads.SUITE, GENERATE])
def test_against_compile(name, contender, jobs, best, benchmark, figures):
    measured = benchmark.pedantic(jobs[name, contender].result, rounds=1)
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
