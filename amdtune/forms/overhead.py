"""What intercepting costs, beside what winners save."""

import functools
import timeit

import torch

from amdtune import _private
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.stay import CURRENT
from amdtune.intercept.tally import Tally

_LOOKUP_SECONDS = 2.5e-6  # what a recognised call costs more than any other
_COLD_CODE = 1.5  # in a model, interception takes about this many times as long as in a tight loop
CLEAR_GAIN = 4  # times the cost of interception: winners that save this much pay for it
CLEARLY_REPAID = "its winners save far more than intercepting costs"


def time_intercepting(tally: Tally) -> float:
    """An estimate, from the counts and this machine's cost of one interception."""
    if not (tally.function_calls or tally.dispatch_calls):
        return 0.0
    function, dispatch = _seconds_per_interception()
    passing = tally.function_calls * function + tally.dispatch_calls * dispatch
    return _COLD_CODE * (passing + tally.recognised_calls * _LOOKUP_SECONDS)


def shortfall(tally: Tally) -> float:
    """Seconds that winners must yet save, to save far more than intercepting costs. Negative if they do."""
    return CLEAR_GAIN * time_intercepting(tally) - tally.time_saved


def is_clearly_repaid(tally: Tally, seconds: float) -> bool:
    """Only if kernels fill most of the call: where the host is the slower side, their savings are not the call's."""
    return shortfall(tally) < 0 and 2 * tally.kernel_time(on_cpu_too=True) > seconds


@functools.cache
def _seconds_per_interception() -> tuple[float, float]:
    """Of a call that each mode passes on."""
    function_modes, outside = _private.function_modes(), CURRENT.set(None)
    dispatch_modes = _private.dispatch_modes()
    try:
        _private.set_function_modes([])
        _private.set_dispatch_modes([])
        run = torch.zeros(1, device="cpu").neg
        times = []
        for function, dispatch in [([], []), ([FunctionMode()], []), ([], [DispatchMode()])]:
            _private.set_function_modes(function)
            _private.set_dispatch_modes(dispatch)
            times.append(min(timeit.repeat(run, number=20, repeat=5)) / 20)
    finally:
        _private.set_function_modes(function_modes)
        _private.set_dispatch_modes(dispatch_modes)
        CURRENT.reset(outside)
    return max(0, times[1] - times[0]), max(0, times[2] - times[0])
