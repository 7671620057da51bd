"""`on_miss="later"`: tuning in the program's pauses, or when it asks."""

import gc
import threading
import time
import weakref

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.backends import registry
from amdtune.forms import overhead
from amdtune.forms.whole_calls import running
from amdtune.tuning import Budget, idle, later, memory, pending, timing
from amdtune.tuning.idle import PROGRAM, Pause
from amdtune.tuning.waiting import Waiting
from tests.fakes import STOCK_SECONDS, Fakes, calls_in, only_row, run_python

x, w = torch.randn(40, 8), torch.randn(6, 8)
PATIENCE = 60


def tuned(**policy):
    return amdtune.tuned(backends=["fake"], on_miss="later", **policy)


@pytest.fixture
def never_idle():
    PROGRAM.whole_calls.append(None)
    yield
    PROGRAM.whole_calls.pop()


def idle_until_tuned():
    if tuner := later._tuner:
        tuner.join(PATIENCE)
    assert amdtune.tune_pending(0) == 0


@pytest.mark.usefixtures("never_idle")
def test_a_miss_runs_stock_and_is_tuned_when_asked(fakes, intercept):
    fake = fakes.add()
    with tuned(intercept=intercept) as scope:
        for rows in (1, 20, 30, 40, 40):
            assert torch.equal(F.linear(x[:rows], w), x[:rows] @ w.T)
        assert (fake.calls, fakes.timings, scope.report().time_tuning) == (0, 0, 0)
        assert "tune_pending" in str(scope.report())
        assert (amdtune.tune_pending(budget=0), amdtune.tune_pending()) == (4, 0)
        assert [calls_in(fake, lambda n=n: F.linear(x[:n], w)) for n in (1, 20, 30, 40)] == [1] * 4
    assert sorted(row.shapes[0][0] for row in scope.report().rows if not row.borrowed) == [1, 40]


def test_tune_pending_checks_its_budget():
    with pytest.raises(ValueError, match="give seconds"):
        amdtune.tune_pending(-1)


@pytest.mark.usefixtures("never_idle")
def test_a_call_waits_for_the_switches_that_it_had(fakes):
    fakes.add()
    with tuned(), torch.backends.mkldnn.flags(enabled=False):
        F.linear(x, w)
    assert amdtune.tune_pending() == 1
    with torch.backends.mkldnn.flags(enabled=False):
        assert amdtune.tune_pending() == 0


@pytest.mark.usefixtures("never_idle")
def test_a_decorator_stands_aside_until_its_calls_are_tuned(fakes, results):
    fake = fakes.add(cost=0.94)
    model = tuned()(lambda: [F.linear(x, w), *map(torch.neg, [x] * 500)])
    for _ in range(5):
        model()
    assert (only_row(model).calls, results.exists()) == (1, False)
    amdtune.tune_pending()
    assert calls_in(fake, model) == 1


@pytest.mark.usefixtures("never_idle")
@pytest.mark.parametrize(
    ("launch", "intercepting", "policy", "looks_again"),
    [(0.6, 0.6, {}, False), (0.3, 0.6, {}, True), (0.6, 0.4, {}, True), (0.6, 0.6, {"keep_strides": False}, True)],
)
def test_a_host_bound_decorator_stays_aside_if_nothing_can_gain(
    fakes, monkeypatch, launch, intercepting, policy, looks_again
):
    monkeypatch.setattr(Waiting, "launch_seconds", launch * STOCK_SECONDS)
    monkeypatch.setattr(overhead, "time_intercepting", lambda _: intercepting * STOCK_SECONDS)
    fake, image, filters = fakes.add("conv2d", cost=0.5), torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3)
    model = tuned(**policy)(lambda: F.conv2d(image, filters))
    model()
    pending.time_stock(*pending.QUEUE.values(), Budget())
    registry.announce_change()  # as a self-test does when it ends
    amdtune.tune_pending()
    assert calls_in(fake, model) == looks_again

    another = fakes.add("conv2d", cost=0.01)
    model()
    amdtune.tune_pending()
    assert another.calls > 0


@pytest.mark.usefixtures("never_idle")
def test_a_decorator_takes_a_clear_gain_while_its_other_calls_still_wait(fakes, monkeypatch):
    monkeypatch.setattr(overhead, "time_intercepting", lambda _: 1e-4)
    fake, weights = fakes.add(), [torch.randn(width, 8) for width in range(7, 27)]

    @tuned()
    def model(x):
        with torch.backends.mkldnn.flags(enabled=False):  # these stay in the queue
            waiting = [F.linear(x, weight) for weight in weights]
        return F.linear(x, w), waiting

    model(x)
    model(x[:35])
    assert amdtune.tune_pending(0) == 21  # the second size was not even looked at
    pending.race(min(pending.QUEUE.values(), key=lambda each: each.call.tensors[1].shape), Budget())
    assert [calls_in(fake, lambda n=n: model(x[:n])) for n in (40, 35)] == [1, 1]


@pytest.mark.parametrize("in_a_scope", [True, False])
def test_a_compiler_halts_while_the_program_computes_and_not_while_it_waits(monkeypatch, in_a_scope):
    begun, back, halted, waits, compiled = (threading.Event() for _ in range(5))
    monkeypatch.setattr(idle, "_is_computing", lambda: halted.set() or not waits.wait(0.01))

    def compile_a_kernel():
        begun.set()
        back.wait(PATIENCE)
        compiled.set()

    def job():
        if not in_a_scope:
            monkeypatch.setattr(PROGRAM, "positions", lambda: ["elsewhere"])
            assert pause.is_over  # as the tuner keeps asking
        back.set()
        had_halted = halted.wait(PATIENCE) and not compiled.is_set()
        waits.set()
        return had_halted, compiled.wait(PATIENCE)

    monkeypatch.setattr(PROGRAM, "positions", list)
    pause = Pause()
    PROGRAM.is_paused = True
    threading.Thread(target=pause.compile, args=(compile_a_kernel,)).start()
    assert begun.wait(PATIENCE)
    assert not halted.is_set()
    assert (running(job) if in_a_scope else job()) == (True, True)


@pytest.mark.usefixtures("never_idle")
def test_a_hot_size_is_queued_and_keeps_its_winner_meanwhile(fakes, monkeypatch):
    monkeypatch.setattr(timing, "time_once", lambda _, run: (run(), 1.0))
    fake = fakes.add()
    with tuned() as scope:
        F.linear(x[:35], w)
        amdtune.tune_pending()
        assert calls_in(fake, lambda: [F.linear(x, w) for _ in range(20)]) == 20
        assert (amdtune.tune_pending(0), amdtune.tune_pending()) == (1, 0)
        F.linear(x, w)
    assert not any(row.borrowed for row in scope.report().rows)


def test_a_pause_goes_first_to_the_call_on_which_stock_is_slowest(fakes, monkeypatch):
    raced, small = [], w[:2]
    fakes.add(fn=lambda x, weight, bias: raced.append(len(weight)) or F.linear(x, weight))

    def timer(run):
        measured = Fakes.timer(fakes, run)
        return measured._replace(device=measured.device * (9 if len(run.args[1]) == len(small) else 1))

    monkeypatch.setattr(fakes, "timer", timer)
    tuned()(lambda: (F.linear(x, w), F.linear(x, small)))()
    idle_until_tuned()
    assert list(dict.fromkeys(raced)) == [len(small), len(w)]


def test_watching_the_program_holds_none_of_its_tensors():
    def step():
        activations = torch.ones(8)
        (watcher := threading.Thread(target=PROGRAM.positions)).start()
        watcher.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


def test_a_pause_is_used_even_inside_a_block(fakes):
    fake = fakes.add()
    with tuned():
        F.linear(x, w)
        idle_until_tuned()
        assert calls_in(fake, lambda: F.linear(x, w)) == 1


@pytest.mark.parametrize("comeback", ["block", "decorator", "no scope"])
def test_the_program_stops_the_race_and_the_timing_that_it_disturbed_is_thrown_away(fakes, results, comeback):
    timed, disturbed, states = threading.Event(), threading.Event(), []

    def cost():
        if fake.calls == 2:  # its first timed run
            timed.set()
            disturbed.wait(PATIENCE)
            return 100
        return 0.5

    def job():
        disturbed.set()
        while later._tuner and not results.exists():
            torch.ones(1)
        states.append(fake.calls)

    fake = fakes.add(cost=cost)
    with tuned():
        F.linear(x, w)
    assert timed.wait(PATIENCE)
    if comeback == "block":
        with tuned():
            job()
    else:
        (tuned()(job) if comeback == "decorator" else job)()
    idle_until_tuned()
    with tuned() as scope:
        F.linear(x, w)
    assert (states, only_row(scope).speedup) == ([2], 2)


def test_the_program_waits_for_memory_that_it_needs(fakes, monkeypatch):
    monkeypatch.setattr(memory, "could_starve_the_program", lambda *_: True)
    racing, events = threading.Event(), []

    def slow_to_let_go(*args):
        if not racing.is_set():
            racing.set()
            time.sleep(0.2)
            events.append("race")
        return F.linear(*args)

    fakes.add(fn=slow_to_let_go)
    with tuned():
        F.linear(x, w)
        assert racing.wait(PATIENCE)
        torch.ones(1)
        events.append("job")
    idle_until_tuned()
    assert events == ["race", "job"]


def test_a_budget_that_is_given_bounds_the_pauses_too(fakes):
    fake = fakes.add()
    with tuned(budget=0):
        F.linear(x, w)
    if tuner := later._tuner:
        tuner.join(PATIENCE)
    assert (fake.calls, amdtune.tune_pending(0), amdtune.tune_pending()) == (0, 1, 0)


def test_an_exit_in_the_middle_of_a_race_blames_no_candidate(results):
    code = """
        import threading, time
        racing = threading.Event()
        fakes.add(fn=lambda *args: racing.set() or time.sleep(0.3) or F.linear(*args))
        with amdtune.tuned(on_miss="later", backends=["fake"]):
            F.linear(x, w)
        assert racing.wait(60)
    """
    run_python(code)
    assert not list(results.parent.glob("*attempt*"))
