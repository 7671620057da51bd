"""The running totals behind a report."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from amdtune.choice import Choice
from amdtune.ops import Call

MAX_DISTINCT_CALLS = 4096  # later ones are counted together


class Count(NamedTuple):
    choice: Choice  # the latest, unless that is untuned and an earlier one is not
    calls: int
    time_saved: float


class Tally:
    def __init__(self) -> None:
        self.counts: dict[Call, Count] = {}
        self.unlisted_calls = 0
        self.runs = 0  # stays in which a winner saved time
        self.seconds_tuning = 0.0  # for which calls waited
        self.races: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # of the forms of whole calls
        self.function_calls = self.dispatch_calls = 0  # all that each mode saw, recognised or not
        self._seconds = 0.0  # on the host, without tuning
        self._warm_calls, self._warm_seconds = 0, 0.0  # the part of those that is from stays which met no new call

    def add_choices(self, served: Iterable[tuple[Choice, int]]) -> None:
        for choice, calls in served:
            before = self.counts.get(choice.call)
            if before is None and len(self.counts) >= MAX_DISTINCT_CALLS:
                self.unlisted_calls += calls
                continue
            shown, earlier_calls, saved = before or (choice, 0, 0.0)
            shown = choice if choice.winner or not shown.winner else shown
            self.counts[choice.call] = Count(shown, earlier_calls + calls, saved + calls * choice.time_saved)

    def add_time(self, function_calls: int, dispatch_calls: int, seconds: float, warm: bool) -> None:
        self.function_calls += function_calls
        self.dispatch_calls += dispatch_calls
        self._seconds += seconds
        if warm:
            self._warm_calls += function_calls + dispatch_calls
            self._warm_seconds += seconds

    def copy(self) -> "Tally":
        copy = Tally()
        vars(copy).update(vars(self), counts=dict(self.counts), races=copy.races)
        races = (reference() for reference in self.races.keyrefs())  # other threads add to them with no lock
        copy.races.update(dict.fromkeys(filter(None, races)))
        return copy

    @property
    def recognised_calls(self) -> int:
        return sum(count.calls for count in self.counts.values()) + self.unlisted_calls

    @property
    def time_saved(self) -> float:
        return sum(count.time_saved for count in self.counts.values())

    def kernel_time(self, on_cpu_too: bool) -> float:
        """Seconds that devices spent in tuned calls."""
        counts = [count for call, count in self.counts.items() if on_cpu_too or call.device != "cpu"]
        return sum(calls * (choice.winner.device_time or 0) for choice, calls, _ in counts if choice.winner)

    @property
    def seconds_when_warm(self) -> float:
        """A model's first run also loads libraries and kernels, which says nothing of its pace."""
        calls = self.function_calls + self.dispatch_calls
        return calls * self._warm_seconds / self._warm_calls if self._warm_calls else self._seconds
