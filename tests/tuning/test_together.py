"""The first wait: a whole call's new calls are learnt first, and then tuned together."""

import threading
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune.backends import Candidate, registry
from amdtune.tuning import timing, together
from amdtune.tuning.selftest import gate
from amdtune.tuning.waiting import Waiting
from tests.fakes import STOCK_SECONDS
from tests.faulty import sound_conv, stock_convolution
from tests.tuning.test_later import idle_until_tuned

x = torch.randn(4, 8)


class Compiler:
    """A backend whose candidates must be compiled, once for each weight."""

    def __init__(self, fakes, monkeypatch, **costs):
        self.compiled, self.raced, self.on_compile = [], [], lambda: None
        self.candidates = [self.candidate(name, fakes.add(cost=cost, name=name)) for name, cost in costs.items()]
        monkeypatch.setattr(registry, "offers", lambda backend, *_: (self.candidates * (backend == "fake"), None))
        monkeypatch.setattr(registry, "registered", lambda *_: [])
        monkeypatch.setattr("os.cpu_count", lambda: 4)

    def candidate(self, name, fake):
        def build(_, x, weight, *__):
            if (name, len(weight)) not in self.compiled:
                self.compiled.append((name, len(weight)))
                self.on_compile()
            self.raced += [] if x.is_meta else [len(weight)]
            return fake

        return Candidate("fake", name, "", build, compiles=True)


def model_of(**uses):
    """`w12=3` is three calls with a weight of 12 rows. Each takes stock as long as any other."""
    weights = {torch.randn(int(name[1:]), 8): count for name, count in uses.items()}
    return lambda: [F.linear(x, weight) for weight, count in weights.items() for _ in range(count)]


def winners_of(decorated):
    return {row.shapes[1][0]: row.candidate for row in amdtune.report(decorated).rows}


def test_its_calls_compile_side_by_side_and_race_costliest_first(fakes, monkeypatch):
    compiler = Compiler(fakes, monkeypatch, only=0.5)
    compiler.on_compile = threading.Barrier(2, timeout=20).wait
    model = amdtune.tuned(model_of(w10=2, w11=5, w12=3, w13=4), backends=["fake"])
    model()
    assert compiler.raced == [11, 13, 12, 10]
    assert set(winners_of(model).values()) == {"only"}
    assert (amdtune.report(model).time_saved, amdtune.report(model).time_tuning > 0) == (0, True)
    model()
    assert amdtune.report(model).time_saved == pytest.approx(14 * 5e-4)


def test_what_lost_for_the_costliest_calls_is_not_compiled_for_the_rest(fakes, monkeypatch):
    compiler = Compiler(fakes, monkeypatch, good=0.5, close=0.55, bad=2)
    amdtune.tuned(model_of(w10=6, w11=2, w12=2), backends=["fake"])()
    assert sorted(rows for name, rows in compiler.compiled if name == "bad") == [10]
    assert len(compiler.compiled) == 7


def test_a_call_that_cannot_repay_a_compiler_waits_until_it_has(fakes, monkeypatch):
    compiler = Compiler(fakes, monkeypatch, only=0.5)
    run, rare = model_of(w10=100, w11=1), model_of(w11=1)
    model = amdtune.tuned(run, backends=["fake"])
    model()
    assert winners_of(model) == {10: "only", 11: "stock"}
    timings = fakes.timings
    for on_miss in ("tune", "error"):
        amdtune.tuned(run, backends=["fake"], on_miss=on_miss)()
    assert (fakes.timings, compiler.compiled) == (timings, [("only", 10)])
    monkeypatch.setattr(timing, "time_once", lambda _, run: (run(), 1.0))
    with amdtune.tuned(backends=["fake"]) as scope:
        for _ in range(10):
            rare()
    assert winners_of(scope) == {11: "only"}


@pytest.mark.parametrize("on_miss", ["tune", "later"])
@pytest.mark.parametrize(("launch", "compiles"), [(0.3, True), (0.4, False)])
def test_nothing_is_compiled_for_a_whole_call_that_waits_for_the_host(fakes, monkeypatch, on_miss, launch, compiles):
    compiler = Compiler(fakes, monkeypatch, only=0.5)
    monkeypatch.setattr(Waiting, "launch_seconds", launch * STOCK_SECONDS)
    amdtune.tuned(model_of(w10=1, w11=1), backends=["fake"], on_miss=on_miss)()
    idle_until_tuned()
    assert bool(compiler.compiled) == compiles


def test_other_calls_race_while_a_self_test_runs(fakes, monkeypatch):
    norm, run, runs_before_the_wait = fakes.add("layer_norm"), model_of(w10=9), []
    monkeypatch.setattr("amdtune.tuning.entrants.Entrants.are_costly", True)
    test = Mock(ops=["linear"], is_overdue=bool, wait=lambda _: runs_before_the_wait.append(norm.calls) or False)
    monkeypatch.setattr(gate, "untested", lambda backend, *_, **__: test if backend == "hipblaslt" else None)
    amdtune.tuned(lambda: (run(), F.layer_norm(x, [8])), backends=["fake", "hipblaslt"])()
    assert runs_before_the_wait[0] > 0


def test_sizes_of_one_family_in_one_whole_call_share_a_race(fakes, monkeypatch):
    compiler, weight = Compiler(fakes, monkeypatch, only=0.5), torch.randn(10, 8)
    model = amdtune.tuned(lambda: [F.linear(torch.randn(n, 8), weight) for n in (40, 70, 70, 130)], backends=["fake"])
    model()
    assert compiler.raced == [10, 10]  # the second is its check at a ragged size
    assert [row.shapes[0][0] for row in amdtune.report(model).rows if not row.borrowed] == [70]


def test_a_whole_call_that_goes_on_and_on_gets_its_winners(fakes, monkeypatch):
    Compiler(fakes, monkeypatch, only=0.5)
    monkeypatch.setattr(together, "_PATIENCE", -1)  # not 0, as Windows' clock ticks every 16 ms
    model = amdtune.tuned(model_of(w10=5), backends=["fake"])
    model()
    assert amdtune.report(model).time_saved == pytest.approx(4 * 5e-4)


def test_a_whole_call_that_raises_does_not_wait_first(fakes, monkeypatch):
    compiler, run = Compiler(fakes, monkeypatch, only=0.5), model_of(w10=1)
    model = amdtune.tuned(lambda divisor: (run(), 1 / divisor), backends=["fake"])
    with pytest.raises(ZeroDivisionError):
        model(0)
    assert not compiler.compiled
    model(1)
    assert winners_of(model) == {10: "only"}


@pytest.mark.parametrize("calls", [1, 2])
def test_a_block_tunes_a_modules_calls_together(fakes, monkeypatch, calls):
    compiler, model = Compiler(fakes, monkeypatch, only=0.5), nn.Sequential(nn.Linear(8, 10), nn.Linear(10, 12))
    with torch.no_grad(), amdtune.tuned(backends=["fake"]) as scope:
        for number in range(calls):
            model(x)
            assert bool(compiler.compiled) == bool(number)
    assert winners_of(scope) == {10: "only", 12: "only"}


def test_a_wrong_stock_does_not_stand_in(fakes, monkeypatch):
    compiler = Compiler(fakes, monkeypatch)
    compiler.candidates.append(compiler.candidate("right", fakes.add("conv2d", sound_conv)))
    args = torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3)
    with stock_convolution(lambda result, _: result + 99), pytest.warns(UserWarning, match="set aside"):
        result = amdtune.tuned(F.conv2d, backends=["fake"])(*args)
    torch.testing.assert_close(result, sound_conv(*args))
