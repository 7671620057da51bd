"""What stays in a scope cost, beside what their winners saved."""

import functools
import operator
import timeit
from collections.abc import Mapping
from typing import NamedTuple

import torch

from amdtune import _private
from amdtune.intercept.frame import CURRENT, Decision
from amdtune.intercept.modes import DispatchMode, FunctionMode

_LOOKUP_SECONDS = 2.5e-6  # what a recognised call costs more than any other
_COLD_CODE = 1.5  # in a model, interception takes about this many times as long as in a tight loop
CLEAR_GAIN = 4  # times the cost of interception: winners that save this much pay for it


class Stays(NamedTuple):
    """Totals over stays in which a mode was on."""

    function_calls: int = 0  # every call that the function mode saw, recognised or not
    dispatch_calls: int = 0
    seconds: float = 0.0  # on the host, without tuning
    warm_calls: int = 0  # the part of both that is from stays which met no new call
    warm_seconds: float = 0.0

    def plus(self, other: "Stays") -> "Stays":
        return Stays._make(map(operator.add, self, other))

    @property
    def seconds_when_warm(self) -> float:
        """A model's first run also loads libraries and kernels, which says nothing of its pace."""
        calls = self.function_calls + self.dispatch_calls
        return calls * self.warm_seconds / self.warm_calls if self.warm_calls else self.seconds

    def time_intercepting(self, recognised_calls: int) -> float:
        """An estimate, from the counts and this machine's cost of one interception."""
        if not (self.function_calls or self.dispatch_calls):
            return 0.0
        function, dispatch = _seconds_per_interception()
        return _COLD_CODE * (self[0] * function + self[1] * dispatch + recognised_calls * _LOOKUP_SECONDS)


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


def time_saved(decision: Decision, calls: int) -> float:
    winner = decision.winner
    return calls * (winner.stock_time - winner.time) if winner and winner.time and winner.stock_time else 0.0


def kernel_time(decision: Decision, calls: int) -> float:
    return calls * (decision.winner.device_time or 0) if decision.winner else 0.0


def channels_last_pays(counts: Mapping[Decision | None, int]) -> bool | None:
    """Whether a stay's channels-last calls, all together, took less than their contiguous twins would have."""
    gains = [
        calls * (decision.contiguous_time - decision.winner.time)
        for decision, calls in counts.items()
        if decision and decision.contiguous_time and decision.winner and decision.winner.time
    ]
    return sum(gains) > 0 if gains else None
