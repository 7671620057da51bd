"""The time that a scope may spend tuning."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05

# One race at a time in the process, on whichever device: two would compete for the interpreter and skew host times.
_turn = threading.RLock()


def _unlock_after_fork() -> None:
    global _turn
    _turn = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_after_fork)


class OutOfTime(Exception):
    """The budget ran out in the middle of a race."""


class Budget:
    cores = 16  # that may compile at once
    is_waited_for = True

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.spent = 0.0
        self.warned = False
        self._running_since: float | None = None

    @property
    def remaining(self) -> float:
        since = self._running_since
        return self.seconds - self.spent - (0 if since is None else time.monotonic() - since)

    def require_time(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime

    def require_quiet(self) -> None:
        """After a timing: raises OutOfTime if the program's own work has disturbed it."""

    def compile(self, build: Callable[[], T]) -> T:
        """On a thread of its own, which goes on when the time is up."""
        return build()

    def is_replaced_by(self, other: "Budget") -> bool:
        """Whether another scope could do what this one had no time for."""
        return other is not self and other.remaining > 0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until no other thread is tuning, and then spends."""
        lock, deadline = _turn, time.monotonic() + self.remaining
        self.require_time()
        while not lock.acquire(timeout=_POLL_SECONDS):
            if self.remaining <= 0 or time.monotonic() > deadline:
                raise OutOfTime
        self._running_since = started = time.monotonic()
        try:
            yield
        finally:
            self._running_since = None
            self.spent += time.monotonic() - started
            lock.release()
