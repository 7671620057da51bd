"""A stay: the time from one entry into a scope until its exit."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from amdtune.cache import default_path
from amdtune.choice import Choice
from amdtune.intercept.routes import Route, Routes, routes_for
from amdtune.intercept.tally import MAX_DISTINCT_CALLS, Tally
from amdtune.policy import Kind, Policy
from amdtune.tuning import Budget
from amdtune.tuning.waiting import Waiting

PROCESS_TALLY = Tally()
tallying = threading.RLock()
if sys.platform != "win32":  # it is never held for long
    os.register_at_fork(before=tallying.acquire, after_in_parent=tallying.release, after_in_child=tallying.release)


class Owner(Protocol):
    """A scope, as far as its stays need it."""

    @property
    def policy(self) -> Policy: ...
    @property
    def budget(self) -> Budget: ...
    @property
    def tally(self) -> Tally: ...


class Guest(NamedTuple):
    """The owner of a stay that amdtune itself opens inside the user's, and that has no report of its own."""

    policy: Policy
    budget: Budget
    tally: Tally


@functools.lru_cache(maxsize=64)  # a block around a quick model is entered thousands of times a second
def _settled(policy: Policy, channels_last: bool, graph: bool, _default_path: object) -> tuple[Kind | None, Routes]:
    return policy.kind, routes_for(policy.in_form(channels_last, graph))


class Stay:
    """Making one changes nothing: `enter` does."""

    def __init__(
        self,
        scope: Owner,
        parent: "Stay | None",
        intercepts: bool = True,
        channels_last: bool = False,
        graph: bool = False,
    ) -> None:
        self.parent, self.tally = parent, scope.tally
        self.policy: Policy = scope.policy.within(parent.policy) if parent else scope.policy
        self.budget: Budget = parent.budget if parent and scope.policy.budget is None else scope.budget
        kind, self.routes = _settled(self.policy, channels_last, graph, self.policy.persist is None and default_path())
        self.kind = kind if intercepts else None  # of its mode. None once it is closed, too
        self.closed = False
        self.after_leaving: list[Callable[[Stay], None]] = []
        self.is_in_whole_call: Callable[[], bool] = bool  # now and then it is asked, and may look at the stack
        self.put_off: list[Waiting] = []  # until its whole call ends
        self.queued: list[Waiting] = []  # until the program is idle

        around = parent.tallies if parent else (PROCESS_TALLY,)
        self.tallies: tuple[Tally, ...] = around if scope.tally in around else (*around, scope.tally)
        self.own_tallies = self.tallies[len(around) if parent else 0 :]  # the others count its time in their own
        self.counts: defaultdict[Route, int] = defaultdict(int)  # that the tallies do not have yet
        self.first_calls, self.first_calls_seconds = 0, 0.0  # those that had no route
        self.seconds_tuning = 0.0

        # Set on entering.
        self.alone = True  # nothing else runs on this thread until it is left, so older stays need no mode
        self.outside: Stay | None = None
        self.modes_wanted_before: Any = None
        self.modes_found: Any = None  # others than those wanted inside a mode's handler, and on autograd's threads
        self.modes: Any = ()  # the thread's two, which count all that they see
        self.meters_on_entering = self._meters_on_leaving = (0, 0, 0.0)

    def without_a_mode(self) -> "Stay":
        """A stay inside this one that is never entered, and counts nothing."""
        inner = object.__new__(Stay)
        inner.__dict__ = self.__dict__ | {"kind": None, "parent": self}
        return inner

    def chain(self) -> Iterator["Stay"]:
        """This stay, and those around it."""
        stay: Stay | None = self
        while stay is not None:
            yield stay
            stay = stay.parent

    def guest(self, policy: Policy) -> Guest:
        return Guest(policy, self.budget, self.tally)

    def served(self) -> list[tuple[Choice, int]]:
        return [(route.choice, calls) for route, calls in self.counts.copy().items() if route.choice]

    def count_first_call(self, route: Route, seconds: float) -> None:
        self.first_calls += 1
        self.first_calls_seconds += seconds
        self.counts[route] += 1
        if len(self.counts) > MAX_DISTINCT_CALLS:
            with tallying:
                for tally in self.tallies:
                    tally.add_choices(self.served())
                self.counts = defaultdict(int)

    def read_meters(self) -> tuple[int, int, float]:
        function, dispatch = self.modes
        return function.calls, dispatch.calls, time.perf_counter() - self.first_calls_seconds if self.kind else 0.0

    def close(self) -> None:
        self._meters_on_leaving = self.read_meters()
        self.closed, self.kind = True, None
        if self.parent:
            self.parent.first_calls += self.first_calls
            self.parent.first_calls_seconds += self.first_calls_seconds

    def add_to(self, tally: Tally, timed: bool = True) -> Tally:
        """Its counts, and its time so far."""
        if self.counts:
            tally.add_choices(served := self.served())
            tally.runs += any(choice.time_saved for choice, _ in served)
            undescribed = (calls for route, calls in self.counts.copy().items() if route.keys and not route.choice)
            tally.unlisted_calls += sum(undescribed)
        tally.seconds_tuning += self.seconds_tuning
        if timed:
            now, then = self._meters_on_leaving if self.closed else self.read_meters(), self.meters_on_entering
            tally.add_time(now[0] - then[0], now[1] - then[1], now[2] - then[2], warm=not self.first_calls)
        return tally


CURRENT: ContextVar[Stay | None] = ContextVar("amdtune_stay", default=None)


def first_open(stay: Stay | None) -> Stay | None:
    """A task can outlive the scope in which it was started. It is then in the scopes around that one."""
    while stay is not None and stay.closed:
        stay = stay.parent
    return stay


@contextlib.contextmanager
def outside_scopes() -> Iterator[None]:
    """For tuning: a candidate may itself be decorated."""
    outside = CURRENT.set(None)
    try:
        yield
    finally:
        CURRENT.reset(outside)
