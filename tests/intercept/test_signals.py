"""What a signal's handler raises is the program's, and never a candidate's failure."""

import functools
import signal

import pytest
import torch
import torch.nn.functional as F

import amdtune
from tests.fakes import only_row

x, w = torch.randn(4, 8), torch.randn(6, 8)


def leave(error, number, frame):
    raise error


def uninstalls_itself(error, number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise error


def forgets_its_arguments(error, number, frame):
    del number, frame
    raise error


@pytest.mark.parametrize("handler", [leave, uninstalls_itself, forgets_its_arguments])
@pytest.mark.parametrize("error", [SystemExit, TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("during", ["support check", "race", "first run", "hit"])
def test_it_ends_the_call_and_blames_nobody(fakes, during, error, handler):
    armed = []

    def interrupt(moment):
        if moment in armed:
            armed.clear()
            signal.raise_signal(signal.SIGTERM)

    fakes.add(fn=lambda *args: interrupt("run") or F.linear(*args), supports=lambda *_: not interrupt("support"))
    if during in ("first run", "hit"):
        with amdtune.tuned(backends=["fake"], ops=None if during == "hit" else ["linear"]):
            F.linear(x, w)
    armed.append("support" if during == "support check" else "run")
    before = signal.signal(signal.SIGTERM, functools.partial(handler, error))
    try:
        with pytest.raises(error), amdtune.tuned(backends=["fake"]):
            F.linear(x, w)
    finally:
        signal.signal(signal.SIGTERM, before)
    with amdtune.tuned(backends=["fake"]) as scope:
        F.linear(x, w)
    assert only_row(scope).backend == "fake"
