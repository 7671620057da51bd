"""The model suite in each form, against stock. Choose models and forms with `-k`."""

import copy
import gc
import os
import statistics
import time
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import amdtune
from amdtune import cli
from amdtune.cli.everywhere import Everywhere
from tests.benchmarks import processes, workloads
from tests.benchmarks.processes import seconds_of

SPEED, FIRST, MEMORY = "speed-up over stock", "seconds for the first call", "peak memory over stock's"
ERROR, BLOCKS = "largest error against fp32, over the output's scale", "speed over the decorator's"
MOST_CALLS_TO_SETTLE, CALLS_TO_STEP_ASIDE = 60, 13


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


class Workload:
    def __init__(self, name, folder):
        self.name, self.results = name, folder / f"{name}.jsonl"
        self.model, self.args, self.kwargs = workloads.build(name)
        self.stock = partial(self.call, self.model)
        wide = copy.deepcopy(self.model).float()
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, (self.args, self.kwargs)
        )
        with torch.inference_mode():
            self.reference = tree_leaves(wide(*args, **kwargs))[0]

    def call(self, model):
        with torch.inference_mode():
            return tree_leaves(model(*self.args, **self.kwargs))[0]

    def within(self, context):
        with context:
            return self.stock()

    def error(self, run):
        return ((run() - self.reference).abs().max() / self.reference.abs().max()).item()

    def require_accuracy(self, form, run, figures):
        error, stock_error = self.error(run), self.error(self.stock)
        figures(ERROR, self.name, stock=stock_error, **{f"{form}_error": error})
        assert error <= 2 * stock_error

    def settled(self, package=amdtune, **policy):
        """A decorated copy that shares the weights, and has its verdict."""
        model = package.tuned(copy.copy(self.model), **{"persist": self.results, **policy})
        for _ in range(MOST_CALLS_TO_SETTLE):
            self.call(model)
            if all(call.form for call in package.report(model).whole_calls):
                break
        for _ in range(3):
            self.call(model)
        return model


@pytest.fixture(scope="module", params=workloads.SUITE)
def workload(request, folder):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    workload = Workload(request.param, folder)
    yield workload
    vars(workload).clear()
    gc.collect()
    torch.cuda.empty_cache()


def peak_memory(run):
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("start", ["stock_alone", "empty_cache", "stored_results"])
def test_first_call(start, workload, folder, benchmark, figures):
    """In a new process. With no results and no compiled kernel; and then with both, when it must time nothing."""
    caches = {"AMDTUNE_PERSIST": str(workload.results), "TRITON_CACHE_DIR": str(folder / f"triton-{workload.name}")}
    caches["XDG_CACHE_HOME"] = str(folder / f"cache-{workload.name}")
    with processes.new_process() as pool:
        job = pool.submit(processes.first_call, workload.name, "stock" if start == "stock_alone" else "tuned", caches)
        seconds, races = benchmark.pedantic(job.result, rounds=1)
    figures(FIRST, workload.name, **{start: seconds})
    os.environ.update({name: caches[name] for name in ("TRITON_CACHE_DIR", "XDG_CACHE_HOME")})
    assert bool(races) == (start == "empty_cache")


def test_eager(workload, in_turn, figures):
    """A decorator, a new `with` block for each call, and the scope that `amdtune run` holds open."""
    model, policy = workload.settled(), {"persist": workload.results}
    everywhere = Everywhere(lambda: amdtune.tuned(**policy), ())
    everywhere.make_scope()

    def in_a_program():
        with everywhere.on_this_thread():
            return seconds_of(workload.stock)

    runs = {"decorator": partial(workload.call, model), "with": lambda: workload.within(amdtune.tuned(**policy))}
    sides = {form: partial(seconds_of, run) for form, run in {**runs, "stock": workload.stock}.items()}
    for _ in range(CALLS_TO_STEP_ASIDE):
        sides["with"]()
    for _ in range(3):
        in_a_program()
    speed = in_turn({**sides, "run": in_a_program}, processes.rounds_for(workload.name))
    stock_ms = 1e3 * statistics.median(sides["stock"]() for _ in range(3))
    figures(SPEED, workload.name, stock_ms=stock_ms, **{form: speed(form, "stock") for form in (*runs, "run")})
    figures(BLOCKS, workload.name, **{f"{form}_over": speed(form, "decorator") for form in ("with", "run")})
    figures(MEMORY, workload.name, ratio=peak_memory(runs["with"]) / peak_memory(workload.stock))
    print(amdtune.report(model))
    for form, run in runs.items():
        workload.require_accuracy(form, run, figures)


def test_graph_and_channels_last(workload, versus, figures):
    began = time.perf_counter()
    model = workload.settled(graph=True, keep_strides=False)
    figures(FIRST, workload.name, graph_until_settled=time.perf_counter() - began)
    ours, stock = versus(partial(workload.call, model), workload.stock, rounds=processes.rounds_for(workload.name))
    figures(SPEED, workload.name, graph=stock / ours)
    print(amdtune.report(model))
    workload.require_accuracy("graph", partial(workload.call, model), figures)


def test_bare_graph(workload, versus, figures):
    """Stock's kernels in a graph that checks nothing and copies no result."""
    if workload.name not in ("opt-125m", "llama-1b-token"):
        pytest.skip("it is a yardstick where launches are the cost")
    graph = torch.cuda.CUDAGraph()
    workload.stock()
    with torch.cuda.graph(graph):
        workload.stock()
    bare, stock = versus(graph.replay, workload.stock, rounds=processes.rounds_for(workload.name))
    figures(SPEED, workload.name, bare_graph=stock / bare)


def test_record_tune_deploy(workload, folder, versus, figures):
    """At deployment, a miss is an error."""
    if workload.name not in ("opt-125m", "sdxl-vae"):
        pytest.skip("two models show it")
    shipped, online = folder / f"{workload.name}-offline.jsonl", amdtune.tuned(persist=workload.results)
    workload.within(amdtune.tuned(persist=shipped, on_miss="record"))
    began = time.perf_counter()
    assert cli.main(["tune", str(shipped)]) == 0
    seconds, deployed = time.perf_counter() - began, amdtune.tuned(persist=shipped, on_miss="error")
    runs = partial(workload.within, deployed), partial(workload.within, online)
    ours, theirs = versus(*runs, rounds=processes.rounds_for(workload.name))
    figures("record, tune, deploy", workload.name, seconds_to_tune=seconds, speed_over_online_tuning=theirs / ours)
