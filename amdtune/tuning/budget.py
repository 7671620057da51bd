"""The time that a scope may spend tuning."""

import contextlib
import math
import time
from collections.abc import Iterator


class OutOfTime(Exception):
    """The budget ran out in the middle of a race."""


class Budget:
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

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Only the one thread that is tuning enters this."""
        self._running_since = started = time.monotonic()
        try:
            yield
        finally:
            self._running_since = None
            self.spent += time.monotonic() - started
