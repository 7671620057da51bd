"""A `with` block gives each of its outermost modules a verdict."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import _private
from amdtune.tuning import timing
from tests.fakes import calls_in

x = torch.randn(4, 8)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.intercepted = nn.Linear(8, width), []

    def forward(self, x):
        self.intercepted.append(bool(_private.function_modes() or _private.dispatch_modes()))
        return self.layer(x)


@pytest.fixture(autouse=True)
def narrow_models_are_host_bound(fakes, monkeypatch):
    def time_whole_call(run):
        outcome = run()
        return outcome, 1 if run.func.__self__.name == "stock" else 2 if outcome.result.shape[1] < 10 else 0.5

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("one_block", [True, False])
def test_it_steps_aside_from_one_model_and_not_from_the_next(fakes, intercept, one_block):
    fake, language, vae = fakes.add(), Model(6), Model(20)
    for _ in range(1 if one_block else 12):
        with amdtune.tuned(intercept=intercept) as scope:
            for _ in range(12 if one_block else 1):
                served = [calls_in(fake, lambda model=model: model(x)) for model in (language, vae)]
            assert calls_in(fake, lambda: F.linear(x, language.layer.weight, language.layer.bias)) == 1
    assert served == [0, 1]
    assert (len(language.intercepted), any(language.intercepted[7:]), all(vae.intercepted[7:])) == (12, False, True)
    assert [(call.callable, call.form) for call in scope.report().whole_calls] == [
        ("Model.forward", "stock"),
        ("Model.forward", "intercept"),
    ]


def test_a_model_whose_calls_all_have_routes_is_found_too(fakes):
    fakes.add()
    first, second = Model(6), Model(6)
    with amdtune.tuned():
        first(x)
        for _ in range(300):
            second(x)
    assert not second.intercepted[-1]


@pytest.mark.parametrize("on_miss", ["record", "error"])
def test_recording_and_strict_blocks_see_every_call(on_miss):
    model = Model(6)
    with amdtune.tuned(backends=["hip"]):
        for _ in range(3):
            model(x)
        with amdtune.tuned(on_miss=on_miss) as scope:
            for _ in range(5):
                model(x)
    assert (model.intercepted, scope.report().rows[0].calls) == ([True, True, False] + [True] * 5, 5)


def test_nothing_stays_on_a_module_and_nothing_holds_it():
    model, members = Model(6), dict(vars(nn.Module))
    before, reference = [list(vars(each)) for each in model.modules()], weakref.ref(model)
    with pytest.raises(KeyboardInterrupt), amdtune.tuned():  # noqa: PT012
        for _ in range(3):
            model(x)
        duplicates = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        raise KeyboardInterrupt
    assert [list(vars(each)) for each in model.modules()] == before
    assert (list(map(list, map(vars, duplicates))), type(model), dict(vars(nn.Module))) == (
        before[:1] * 2,
        Model,
        members,
    )
    gc.disable()
    del model
    gc.enable()
    assert reference() is None


def test_hooks_replicas_threads_and_inner_scopes_work_as_ever(fakes):
    allowed, forbidden = fakes.add("gelu"), fakes.add("gelu", cost=0.1, backend="other")
    model, seen = Model(6), []

    def hook(*_):
        with amdtune.tuned():
            seen.append(F.gelu(x))

    model.register_forward_hook(hook)
    with amdtune.tuned(backends=["fake"]):
        for _ in range(3):
            model(x)
        assert (calls_in(allowed, lambda: model(x)), model.intercepted[-1], len(seen)) == (1, False, 4)
        assert forbidden.calls == 0
        replica = model._replicate_for_data_parallel()
        replica.intercepted = []
        replica(x)
        (thread := threading.Thread(target=model, args=(x,))).start()
        thread.join()
    assert (replica.intercepted, model.intercepted[4:]) == ([True], [False])


def test_a_module_that_was_found_can_be_compiled_and_scripted():
    model, graphs = nn.Sequential(nn.Linear(8, 6), nn.ReLU()), []
    with amdtune.tuned():
        expected = model(x)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        torch.testing.assert_close([compiled(x) for _ in range(4)], [expected] * 4)
        torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
        torch.testing.assert_close(torch.jit.script(model)(x), expected)
    assert len(graphs) == 1


class Busy(nn.Module):
    """It has no children, and pickles all its attributes."""

    def forward(self, x):
        return F.gelu(x), bool(_private.function_modes())

    def __getstate__(self):
        return dict(vars(self))


def test_a_module_with_no_children_gets_a_verdict_unless_it_is_one_of_torchs_layers():
    model, layer = Busy(), nn.Linear(8, 8)
    with amdtune.tuned(backends=["hip"]) as scope:
        assert [(model(x), layer(x))[0][1] for _ in range(4)] == [True, True, False, False]
        duplicates = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert [call.callable for call in scope.report().whole_calls] == ["Busy.forward"]
    assert [each(x)[1] for each in duplicates] == [False, False]


def test_a_new_block_whose_module_has_stepped_aside_reports_only_that(fakes):
    fakes.add()
    model = Model(6)
    for _ in range(20):
        with amdtune.tuned() as scope:
            model(x)
    assert not scope.report().rows
    assert "stepped aside" in str(scope.report()).splitlines()[0]
