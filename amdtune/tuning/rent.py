"""Rent before buying: a call that makes do with a choice gets a race once it has taken as long as one would."""

import math
from collections.abc import Callable
from typing import Any

import torch

from amdtune.tuning import timing
from amdtune.tuning.budget import Budget
from amdtune.tuning.devices import is_capturing

_RACE_SECONDS = {"cpu": 0.4, "cuda": 2.0}  # however small the call is. On a GPU that is mostly compiling
_RUNS_IN_A_RACE = 40
_FIRST_SAMPLE, _SAMPLE_GROWTH = 4, 8  # hits


class Rent:
    """Called on each hit, it tells whether this one is to be timed, or the race is paid for.

    The stored times are of another size, and will not do: the winner may be bad at this one.
    """

    def __init__(self, device: torch.device, stock_seconds: float | None) -> None:
        self.device, self.hits, self.is_paid = device, 0, False
        self._due = _FIRST_SAMPLE
        self._stock_seconds = stock_seconds or math.inf
        self._seconds = math.inf  # of a hit. The least that was measured, as noise only ever adds time

    def __call__(self, budget: Budget) -> bool:
        self.hits += 1
        return self.hits >= self._due and budget.remaining > 0 and not is_capturing()

    @property
    def hits_to_pay(self) -> float:
        seconds = min(self._seconds, self._stock_seconds)
        race = _RACE_SECONDS.get(self.device.type, 1.0) + _RUNS_IN_A_RACE * seconds
        return race / max(1e-7, seconds if self._seconds == math.inf else self._seconds)

    def sample(self, run: Callable[[], Any]) -> Any:
        result, seconds = timing.time_once(self.device, run)
        self._seconds = min(self._seconds, seconds)
        self._due = max(self.hits + 1, math.ceil(min(self.hits_to_pay, self.hits * _SAMPLE_GROWTH)))
        self.is_paid = self.hits >= self.hits_to_pay
        return result

    def waive(self) -> None:
        self.is_paid, self._due = True, 0
