"""The race between the forms of a whole call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import _private, forms
from amdtune.intercept.stay import CURRENT
from amdtune.tuning import timing
from amdtune.tuning.idle import PROGRAM
from tests.fakes import only_row

x, w = torch.randn(4, 8), torch.randn(6, 8)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def whole_calls(monkeypatch):
    """A whole call takes the seconds that this dict gives for its form."""
    seconds = {}

    def time_whole_call(run):
        seconds["timed"] = seconds.get("timed", 0) + 1
        return run(), seconds[run.func.__self__.name.removeprefix("intercept+")]

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    return seconds


def counting_function(**policy):
    runs = []

    def function(x):
        runs.append(bool(_private.function_modes()))
        return F.linear(x, w)

    return amdtune.tuned(function, **policy), runs


def test_with_no_winner_it_steps_aside_after_one_call(fakes):
    function, runs = counting_function()
    for _ in range(3):
        function(x)
    assert runs == [True, False, False]
    assert "stepped aside" in str(amdtune.report(function))
    fakes.add()
    function(x)
    assert only_row(function).backend == "fake"


@pytest.mark.parametrize(
    ("intercepted", "form"), [(0.5, "intercept"), (0.9, "intercept"), (0.99, "stock"), (2, "stock")]
)
def test_interception_must_pay_for_itself(fakes, whole_calls, intercepted, form):
    fakes.add()
    whole_calls.update(stock=1, intercept=intercepted)
    function, runs = counting_function()
    for _ in range(20):
        torch.testing.assert_close(function(x), F.linear(x, w))
    assert len(runs) == 20
    assert set(runs[12:]) == {form == "intercept"}
    (verdict,) = amdtune.report(function).whole_calls
    assert (verdict.form, verdict.times) == (form, {"stock": 1, "intercept": intercepted})

    timed = whole_calls["timed"]
    for on_miss, later in [
        ("tune", form == "intercept"),
        ("stock", form == "intercept"),
        ("record", True),
        ("error", True),
    ]:
        function, runs = counting_function(on_miss=on_miss)
        for _ in range(3):
            function(x)
        assert runs == [True, later, later]
    assert whole_calls["timed"] == timed


def test_calls_whose_shapes_always_change_settle(fakes, whole_calls):
    fakes.add()
    whole_calls.update(stock=1, intercept=2)
    function, runs = counting_function()
    for rows in range(100, 200):
        function(torch.randn(rows, 8))
    assert not any(runs[-40:])


@pytest.mark.parametrize(("cost", "looks"), [(2, 1), (0.9, 3)], ids=["no winner", "winners that do not pay"])
def test_a_new_size_steps_aside_as_its_neighbour_does_until_it_has_come_often(
    fakes, whole_calls, monkeypatch, cost, looks
):
    monkeypatch.setattr("amdtune.forms.overhead.is_clearly_repaid", lambda *_: False)
    whole_calls.update(stock=1, intercept=2)
    fakes.add(cost=cost)
    weights, runs = [torch.randn(width, 8) for width in range(1, 21)], []

    @amdtune.tuned(backends=["fake"])
    def model(x):
        runs.append(bool(_private.function_modes()))
        return [F.linear(x, weight) for weight in weights]

    def intercepted(rows, calls=1):
        runs.clear()
        for _ in range(calls):
            model(torch.randn(rows, 8))
        return [number for number, was in enumerate(runs) if was]

    assert len(intercepted(100, 6)) == looks
    assert (intercepted(110), intercepted(30)) == ([], [])
    assert "as a nearby size does" in str(amdtune.report(model))
    assert (intercepted(20), intercepted(150)) == ([0], [0])
    assert (intercepted(90, 20), len(intercepted(90, 5))) == ([], looks)


def test_scopes_inside_a_call_that_stepped_aside_keep_their_meaning(fakes):
    allowed, forbidden = fakes.add("gelu"), fakes.add("gelu", cost=0.1, backend="other")

    @amdtune.tuned(backends=["fake"])
    def function(x):
        stepped_aside = not _private.function_modes()
        with amdtune.tuned():
            F.gelu(x)
        return stepped_aside

    assert not function(x)
    calls = allowed.calls
    assert function(x)
    assert (allowed.calls, forbidden.calls) == (calls + 1, 0)


def convnet():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3)).eval()


@pytest.mark.parametrize("flows", [True, False])
def test_channels_last_is_chosen_for_the_whole_chain(fakes, whole_calls, flows):
    whole_calls.update(stock=1, intercept=1, channels_last=0.5 if flows else 2)
    stock, image = convnet(), torch.randn(2, 4, 12, 12)
    model, layouts = amdtune.tuned(copy.copy(stock), keep_strides=False), []
    for _ in range(12):
        model(image)
    for layer in stock:
        layer.register_forward_hook(lambda _, __, out: layouts.append(out.stride(1) == 1))
    stock[0].weight.data.mul_(2)
    result = model(image)
    assert layouts == [flows] * 4
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    torch.testing.assert_close(result, stock(image))


def test_forms_race_only_once_if_channels_last_has_calls_to_tune_later(fakes, whole_calls, monkeypatch):
    monkeypatch.setattr(PROGRAM, "whole_calls", [None])  # it is never idle
    fakes.add("conv2d")
    whole_calls.update(stock=2, intercept=1, channels_last=0.5)
    model, image = amdtune.tuned(convnet(), keep_strides=False, on_miss="later"), torch.randn(1, 4, 8, 8)
    for _ in range(20):
        model(image)
        amdtune.tune_pending()
    assert [call.form for call in amdtune.report(model).whole_calls] == ["intercept+channels_last"]
    assert whole_calls["timed"] <= 8


@pytest.mark.parametrize("norm_cost", [0.1, 5])
def test_a_with_block_keeps_channels_last_only_if_the_chain_gains(fakes, monkeypatch, norm_cost):
    """Convolutions are a little faster in channels-last; the norm is much faster or much slower."""
    from amdtune.ops import OPS

    monkeypatch.setattr("amdtune.forms.block._channels_last_pays", {})

    def costing(op, in_channels_last):
        stock = OPS[op].stock

        def run(x, *args):
            if x.stride(1) == 1:
                fakes.clock.timing = timing.Timing(0, in_channels_last * 1e-3)
            return stock(x, *args)

        monkeypatch.setattr(OPS[op], "stock", run)

    costing("conv2d", 0.9)
    costing("group_norm", norm_cost)
    model, image, layouts = convnet(), torch.randn(2, 4, 12, 12), []
    for _ in range(3):
        with amdtune.tuned(keep_strides=False, backends=["hip"]):
            layouts.append(model(image).stride(1) == 1)
            assert CURRENT.get().kind == "function"
    assert layouts == [True, norm_cost < 1, norm_cost < 1]


def test_a_new_form_is_one_class(fakes, whole_calls):
    class Remembering(forms.Form):
        rank, name, result = 9, "remembering", None

        @classmethod
        def entrants(cls, scope, first, device):
            yield cls()

        def run(self, call):
            if self.result is None:
                self.result = call.function(*call.arguments.args)
                return forms.Outcome(self.result, prepared=True)
            return forms.Outcome(self.result)

    whole_calls.update(stock=1, remembering=0.1)
    function, runs = counting_function()
    try:
        results = [function(x) for _ in range(12)]
    finally:
        forms.FORMS.remove(Remembering)
    torch.testing.assert_close(results, [F.linear(x, w)] * 12)
    assert amdtune.report(function).whole_calls[0].form == "remembering"
    assert len(runs) == 4  # the first call, one to get ready, and two of stock


@pytest.mark.parametrize("inference", [False, True])
def test_a_view_of_a_convolutions_result_works_and_is_still_a_view(monkeypatch, intercept, inference):
    monkeypatch.setattr("amdtune.forms.block._channels_last_pays", {})
    conv, image = nn.Conv2d(4, 8, 3), torch.randn(2, 4, 12, 12)

    def run():
        maps, other = conv(image), conv(image)
        rows = maps.view(maps.size(0), -1)
        if intercept == "function":
            rows.mul_(2)
        return maps, rows, other[:, :4].view(2, -1), conv(image).view_as(rows)

    with torch.inference_mode(inference), torch.no_grad():
        with amdtune.tuned(keep_strides=False, intercept=intercept):
            assert conv(image).stride(1) == 1
            results = run()
            with pytest.raises(RuntimeError, match="invalid for input"):
                conv(image).view(7, -1)
        torch.testing.assert_close(results, run())


def test_every_form_returns_the_layout_that_the_caller_gave(fakes, whole_calls):
    whole_calls.update(stock=1, intercept=1, channels_last=0.5)
    model, image = amdtune.tuned(convnet(), keep_strides=False), torch.randn(2, 4, 12, 12)
    assert all(model(image).is_contiguous() for _ in range(12))
    assert amdtune.report(model).whole_calls[0].form == "intercept+channels_last"


@pytest.mark.parametrize("kind", ["lambdas", "closures", "models"])
def test_two_callables_of_one_name_get_their_own_verdicts(fakes, whole_calls, kind):
    fakes.add()
    layer = nn.Linear(8, 6)
    host_bound, lean = {
        "lambdas": [
            lambda x: F.linear(x, w).neg(),
            lambda x: F.linear(x, w).abs(),
        ],
        "closures": [lambda x, n=n: [F.linear(x, w), *map(torch.neg, [x] * n)] for n in (100, 0)],
        "models": [nn.Sequential(layer, *[nn.Tanh()] * n) for n in (100, 0)],
    }[kind]
    for target, seconds, form in [(host_bound, 2, "stock"), (lean, 0.5, "intercept")]:
        whole_calls.update(stock=1, intercept=seconds)
        decorated = amdtune.tuned(target)
        for _ in range(12):
            decorated(x)
        assert amdtune.report(decorated).whole_calls[0].form == form


def test_a_verdict_made_with_no_budget_left_is_not_stored(fakes, whole_calls, results):
    fakes.add()
    whole_calls.update(stock=1, intercept=2)
    scope = amdtune.tuned()
    render = scope(lambda rows: F.linear(x[:rows], w))
    render(1)
    scope.budget.spent = scope.budget.seconds
    with pytest.warns(UserWarning, match="budget"):  # noqa: PT031
        for _ in range(20):
            render(2)
    assert (amdtune.report(render).whole_calls[0].form, "verdict" in results.read_text()) == ("stock", False)
