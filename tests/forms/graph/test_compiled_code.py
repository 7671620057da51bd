"""Compiled code inside a graph."""

import threading

import pytest
import torch
from torch import nn

import amdtune
from amdtune import _private
from amdtune.forms.graph import neighbours
from amdtune.tuning import timing
from tests.compiling import fresh_dynamo, sites_in, without_inductor  # noqa: F401
from tests.forms.graph.helpers import DEVICE, counting_replays, graphed, randn, verdict
from tests.forms.graph.stand_in import needs_a_dynamo_that_ignores_it

pytestmark = pytest.mark.usefixtures("gpu")
CALLS = 36  # in which these races end


@pytest.fixture(autouse=True)
def favourite(monkeypatch, graphs_win):
    """The name of the form that is fastest."""
    names = ["compile+graph"]
    monkeypatch.setattr(timing, "time_whole_call", lambda run: (run(), 1 - 0.9 * (run.func.__self__.name in names)))
    return names


@pytest.fixture
def runs(monkeypatch):
    """In place of Inductor's code, the traced ops and a launch that counts how often they run."""
    count = torch.zeros((), device=DEVICE)

    def compile_(graph, *_):
        return lambda *inputs: (count.add_(1), graph(*inputs))[1]

    monkeypatch.setattr(_private, "compile_with_inductor", compile_)
    return count


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(8, 8), 2.0

    def forward(self, x):
        return self.layer(x).tanh() * self.gain


def stack():
    return nn.Sequential(Block(), Block()).to(DEVICE).eval()


def settle(function, reference, make=lambda: randn(4, 8), calls=CALLS):
    for _ in range(calls):
        x = make()
        torch.testing.assert_close(function(x), reference(x), atol=2e-3, rtol=2e-3)


@needs_a_dynamo_that_ignores_it
@pytest.mark.parametrize(
    ("form", "units", "mode"), [("compile+graph", 1, torch.inference_mode), ("compile_blocks+graph", 2, torch.no_grad)]
)
def test_the_replay_holds_the_compiled_code_and_follows_the_state(favourite, runs, form, units, mode):
    favourite[0], model = form, stack()
    function = graphed(lambda x: model(x), compile=True)
    with mode():
        settle(function, model)
        assert (verdict(function).form, verdict(function).notes) == (form, ())
        for change in [lambda: None, lambda: setattr(model[1], "gain", 3.0)]:
            change()
            settle(function, model, calls=6)
            before = runs.item()
            with counting_replays() as replays:
                settle(function, model, calls=3)
            assert (len(replays), runs.item() - before) == (3, 3 * units)


@needs_a_dynamo_that_ignores_it
def test_writes_happen_once_and_results_are_the_callers(runs):
    total = torch.zeros(4, device=DEVICE)

    def step(x):
        total.add_(1)
        return x.add_(1)[1:], total, x * total

    function, inputs = graphed(step, compile=True), [torch.zeros(4, device=DEVICE) for _ in range(CALLS)]
    results = [function(x) for x in inputs]
    assert verdict(function).form == "compile+graph"
    for call, (x, (view, state, product)) in enumerate(zip(inputs, results, strict=True), 1):
        assert (x.tolist(), view.data_ptr(), product.tolist()) == ([1] * 4, x[1:].data_ptr(), [call] * 4)
        assert state is total


def test_a_winner_that_is_slow_only_to_launch_gets_its_place(fakes, graphs):
    fakes.add(host=2)
    model = graphed(Block().to(DEVICE), compile=True, fake=True)
    for _ in range(CALLS):
        if not graphs:  # the stand-in would replay a site, where a GPU replays its kernels
            model(randn(4, 8))
    assert sites_in(graphs) == ["linear"]


def test_what_rules_out_a_graph_is_found_once_and_leaves_compiled_code_in_the_race(favourite, runs):
    favourite.append("compile")
    model, kept = stack(), {}

    def keeps_its_result(x):
        kept["last"] = model(x)
        return kept["last"]

    settle(function := graphed(keeps_its_result, compile=True), model)
    assert verdict(function).form == "compile"
    assert [note.split(":")[0] for note in verdict(function).notes] == ["no graph"]


def test_blocks_that_get_other_arguments_under_capture_stay_out_of_the_graph(favourite, runs):
    favourite[:], model = ["compile_blocks+graph", "graph"], stack()
    function = graphed(
        lambda x: model(x[None])[0] if torch.cuda.is_current_stream_capturing() else model(x), compile=True
    )
    settle(function, model)
    assert verdict(function).form == "graph"
    assert "no compile_blocks+graph: its compiled code does not fit" in str(verdict(function))


@needs_a_dynamo_that_ignores_it
def test_a_lack_of_memory_is_not_stored(gpu, runs, monkeypatch):
    model = stack()

    def run(x):
        return model(x)

    with monkeypatch.context() as patch:
        patch.setattr(gpu, "make_room", lambda: 1)
        settle(function := graphed(run, compile=True), model)
        assert "no graph: it would hold too much memory" in verdict(function).notes
    settle(function := graphed(run, compile=True), model)
    assert verdict(function).form == "compile+graph"


def test_the_threads_of_inductor_s_workers_are_not_the_program_s(monkeypatch):
    from torch._inductor import async_compile
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    monkeypatch.setattr(async_compile, "get_compile_threads", lambda: 2)
    in_its_pool = async_compile.AsyncCompile.pool().submit(threading.current_thread).result()
    threads = [threading.Thread(target=SubprocPool._read_thread), in_its_pool]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    assert not neighbours.other_threads_run()
    threads.append(threading.Thread(target=print))
    assert neighbours.other_threads_run()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["compile+graph", "compile_blocks+graph"])
def test_with_inductor_and_a_winner_inside(fakes, favourite, form):
    favourite[0], model, fake = form, stack(), fakes.add()
    function = graphed(lambda x: model(x), compile=True, fake=True)
    with torch.inference_mode():
        settle(function, model, calls=2 * CALLS)
        assert (verdict(function).form, verdict(function).notes) == (form, ())
        calls = fake.calls
        settle(function, model, calls=3)
        assert fake.calls == calls > 0, amdtune.report(function)


@pytest.mark.gpu
def test_with_inductor_random_ops_stay_random():
    function, x = graphed(lambda x: x + torch.rand_like(x), compile=True), randn(8)
    assert len({tuple(function(x).tolist()) for _ in range(CALLS)}) == CALLS
    assert verdict(function).form == "compile+graph", verdict(function)
