"""Stock that is wrong, fails, crawls or is barred."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.ops import OPS
from amdtune.tuning import stock as stock_module
from amdtune.tuning import timing
from tests.fakes import calls_in, only_row, trial_of
from tests.faulty import raising, sleeping, sound_conv, stock_convolution, unharmed

IMAGE, FILTERS = torch.randn(1, 4, 24, 24), torch.randn(4, 4, 3, 3)
RIGHT = sound_conv(IMAGE, FILTERS)


def conv(image=IMAGE):
    return F.conv2d(image, FILTERS)


def tuned(**policy):
    return amdtune.tuned(backends=["fake"], **policy)


def garbles(result, _):
    result[:, ::2] = 512
    return result


def overflows(result, x):
    return result * torch.nan if x.abs().max() > 100 else result


FAULTS = {
    "garbage": (garbles, 1, "is off by"),
    "NaN": (lambda result, _: result * torch.nan, 1, "gives NaN"),
    "NaN on loud data": (overflows, 1e3, "on a caller's data"),
    "garbage on loud data": (
        lambda result, x: result * 0 if x.abs().max() > 100 else result,
        1e3,
        "on a caller's data",
    ),
    "a library's error": (raising(RuntimeError, "miopenStatusUnknownError"), 1, "miopenStatusUnknownError"),
    "no memory": (raising(torch.OutOfMemoryError, "HIP out of memory."), 1, "out of memory"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_slower_candidate_that_is_right_serves_with_one_warning(fakes, name, intercept):
    fault, loudness, reason = FAULTS[name]
    fakes.add("conv2d", lambda *args: sound_conv(*args) * 0, cost=0.1, name="zeros")
    fakes.add("conv2d", lambda x, *rest: sound_conv(x.clamp(-2, 2), *rest), cost=0.2, name="clips")
    right = fakes.add("conv2d", sound_conv, cost=5, name="right")
    with stock_convolution(fault) as runs:
        with pytest.warns(UserWarning, match="stock is set aside") as caught, tuned(intercept=intercept) as scope:
            answers = [conv(IMAGE * loudness) for _ in range(3)]
        runs.clear()
        with tuned(on_miss="error"):
            assert calls_in(right, conv) == 1
    torch.testing.assert_close(answers, [RIGHT * loudness] * 3, atol=1e-4 * loudness, rtol=0)
    assert (len(caught), runs, only_row(scope).candidate) == (1, [], "right")
    assert reason in str(scope.report())


def test_a_decorator_never_steps_aside_to_a_stock_that_is_wrong(fakes):
    fakes.add("conv2d", sound_conv, cost=5)
    with stock_convolution(garbles), pytest.warns(UserWarning, match="stock is set aside"):
        answers = list(map(tuned()(conv), [IMAGE] * 20))
    torch.testing.assert_close(answers, [RIGHT] * 20)


def test_stock_that_fails_only_at_a_borrowed_size_is_rescued_there(fakes):
    fakes.add("conv2d", sound_conv, cost=5)
    wider = torch.randn(1, 4, 24, 30)
    fault = raising(RuntimeError, "no solver")
    with stock_convolution(lambda result, x: fault() if x.shape[-1] == 30 else result), tuned() as scope:
        conv()
        with pytest.warns(UserWarning, match="no solver"):
            torch.testing.assert_close(conv(wider), sound_conv(wider, FILTERS))
    assert {row.shapes[0][-1]: row.backend for row in scope.report().rows} == {24: "stock", 30: "fake"}


def test_when_a_rescuer_fails_the_next_one_serves(fakes):
    first, _ = fakes.add("conv2d", sound_conv, cost=2), fakes.add("conv2d", sound_conv, cost=3)
    with stock_convolution(garbles), pytest.warns(UserWarning, match="stock is set aside"), tuned():  # noqa: PT031
        conv()
        first.fn = raising(RuntimeError, "worn out")
        torch.testing.assert_close(conv(), RIGHT)


@pytest.mark.parametrize(
    "invalid",
    [
        lambda: F.conv2d(IMAGE[:, :3], FILTERS),
        lambda: F.conv2d(IMAGE, FILTERS.double()),
        lambda: F.conv2d(IMAGE, FILTERS, torch.ones(1)),
        lambda: F.conv2d(IMAGE[..., :2], FILTERS),
    ],
)
def test_an_invalid_call_raises_stocks_error_however_lenient_a_candidate_is(fakes, results, invalid):
    fakes.add("conv2d", lambda *_: RIGHT.clone())
    with pytest.raises(RuntimeError) as expected:
        invalid()
    with pytest.raises(RuntimeError) as raised, tuned():
        invalid()
    assert (str(raised.value), results.exists()) == (str(expected.value), False)


def test_with_no_rescuer_the_program_gets_stocks_own_exception_and_nothing_binds_later(fakes):
    fakes.add("conv2d", lambda *args: sound_conv(*args) * 0)
    fault = raising(torch.OutOfMemoryError, "try tiles")
    with stock_convolution(fault), tuned(), pytest.raises(torch.OutOfMemoryError, match="try tiles"):
        conv()
    slower = fakes.add("conv2d", sound_conv, cost=5)
    with tuned():
        conv()
        assert calls_in(slower, conv) == 0


def test_a_nan_in_the_callers_data_is_no_fault_of_stocks(fakes):
    fakes.add("conv2d", sound_conv, cost=5)
    spoilt = IMAGE.clone()
    spoilt[0, 0, 5, 5] = torch.nan
    with tuned() as scope:
        conv(spoilt)
    assert only_row(scope).backend == "stock"


@pytest.fixture
def crawling(fakes, monkeypatch):
    """Stock is very slow by both clocks: the race's timer, and the wall's."""
    monkeypatch.setattr(stock_module, "SLOW", 1e-3)
    monkeypatch.setattr("amdtune.tuning.race.SLOW", 1e-3)

    def fault(result, _):
        fakes.clock.timing = timing.Timing(0, 60)
        return sleeping(0.02)(result, _)

    with stock_convolution(fault) as runs:
        yield runs


@pytest.mark.parametrize("cost", [0.5, 59_000])
def test_a_very_slow_stock_runs_a_few_times(fakes, crawling, cost):
    fakes.add("conv2d", sound_conv, cost=cost)
    with tuned():
        conv()
    assert len(crawling) == 3


def test_a_race_that_the_budget_cuts_keeps_stocks_time(fakes, crawling):
    fast = fakes.add("conv2d", sound_conv)
    with pytest.warns(UserWarning, match="budget"), tuned(budget=0.03):
        conv()
    crawling.clear()
    with tuned():
        conv()
        assert calls_in(fast, conv) == 1
    assert not crawling


@pytest.mark.parametrize("on_miss", ["tune", "later"])
def test_a_skipped_stock_never_runs(fakes, on_miss):
    fakes.add("conv2d", lambda *args: sound_conv(*args) * 0, cost=0.1)
    fakes.add("conv2d", sound_conv, cost=5, name="right")
    model = tuned(skip_stock=["conv2d"], on_miss=on_miss)(lambda image: conv(image))
    with stock_convolution(unharmed) as runs:
        answers = [model(image) for image in [IMAGE] * 12 + [IMAGE[..., :20].contiguous()]]
    torch.testing.assert_close(answers, [RIGHT] * 12 + [RIGHT[..., :18]])
    assert (runs, {row.candidate for row in amdtune.report(model).rows}) == ([], {"right"})


def test_a_skipped_stock_runs_if_no_candidate_is_right(fakes):
    fakes.add("conv2d", lambda *args: sound_conv(*args) * 0)
    with tuned(skip_stock="conv2d"):
        torch.testing.assert_close(conv(), RIGHT)


def test_policies_with_and_without_stock_share_their_trials(fakes):
    slower = fakes.add("conv2d", sound_conv, cost=2, name="slower")
    with tuned(skip_stock=["conv2d"]):
        conv()
    with pytest.raises(amdtune.UntunedError), tuned(on_miss="error"):
        conv()
    with tuned() as scope:
        conv()
    assert (only_row(scope).backend, trial_of(only_row(scope), "slower").speedup) == ("stock", 0.5)
    with tuned(skip_stock=["conv2d"], on_miss="error"), tuned(skip_stock=["linear"]):
        assert calls_in(slower, conv) == 1


def test_skip_stock_checks_its_names():
    with pytest.raises(ValueError, match="Did you mean 'conv2d'"):
        amdtune.tuned(skip_stock=["conv2"])


def test_stock_is_not_set_aside_for_a_corner_that_only_the_races_own_data_reaches(fakes, monkeypatch):
    """cuDNN's attention does not give zeros for a query that sees no key."""
    attention, query = OPS["scaled_dot_product_attention"], torch.randn(1, 2, 32, 16)
    fakes.add(attention.name, cost=5)
    right = attention.stock
    monkeypatch.setattr(attention, "stock", lambda *args: right(*args) + 9 * ~args[3].any(-1, keepdim=True))
    with tuned() as scope:
        F.scaled_dot_product_attention(query, query, query, torch.ones(32, 32, dtype=torch.bool).tril())
    assert (only_row(scope).backend, only_row(scope).note) == ("stock", None)
