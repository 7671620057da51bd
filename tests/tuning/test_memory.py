"""A program that fits in memory without amdtune fits with it."""

import gc
import itertools
import types
import unittest.mock
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune.tuning import memory, reference, timing
from tests.fakes import calls_in, only_row, trial_of

x, w = torch.randn(40, 64), torch.randn(48, 64)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def free(monkeypatch):
    """`free[0]` is the device's free memory."""
    amount = [2**40]
    monkeypatch.setattr(memory, "free", lambda _: amount[0])
    monkeypatch.setattr(memory, "_FRESH_SECONDS", -1)
    return amount


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("decorated", [False, True])
def test_a_race_holds_nothing_when_it_ends(fakes, decorated):
    seen = []

    def noting(finish):
        def candidate(*args):
            out = F.linear(*args)
            seen.extend(weakref.ref(each.untyped_storage()) for each in (out, *args[:2]))
            return finish(out)

        return candidate

    for cost, finish in [(0.5, lambda out: out), (9, lambda out: out), (0.5, torch.zeros_like), (0.5, lambda _: 1 / 0)]:
        fakes.add(fn=noting(finish), cost=cost)
    with amdtune.tuned():
        (amdtune.tuned(F.linear) if decorated else F.linear)(x.clone(), w.clone())
    assert seen
    assert not any(storage() is not None for storage in seen)


def test_a_reference_is_computed_in_pieces(fakes, monkeypatch):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 2**14)
    fakes.add("conv2d")
    image = torch.randn(1, 8, 256, 256)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile, amdtune.tuned(backends=["fake"]) as scope:
        F.conv2d(image, torch.randn(8, 8, 1, 1))
    assert only_row(scope).backend == "fake"
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1.1 * image.nbytes


def test_a_race_that_does_not_fit_waits_for_memory(fakes, free):
    fake, free[0] = fakes.add(), 1000
    with amdtune.tuned() as scope:
        for _ in range(5):
            F.linear(x, w)
        assert (fake.calls, amdtune.tune_pending()) == (0, 1)
        assert "does not fit" in only_row(scope).note
        free[0] = 2**40
        F.linear(x, w)
    assert (only_row(scope).backend, amdtune.tune_pending()) == ("fake", 0)


def test_a_race_that_does_not_fit_amid_a_whole_call_runs_at_its_end(fakes, free):
    fake = fakes.add()

    @amdtune.tuned
    def model():
        free[0] = 1000
        F.linear(x, w)
        free[0] = 2**40

    model()
    assert (only_row(model).backend, calls_in(fake, model)) == ("fake", 1)


def test_a_winner_with_a_large_workspace_does_not_serve_when_memory_is_short(fakes, free, monkeypatch):
    taken = [0]
    monkeypatch.setattr(memory, "allocated", lambda _: (0, taken[0]))
    hungry = fakes.add(fn=lambda *args: taken.append(taken.pop() + 2**30) or F.linear(*args), cost=0.1, name="hungry")
    modest = fakes.add()
    with amdtune.tuned() as scope:
        F.linear(x, w)
        assert trial_of(only_row(scope), "hungry").workspace == pytest.approx(2**30, rel=0.01)
        for free[0], runs in [(2**30, 0), (2**33, 1)]:
            assert calls_in(hungry, lambda: F.linear(x, w)) == runs
        free[0] = 2**30
        assert calls_in(modest, lambda: F.linear(x[:39], w)) == 1


@pytest.fixture
def cap():
    """Leaves the process so many more bytes."""

    def leave(amount):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + amount) / total)

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("spare", [1.1, 2, 4])
@torch.inference_mode()
def test_whatever_fits_for_stock_fits_for_tuning(cap, spare):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU()).to("cuda", torch.float16)
    image = torch.randn(1, 64, 1024, 1024, device="cuda", dtype=torch.float16)
    with amdtune.tuned(backends=["torch"]):  # libraries keep a workspace from their first call
        model(image[..., :64, :64])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    expected = model(image)[..., -1].float().cpu()
    cap(spare * (torch.cuda.max_memory_reserved() - reserved))
    for _ in range(3):
        with amdtune.tuned(backends=["torch", "hip"]):
            torch.testing.assert_close(model(image)[..., -1].float().cpu(), expected, atol=0.02, rtol=0)
    assert torch.cuda.memory_allocated() - before < 2**22
    cap(0)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"), amdtune.tuned(backends=["torch", "hip"]):
        model(image[..., :500])
    cap(2**33)
    assert amdtune.tune_pending() == 0


@pytest.mark.parametrize("milliseconds", [-1.78, 0.0])
def test_an_event_time_that_is_not_positive_is_not_believed(milliseconds, monkeypatch):
    queue = unittest.mock.Mock(elapsed_time=lambda _: milliseconds, is_integrated=True)
    monkeypatch.setattr(torch, "Event", lambda *_, **__: queue)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: queue)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: queue)
    monkeypatch.setattr(timing, "time_once", lambda *_: (None, 0.25))
    assert timing._gpu_timer(torch.device("cpu"))(lambda: None).device == 0.25


@pytest.mark.parametrize(("was_late", "seconds"), [(False, 6e-5), (True, 1e-5)])
def test_the_device_s_wait_for_a_slow_host_is_not_its_time(was_late, seconds, monkeypatch):
    elapsed_time = unittest.mock.Mock(side_effect=[0.06, 0.01])
    queue = unittest.mock.Mock(elapsed_time=elapsed_time, query=lambda: was_late, is_integrated=True)
    monkeypatch.setattr(torch, "Event", lambda *_, **__: queue)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: queue)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: queue)
    monkeypatch.setattr(timing, "time", unittest.mock.Mock(perf_counter=itertools.count(step=2e-4).__next__))
    assert timing._gpu_timer(torch.device("cpu"))(lambda: None).device == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("arch", "l2", "behind", "most"),
    [("gfx1103", 2, 0, 16), ("gfx1151", 2, 32, 64), ("gfx1100", 6, 96, 160), ("gfx942", 4, 252, 256)],
)
def test_the_buffer_that_flushes_the_cache_is_sized_by_the_chip(arch, l2, behind, most, monkeypatch):
    gpu = types.SimpleNamespace(gcnArchName=arch, L2_cache_size=l2 * 2**20)
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert l2 + behind <= timing.flush_bytes(torch.device("cuda:0")) / 2**20 <= most
