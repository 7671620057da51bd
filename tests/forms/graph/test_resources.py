"""A graph costs the program neither its memory nor its threads."""

import gc
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from amdtune.forms.graph import form as graphs
from amdtune.forms.graph.outputs import Outputs
from tests.forms.graph.helpers import DEVICE, SETTLE, counting_replays, graphed, randn, settle, verdict

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def graphs_made():
    """Counts the graphs that the test made and that are alive. The garbage collector is off."""
    earlier = weakref.WeakSet(graphs._memory)
    gc.disable()
    yield lambda: sum(replay not in earlier for replay in graphs._memory)
    gc.enable()


class Cache:
    def __init__(self):
        self.layers = [{"keys": torch.zeros(4, device=DEVICE)}]


def test_a_cache_for_each_request_is_freed_with_its_graph(graphs_made):
    step = graphed(lambda x, cache: (cache.layers[0]["keys"].add_(x)[1:], cache))
    for _ in range(3):
        cache = Cache()
        assert settle(step, torch.ones(4, device=DEVICE), cache)[1] is cache
        assert graphs_made() == 1
        keys = weakref.ref(cache.layers[0]["keys"])
        assert keys().tolist() == [SETTLE] * 4
        del cache
        assert (keys(), graphs_made()) == (None, 0)


def test_requests_that_are_too_short_for_a_capture_stop_getting_one():
    step, x = graphed(lambda x, cache: cache.layers[0]["keys"] + x), randn(4)
    settle(step, x, Cache())
    for _ in range(10):
        cache = Cache()
        for _ in range(3):
            step(x, cache)
    assert "keep changing" in str(verdict(step))


@pytest.mark.parametrize("move", ["cpu", "double"] if DEVICE == "cuda" else ["double"])
def test_a_graph_goes_when_the_weights_move(graphs_made, move):
    model = graphed(nn.Linear(4, 4).to(DEVICE))
    settle(model, randn(2, 4))
    assert graphs_made() == 1
    getattr(model, move)()
    assert graphs_made() == 0


@pytest.mark.gpu
def test_the_device_gets_a_dropped_graphs_memory_back():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model, x = graphed(nn.Linear(1, 2**13).cuda()), randn(2**13, 1)
    settle(model, x)
    with_graph = reserved()
    model.cpu()
    assert with_graph - reserved() >= 2**28


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_a_model_that_was_an_argument_is_freed_with_its_graph(graphs_made, refers_to_itself):
    function, model = graphed(lambda model, x: model(x)), nn.Sequential(nn.Linear(4, 4)).to(DEVICE)
    if refers_to_itself:  # as offload hooks do
        model.forward = model.forward
    settle(function, model, randn(2, 4))
    assert graphs_made() == 1
    weight = weakref.ref(model[0].weight)
    del model
    if refers_to_itself:
        gc.collect()
    assert (weight(), graphs_made()) == (None, 0)


def test_a_graph_keeps_neither_arguments_nor_results(graphs_made):
    function, references = graphed(lambda x: x * 2), []
    for _ in range(SETTLE):
        x = randn(4)
        references += [weakref.ref(x), weakref.ref(function(x))]
    del x
    assert graphs_made() == 1
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("only_under_capture", [False, True])
def test_a_graph_takes_at_most_half_of_the_free_memory(gpu, monkeypatch, only_under_capture):
    monkeypatch.setattr(gpu, "make_room", lambda: 2**23)
    total, runs = torch.zeros(1, device=DEVICE), []

    def stock(x):
        runs.append(1)
        total.add_(1)
        if only_under_capture and not torch.cuda.is_current_stream_capturing():
            return x + 28
        return torch.stack([x + step for step in range(8)]).sum(0)

    function, x = graphed(stock), torch.zeros(2**18, device=DEVICE)
    assert settle(function, x).unique().tolist() == [28]
    assert len(runs) == total.item() == SETTLE
    assert "too much memory" in str(verdict(function))


def test_with_no_memory_for_a_copy_the_caller_gets_the_graphs_result(graphs_made, monkeypatch):
    function, x, make = graphed(lambda x: x * 2), randn(4), Outputs.make
    settle(function, x)

    def without_room(self, arguments, copy=True):
        if copy:
            raise torch.OutOfMemoryError
        return make(self, arguments, copy)

    monkeypatch.setattr(Outputs, "make", without_room)
    results = [(function(x.add_(1)), x * 2) for _ in range(4)]
    assert all(torch.equal(*pair) for pair in results)
    assert graphs_made() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("moves", "misjudged"), [(False, False), (True, False), (False, True)])
def test_a_call_that_only_just_fits_still_runs(gpu, monkeypatch, moves, misjudged):
    if misjudged:  # as when another process takes the memory during the capture
        monkeypatch.setattr(gpu, "make_room", lambda: 2**34)
    size, runs = 2**28, []

    def stock(x):
        runs.append(1)
        return ((x + 1) * 2 + 1) * 2

    function, inputs = graphed(stock), [torch.zeros(size // 4, device="cuda") for _ in range(1 + moves)]
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2.3 * size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        for call in range(SETTLE):
            assert function(inputs[call % len(inputs)])[-1].item() == 6
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(runs) == SETTLE
    assert "too much memory" in str(verdict(function))


@pytest.mark.parametrize("settled", [False, True])
def test_a_graphed_call_may_run_graphed_models_on_a_thread_pool(settled):
    models, x = [graphed(nn.Linear(4, 4).to(DEVICE)) for _ in range(2)], randn(2, 4)

    @torch.no_grad()
    def run(model, x):
        return model(x)

    with ThreadPoolExecutor(2) as pool:
        ensemble = graphed(lambda x: sum(pool.map(run, models, [x + 1] * 2)) * 2)
        for model in models * settled:
            settle(model, x)
        for x in [randn(2, 4) for _ in range(SETTLE)]:
            expected = sum(nn.Linear.forward(model, x + 1) for model in models) * 2
            torch.testing.assert_close(ensemble(x), expected)
    assert "other threads" in str(verdict(ensemble))


WORK = {
    "draws": lambda: torch.randn(4, device="cuda"),
    "waits": lambda: torch.cuda.synchronize(),
    "empties the cache": lambda: torch.cuda.empty_cache(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("all_along", [False, True])
def test_a_capture_does_not_disturb_another_thread(work, all_along):
    done, errors, worked = threading.Event(), [], []

    def neighbour():
        while not done.wait(0.0002):
            try:
                if all_along or any(each.name == "stock" for each in stack_of(main)):
                    worked.append(WORK[work]())
            except RuntimeError as error:
                errors.append(error)

    def stack_of(thread):

        return traceback.extract_stack(sys._current_frames()[thread]) if graphs.capturing.locked() else ()

    def stock(x):
        for _ in range(300):
            x = x + 1
        return x

    main, thread, function = threading.get_ident(), threading.Thread(target=neighbour), graphed(stock)
    x = torch.zeros(4, device="cuda")
    thread.start()
    try:
        with counting_replays() as replays:
            assert settle(function, x).tolist() == [300] * 4
    finally:
        done.set()
        thread.join()
    assert worked
    assert not errors
    assert bool(replays) != (all_along and work == "draws"), verdict(function)


def test_a_call_that_draws_is_not_captured_beside_other_threads():
    function, done = graphed(lambda x: x + torch.rand_like(x)), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        settle(function, randn(4))
    finally:
        done.set()
        thread.join()
    assert "while other threads run" in str(verdict(function))
