"""`compile=True`: compiled forms in the race of whole calls."""

import copy
import gc
import pickle
import random
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import _private, forms
from amdtune.forms.compiled import blocks, unit
from amdtune.tuning import memory, timing
from tests.compiling import fresh_dynamo, sites_in, without_inductor  # noqa: F401
from tests.fakes import calls_in
from tests.forms.graph.stand_in import StandIn, needs_a_dynamo_that_ignores_it

x = torch.randn(20, 8)
CALLS = 16  # that settle any of these races


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
    unit._queue.clear()


@pytest.fixture(autouse=True)
def a_backend_that_is_known(fakes):
    fakes.add("gelu")


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """Of a whole call, by its form. The others take 1."""
    seconds = {"compile": 0.5}
    monkeypatch.setattr(timing, "time_whole_call", lambda run: (run(), seconds.get(run.func.__self__.name, 1)))
    return seconds


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(8, 8), 2.0

    def forward(self, x):
        return self.layer(x) * self.gain


def stack():
    return nn.Sequential(Block(), Block(), Block()).eval()


def tuned(target, **policy):
    return amdtune.tuned(target, **{"compile": True, "backends": ["fake"], **policy})


def settle(function, *args):
    for _ in range(CALLS):
        result = function(*args)
    return result


def verdict(function):
    return amdtune.report(function).whole_calls[-1]


def notes(function):
    return " ".join(verdict(function).notes)


@pytest.mark.parametrize("form", ["stock", "compile", "compile_blocks"])
def test_the_whole_model_races_its_blocks(graphs, seconds, form):
    seconds[form] = 0.1
    expected = (model := stack())(x)
    before = [dict(vars(block)) for block in model]
    torch.testing.assert_close(settle(tuned(model), x), expected)
    assert (verdict(model).form, set(verdict(model).times)) == (form, {"stock", "compile", "compile_blocks"})
    assert len(graphs) == 2  # the blocks share one
    assert [vars(block) for block in model] == before
    assert amdtune.report(model).time_tuning > 0


def test_a_tensor_may_be_compared_with_a_string(graphs):
    def function(x):
        return [x * 2 if entry == "empty" else x * 3 if entry != "full" else x for entry in (x, "empty", "full")]

    torch.testing.assert_close(settle(ours := tuned(function), x), [x * 3, x * 2, x])
    assert verdict(ours).form == "compile"


def test_nothing_compiles_unless_asked(graphs):
    settle(model := tuned(stack(), compile=None), x)
    assert (verdict(model).form, graphs) == ("stock", [])


def test_it_is_for_decorators():
    with pytest.raises(ValueError, match="on a decorator"), amdtune.tuned(compile=True):
        pass


def test_the_blocks_of_a_model_that_a_function_names(graphs, seconds):
    seconds["compile_blocks"], model = 0.1, stack()
    settle(function := tuned(lambda x: model(x) + 1, backends=["stock"]), x)
    assert verdict(function).form == "compile_blocks"


def test_a_block_whose_twins_are_inside_other_blocks_is_not_compiled_by_itself():
    model = nn.Sequential(Block(), stack(), stack())
    assert list(blocks.repeated_blocks([model])) == [model[1], model[2]]


def test_a_first_block_that_gets_a_view_shares_its_code(graphs):
    settle(tuned(stack()), x.flatten().view(5, 4, 8))
    assert len(graphs) == 2


@pytest.mark.parametrize("first_apart", [False, True])
def test_views_of_one_tensor_see_each_other_s_writes(graphs, first_apart):
    def function(left, right):
        left.add_(1)
        return right * 2

    decorated, ours, theirs = tuned(function), torch.zeros(9), torch.zeros(9)
    if first_apart:
        settle(decorated, torch.ones(9)[:6], torch.ones(9)[3:])
    for _ in range(CALLS):
        assert torch.equal(decorated(ours[:6], ours[3:]), function(theirs[:6], theirs[3:]))
    assert torch.equal(ours, theirs)


def test_winners_serve_inside_and_are_counted(fakes, graphs):
    fake = fakes.add()
    settle(model := tuned(Block()), x)
    assert (verdict(model).form, sites_in(graphs)) == ("compile", ["linear"])
    before = amdtune.report(model).rows[0].calls
    assert calls_in(fake, lambda: model(x)) == 1
    assert amdtune.report(model).rows[0].calls == before + 1


def test_channels_last_races_too_and_leaves_weights_and_result_alone(fakes, graphs, seconds):
    seconds["compile+channels_last"] = 0.1
    fakes.add("conv2d")
    model, image = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()), torch.randn(2, 4, 9, 9)
    weight, expected = model[0].weight, model(image)
    layout = weight.data_ptr(), weight.stride()
    torch.testing.assert_close(settle(tuned(model, keep_strides=False), image), expected, check_stride=True)
    assert verdict(model).form == "compile+channels_last"
    assert model[0].weight is weight
    assert (weight.data_ptr(), weight.stride()) == layout


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_effects_happen_once_a_call(graphs, mode):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.total, self.last = nn.BatchNorm1d(8), nn.Parameter(torch.zeros(())), None

        def forward(self, x, counter):
            counter += 1
            self.total.data.add_(2)
            self.last = F.dropout(self.norm(x))
            return self.last + random.uniform(0, 1)

    @mode()
    def history(model):
        torch.manual_seed(1)
        random.seed(1)
        counter = torch.zeros(())
        return [(model(x, counter), model.last) for _ in range(CALLS)], counter, model.state_dict()

    torch.testing.assert_close(history(model := tuned(Counting())), history(Counting()))
    assert verdict(model).form == "compile"


def test_it_follows_the_module_s_state(graphs):
    settle(model := tuned(Block()), x)
    changes = [
        lambda: model.layer.weight.mul_(2),
        lambda: setattr(model.layer, "weight", nn.Parameter(torch.randn(8, 8))),
        lambda: setattr(model, "gain", 3.0),
        lambda: model.layer.register_forward_hook(lambda _, __, out: out + 1),
        lambda: setattr(model, "layer", nn.Tanh()),
    ]
    for change in changes:
        change()
        for _ in range(3):
            torch.testing.assert_close(model(x), model.layer(x) * model.gain)
    assert verdict(model).form == "compile"


def test_wrong_code_never_serves(monkeypatch):
    monkeypatch.setattr(
        _private, "compile_with_inductor", lambda graph, *_: lambda *args: [out * 1.01 for out in graph(*args)]
    )
    function = tuned(lambda x: x * 2)
    for given in [torch.zeros_like(x)] * 3 + [x] * CALLS:
        assert torch.equal(function(given), given * 2)
    assert verdict(function).form == "stock"
    assert "no compile: its result is not stock's" in notes(function)


@pytest.mark.parametrize(
    ("elements", "error", "tolerance", "form"),
    [(1, 2e-4, None, "compile"), (1, 4e-4, None, "stock"), (160, 2e-4, None, "stock"), (1, 2e-4, 1e-4, "stock")],
)
def test_only_a_few_elements_may_pass_the_default_limit(monkeypatch, elements, error, tolerance, form):
    off = error * (torch.arange(160) < elements).view_as(x)

    def compile_(graph, *_):
        return lambda *args: [out + off if out.numel() else out for out in graph(*args)]

    monkeypatch.setattr(_private, "compile_with_inductor", compile_)
    settle(function := tuned(lambda x: x.clamp(-1, 1), tolerance=tolerance), x)
    assert (verdict(function).form, "not stock's" in notes(function)) == (form, form == "stock")


def test_a_wrong_write_to_an_input_is_found_and_undone(monkeypatch):
    def wrong(graph, *_):
        return lambda *args: (graph(*args), args[-1].add_(1))[0]

    monkeypatch.setattr(_private, "compile_with_inductor", wrong)
    function, total = tuned(lambda total: total.add_(1) * 0), torch.ones(())
    settle(function, total)
    assert (total.item(), verdict(function).form) == (1 + CALLS, "stock")


def test_a_check_needs_memory(graphs, monkeypatch):
    monkeypatch.setattr(memory, "recently_free", lambda _: x.nbytes)
    settle(function := tuned(lambda x: x * 2), x)
    assert "no memory for copies" in notes(function)


def differs_when_traced(x, log):
    return x + torch.compiler.is_compiling()


def breaks_the_graph(x, log):
    log.calls += 1
    return x + 1 if x.sum() > 0 else x - 1


def never_settles(x, log):
    log.calls += 1
    log.text += "."
    return x * len(log.text)


class Log:
    calls, text = 0, ""


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (differs_when_traced, "not stock's"),
        (breaks_the_graph, "cannot be traced"),
        (never_settles, "keeps recompiling"),
    ],
)
def test_it_falls_back_with_the_reason(graphs, function, reason):
    decorated, ours, theirs = tuned(function), Log(), Log()
    for _ in range(CALLS):
        assert torch.equal(decorated(x, ours), function(x, theirs))
    assert vars(ours) == vars(theirs)
    assert verdict(decorated).form == "stock"
    assert reason in notes(decorated)


def test_no_compiler_is_a_reason_that_is_not_stored(graphs):
    model = Block()
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        settle(tuned(model), x)
        assert (verdict(model).form, graphs) == ("stock", [])
        assert "needs a C++ compiler" in notes(model)
    settle(again := copy.deepcopy(model), x)
    assert verdict(again).form == "compile"


def test_a_compiler_that_fails_is_a_reason(monkeypatch):
    monkeypatch.setattr(_private, "compile_with_inductor", lambda *_: open("/no/such/folder/kernel.cpp"))  # noqa: SIM115
    assert torch.equal(settle(function := tuned(lambda x: x * 2), x), x * 2)
    assert "the compiler failed with FileNotFoundError" in notes(function)


def test_a_bad_call_raises_stock_s_error_and_costs_no_verdict(graphs):
    settle(model := tuned(nn.Embedding(4, 2)), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        model(torch.tensor([0, 9]))
    assert verdict(model).form == "compile"


def test_training_is_left_alone(graphs):
    model = tuned(Block())
    with torch.enable_grad():
        settle(model, x).sum().backward()
    assert (model.layer.weight.grad is not None, graphs) == (True, [])
    assert "needs gradients" in notes(model)


def test_compiling_needs_and_spends_budget(graphs):
    settle(model := tuned(lambda x: x * 2, budget=0), x)
    assert graphs == []
    assert "budget ran out" in notes(model)
    scope = amdtune.tuned(compile=True, backends=["stock"])
    settle(model := scope(model), x)  # and no verdict was stored
    assert verdict(model).form == "compile"
    assert 0 < scope.budget.spent <= scope.report().time_tuning


def test_later_compiles_only_in_tune_pending(fakes, graphs, monkeypatch):
    monkeypatch.setattr("amdtune.tuning.later._tuner", object())  # no thread starts
    fakes.add()
    counter, block = torch.zeros(()), Block()
    function = tuned(lambda x: block(x) + 0 * counter.add_(1), on_miss="later")
    settle(function, x)
    assert (amdtune.tune_pending(budget=0), graphs) == (2, [])
    with torch.enable_grad():
        assert amdtune.tune_pending() == 0
    assert (len(graphs), counter.item()) == (1, CALLS)
    settle(function, x)
    assert (verdict(function).form, sites_in(graphs)) == ("compile", ["linear"])


def test_later_comes_to_the_blocks(graphs, seconds):
    seconds["compile_blocks"] = 0.1
    settle(model := tuned(stack(), on_miss="later", backends=["stock"]), x)
    assert (verdict(model).form, graphs) == ("stock", [])
    assert "waits for amdtune.tune_pending()" in notes(model)
    amdtune.tune_pending()
    settle(model, x)
    assert verdict(model).form == "compile_blocks"


@pytest.mark.parametrize(("form", "loaded"), [("stock", 0), ("compile_blocks", 1)])
def test_a_stored_verdict_brings_only_its_winner(graphs, seconds, form, loaded):
    seconds[form] = 0.1
    settle(model := tuned(stack()), x)
    graphs.clear()
    settle(again := pickle.loads(pickle.dumps(model)), x)
    assert (verdict(again).form, len(graphs)) == (form, loaded)


def test_a_verdict_without_compiled_forms_does_not_bind(fakes, graphs):
    fakes.add()
    settle(model := tuned(Block(), compile=False), x)
    settle(tuned(model), x)
    assert verdict(model).form == "compile"


def test_new_sizes_share_the_code(graphs):
    model = tuned(nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)))
    for size in [(8, 8), (9, 12), (16, 10)]:
        settle(model, torch.randn(1, 4, *size))
        assert verdict(model).form == "compile"
    assert len(graphs) == 1


def test_blocks_serve_a_new_size_while_the_whole_has_code_for_the_first(graphs, seconds):
    seconds["compile_blocks"] = 0.7
    settle(model := tuned(stack()), x)
    assert verdict(model).form == "compile"
    torch.testing.assert_close(settle(model, x[:7]), model[2](model[1](model[0](x[:7]))))
    assert (verdict(model).form, len(graphs)) == ("compile_blocks", 2)


@pytest.mark.parametrize(
    ("turned", "compiled"),
    [(0.9, {"compile+channels_last"}), (1.1, {"compile+channels_last"}), (1.5, {"compile"})],
)
def test_only_one_layout_is_compiled(fakes, graphs, seconds, turned, compiled):
    fakes.add("conv2d")
    seconds["intercept+channels_last"] = turned
    model, image = tuned(nn.Conv2d(4, 4, 3), keep_strides=False), torch.randn(2, 4, 9, 9)
    settle(model, image)
    settle(model, image)
    assert ({name for name in verdict(model).times if "compile" in name}, len(graphs)) == (compiled, len(compiled))


def test_a_call_that_comes_only_a_few_times_is_not_compiled(graphs):
    model = tuned(stack())
    for _ in range(3):
        model(x)
    assert graphs == []


def test_a_trace_ends_when_the_budget_could_not_cover_the_build(graphs, monkeypatch):
    monkeypatch.setattr(unit, "_may_go_on", lambda *_: False)
    function = tuned(lambda x: x * 2)
    assert torch.equal(settle(function, x), x * 2)
    assert (graphs, "budget ran out" in notes(function)) == ([], True)


def test_sizes_that_never_repeat_get_code_for_any_size(graphs):
    model = tuned(stack())
    for rows in range(64, 104):
        model(torch.ones(rows, 8))
    assert (verdict(model).form, len(graphs)) == ("compile", 2)


def test_a_size_that_needs_other_code_must_earn_it(graphs):
    scope = amdtune.tuned(compile=True, backends=["stock"])
    settle(function := scope(lambda x: x * 2 if len(x) > 10 else x), x)
    (compiled,) = scope.units.values()
    compiled.seconds = 1e9
    settle(function, x[:4])
    assert (verdict(function).form, len(graphs)) == ("stock", 1)
    compiled.seconds = 1e-9
    settle(function, x[:4])
    assert (verdict(function).form, len(graphs)) == ("compile", 2)


def test_the_program_s_own_dynamo_is_untouched(graphs):
    def function(x):
        return x * 2

    def own_backend(graph, inputs):
        own.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph

    own, settings = [], torch._dynamo.config.get_config_copy()
    theirs, ours = torch.compile(function, backend=own_backend), tuned(function)
    settle(ours, x[:5])
    theirs(x)
    settle(ours, x)
    theirs(x)
    assert (own, len(graphs)) == ([False], 1)  # compiled once, and for its one size
    assert torch._dynamo.config.get_config_copy() == settings
    torch.compiler.reset()
    assert torch.equal(settle(ours, x), x * 2)


def test_a_model_with_compiled_parts_is_left_to_them(graphs):
    settle(model := tuned(nn.Sequential(torch.compile(Block(), backend="eager")), backends=["stock"]), x)
    assert graphs == []
    assert "under torch.compile already" in notes(model)


def test_a_thread_that_ends_first_leaves_the_blocks_to_the_other(fakes, graphs, seconds):
    def function(x):
        if others:
            (thread := others.pop()).start()
            thread.join()
        return model(x)

    seconds["compile_blocks"], model, fake = 0.1, stack(), fakes.add()
    others = []
    settle(decorated := tuned(function), x)
    others.append(threading.Thread(target=torch.no_grad()(lambda: decorated(x))))
    assert calls_in(fake, lambda: decorated(x)) == 6
    assert verdict(decorated).form == "compile_blocks"


@needs_a_dynamo_that_ignores_it
@pytest.mark.parametrize("form", ["graph", "compile_blocks"])
def test_a_graph_races_beside_them(graphs, seconds, monkeypatch, form):
    seconds.update({"graph": 0.11, "compile_blocks": 0.11, form: 0.1})
    gpu = StandIn()
    monkeypatch.setattr(forms.graph, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", gpu.is_capturing)
    expected = (model := stack())(x)
    settle(tuned(model, graph=True), x)
    settle(model, x)
    torch.testing.assert_close(settle(model, x), expected)
    assert (verdict(model).form, verdict(model).notes) == (form, ())


def test_a_model_that_is_dropped_is_freed(graphs):
    settle(model := tuned(stack()), x)
    weight = weakref.ref(model[0].layer.weight)
    del model
    gc.collect()
    assert weight() is None


def test_with_inductor_a_second_start_builds_nothing(fakes):
    counters, fake, block = torch._dynamo.utils.counters, fakes.add(), Block()
    expected = block(x)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        torch.testing.assert_close(settle(model := tuned(copy.deepcopy(block)), x), expected)
        assert (verdict(model).form, calls_in(fake, lambda: model(x))) == ("compile", 1)
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (1, 0)
