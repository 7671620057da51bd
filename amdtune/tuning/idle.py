"""Knowing when the program is idle, and giving way when it comes back."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from amdtune.tuning.budget import Budget, OutOfTime

TUNER = "amdtune-later"  # the thread's name
QUIET_SECONDS = 0.25


class Program:
    def __init__(self) -> None:
        self.is_active = True  # the tuner clears it, and the program's next call sets it
        self.whole_calls: list[None] = []  # an item for each that is running
        self.threads: set[int] = set()  # that have queued a call
        self.memory = threading.Lock()  # held by a race whose memory the program may need

    def returns(self) -> None:
        if threading.current_thread().name != TUNER:  # a candidate may be decorated
            self.is_active = True
            with self.memory:
                pass

    def positions(self) -> list[object]:
        """Its threads stand still while they wait. That shows work which no scope sees, such as loading a model."""
        frames = sys._current_frames()
        return [(frame.f_code, frame.f_lasti) for thread in list(self.threads) if (frame := frames.get(thread))]


PROGRAM = Program()


class Pause(Budget):
    """The time until the program comes back."""

    cores = 2  # a compiler cannot be stopped, and its Python half slows the program's until it ends
    is_waited_for = False

    def __init__(self) -> None:
        super().__init__()
        PROGRAM.is_active = False
        self._positions, self._is_over = PROGRAM.positions(), False

    @classmethod
    def wait(cls) -> "Pause | None":
        """None unless the program did nothing for a moment. One long call, or a wait for the GPU, uses the CPU."""
        pause, cpu = cls(), time.process_time()
        time.sleep(QUIET_SECONDS)
        return None if pause.is_over or time.process_time() - cpu > QUIET_SECONDS / 2 else pause

    @property
    def is_over(self) -> bool:
        self._is_over |= PROGRAM.is_active or bool(PROGRAM.whole_calls) or PROGRAM.positions() != self._positions
        return self._is_over

    @property
    def remaining(self) -> float:
        return 0 if self.is_over else super().remaining

    def require_quiet(self) -> None:
        if self.is_over:
            raise OutOfTime

    @contextlib.contextmanager
    def drawing_on(self, budget: Budget) -> Iterator[None]:
        self.seconds, self.spent = budget.remaining, 0
        try:
            yield
        finally:
            budget.spent += self.spent
