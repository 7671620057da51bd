"""Sizes that change: a family of calls is tuned once, and a hot size earns a race of its own."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import results_at
from amdtune.tuning import timing
from tests.fakes import calls_in, only_row
from tests.faulty import sound_conv, stock_convolution, unharmed

w, filters = torch.randn(8, 8), torch.randn(4, 4, 3, 3)
attention = F.scaled_dot_product_attention


def image(n):
    return torch.randn(1, 4, n, 40)


def eager_attention(n):
    query, cache = torch.randn(4, 1, 32), torch.randn(4, n, 32)
    return torch.bmm(torch.bmm(query, cache.mT).softmax(-1), cache)


PROGRAMS = {
    "linear": lambda n: F.linear(torch.randn(2, n, 8), w),
    "matmul": eager_attention,
    "conv1d": lambda n: F.conv1d(torch.randn(1, 4, 50 * n), filters[..., 0]),
    "conv2d": lambda n: F.conv2d(image(n), filters, padding=1),
    "conv3d": lambda n: F.conv3d(torch.randn(1, 4, n, 5, 5), filters[..., None]),
    "group_norm": lambda n: F.group_norm(image(n), 2),
    "batch_norm": lambda n: F.batch_norm(image(n), torch.zeros(4), torch.ones(4)),
    "layer_norm": lambda n: F.layer_norm(torch.randn(n, 8), (8,)),
    "silu": lambda n: F.silu(torch.randn(1, 4, 40, n)),
    "silu_and_mul": lambda n: amdtune.functional.silu_and_mul(torch.randn(n, 8)),
    "fused_conv": lambda n: amdtune.functional.fused_conv(x := image(n), filters[:4], padding=1, residual=x),
    "pad": lambda n: F.pad(image(n), (1, 1, 1, 1), "replicate"),
    "interpolate": lambda n: F.interpolate(image(n), scale_factor=2),
    "scaled_dot_product_attention": lambda n: attention(*torch.randn(3, 1, 2, n, 8), is_causal=True),
}


def tuned(**policy):
    return amdtune.tuned(backends=["fake"], **policy)


@pytest.fixture
def hits_take(monkeypatch):
    """Sets what a hit takes when it is timed."""
    return lambda seconds: monkeypatch.setattr(timing, "time_once", lambda _, run: (run(), seconds))


@pytest.mark.parametrize("on_miss", ["tune", "later", "stock", "error"])
@pytest.mark.parametrize("op", PROGRAMS)
def test_a_nearby_size_borrows_under_any_policy(fakes, op, on_miss):
    fakes.add(op)
    with tuned():
        PROGRAMS[op](30)
    timings = fakes.timings
    for size in (19, 31, 47, 100):
        torch.manual_seed(size)
        with tuned(on_miss=on_miss) as scope:
            result = PROGRAMS[op](size)
        torch.manual_seed(size)
        torch.testing.assert_close(result, expected := PROGRAMS[op](size))
        assert result.stride() == expected.stride()
        assert {(row.backend, row.borrowed) for row in scope.report().rows} == {("fake", True)}
    assert fakes.timings == timings
    assert "borrowed" in str(scope.report())


def test_the_nearest_size_lends_and_a_far_one_does_not(fakes):
    for name, side in [("small", 20), ("large", 300)]:
        fake = fakes.add("conv2d", name=name)
        fake.cost = lambda fake=fake, side=side: 0.1 if fake.last_shapes[0][2] == side else 0.5
    with tuned() as scope:
        for side in (20, 300, 70, 90):
            PROGRAMS["conv2d"](side)
    served = {row.shapes[0][2]: (row.candidate, row.borrowed) for row in scope.report().rows}
    assert served == {20: ("small", False), 300: ("large", False), 70: ("small", True), 90: ("large", True)}


def test_a_borrowed_row_has_its_times_scaled(fakes):
    fakes.add("conv2d")
    with tuned():
        PROGRAMS["conv2d"](20)
    with tuned() as scope:
        PROGRAMS["conv2d"](40)
    assert (only_row(scope).time, only_row(scope).speedup, scope.report().time_tuning) == (1e-3, 2, 0)


@pytest.mark.parametrize("data", [torch.randn, torch.zeros])
@pytest.mark.parametrize("side", [31, 1200])
def test_a_borrowed_winner_that_is_wrong_at_this_size_does_not_serve_and_stock_is_not_asked(fakes, data, side):
    def whole_tiles_only(x, *rest):
        out = sound_conv(x, *rest)
        out[..., -1, :] *= x.shape[2] == side - 1
        return out

    fakes.add("conv2d", whole_tiles_only, cost=0.1)
    fakes.add("conv2d", sound_conv, name="right")
    with tuned(), stock_convolution(unharmed) as runs:
        F.conv2d(torch.randn(1, 4, side - 1, 400), filters)
        runs.clear()
        with tuned() as scope:
            F.conv2d(data(1, 4, side, 400), filters)
            result = F.conv2d(x := torch.randn(1, 4, side, 400), filters)
    torch.testing.assert_close(result, sound_conv(x, filters))
    assert (only_row(scope).candidate, runs) == ("right", [])


def test_a_size_that_stock_rejects_borrows_nothing(fakes):
    fakes.add("matmul", lambda a, b, _: a[: len(b), :, : b.shape[1]] @ b[: len(a), : a.shape[2]])
    with tuned():
        torch.ones(3, 20, 20) @ torch.ones(3, 20, 20)
        for shape in [(3, 21, 20), (4, 20, 20)]:
            with pytest.raises(RuntimeError):
                torch.ones(3, 20, 20) @ torch.ones(shape)


def test_a_borrowed_call_is_recorded_and_a_newcomer_is_raced(fakes, results):
    fakes.add("conv2d")
    with tuned():
        PROGRAMS["conv2d"](30)
    with tuned(on_miss="record") as scope:
        PROGRAMS["conv2d"](33)
    assert (only_row(scope).backend, "[1,4,33,40]" in results.read_text()) == ("fake", True)
    fakes.add("conv2d", cost=0.1, name="newcomer")
    with tuned() as scope:
        PROGRAMS["conv2d"](35)
    assert (only_row(scope).candidate, only_row(scope).borrowed) == ("newcomer", False)


@pytest.mark.parametrize(("first", "then", "decorated"), [(0.1, 5, False), (5, 0.1, False), (5, 0.1, True)])
@pytest.mark.parametrize("rows", [96, 200])  # in the first size's bucket, and beyond it
def test_a_hot_size_earns_a_race_of_its_own(fakes, hits_take, results, rows, first, then, decorated):
    fake, x = fakes.add(), torch.randn(rows, 8)
    fake.cost = lambda: then if fake.last_shapes[0][0] == rows else first
    hits_take(0.005)
    with tuned():
        F.linear(torch.randn(70, 8), w)
    run = tuned()(lambda: F.linear(x, w)) if decorated else lambda: F.linear(x, w)
    with contextlib.nullcontext() if decorated else tuned():
        for _ in range(20):
            run()
        assert len(results_at(results).entries) == 1
        for _ in range(600):
            run()
    for size, cost in [(70, first), (rows, then)]:
        with tuned(on_miss="error") as scope:
            F.linear(torch.randn(size, 8), w)
        assert (only_row(scope).backend, only_row(scope).borrowed) == ("fake" if cost < 1 else "stock", False)


def test_a_race_on_a_slice_is_not_credited_to_contiguous_calls(fakes):
    hidden, token = torch.randn(1, 30, 8), torch.randn(1, 1, 8)
    fake = fakes.add(fn=lambda x, *rest: setattr(fake, "cost", 5 if x.stride(0) == 8 else 0.1) or F.linear(x, *rest))
    with tuned() as scope:
        F.linear(hidden[:, -1:], w)
    assert only_row(scope).backend == "fake"
    for on_miss in ("error", "tune"):
        with tuned(on_miss=on_miss) as scope:
            F.linear(token, w)
        assert only_row(scope).time_saved == 0


@pytest.mark.filterwarnings("ignore:amdtune")
def test_new_sizes_are_cheap_once_the_budget_is_spent_and_can_still_borrow(fakes):
    fake, other = fakes.add("conv2d"), torch.randn(2, 4, 3, 3)
    with tuned():
        F.conv2d(image(300), other)
    images, events = [image(side) for side in range(8, 108)], []
    with tuned(budget=0) as scope:
        for each in images[:50]:
            F.conv2d(each, filters), F.conv2d(each, other)
        sys.setprofile(lambda frame, event, arg: events.append(event))
        try:
            for each in images[50:]:
                F.conv2d(each, filters)
        finally:
            sys.setprofile(None)
        assert calls_in(fake, lambda: F.conv2d(image(200), other)) == 1
    assert events.count("call") / 50 < 100
    assert sum(row.calls for row in scope.report().rows) + scope.report().unlisted_calls == 151
    with tuned():
        F.conv2d(images[-1], filters)
        assert calls_in(fake, lambda: F.conv2d(images[-1], filters)) == 1
