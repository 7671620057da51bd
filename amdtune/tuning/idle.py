"""Knowing when the program is idle, and giving way when it comes back."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from amdtune.tuning.budget import Budget, OutOfTime, T

TUNER = "amdtune-later"  # the thread's name
QUIET_SECONDS = 0.25
_LONGEST_HALT = 30  # seconds


class Program:
    def __init__(self) -> None:
        self.is_active = True  # the tuner clears it, and the program's next call sets it
        self.is_paused = False  # as far as the tuner has seen
        self.whole_calls: list[None] = []  # an item for each that is running
        self.threads: set[int] = set()  # that have queued a call
        self.memory = threading.Lock()  # held by a race whose memory the program may need

    @property
    def is_away(self) -> bool:
        return self.is_paused and not (self.is_active or self.whole_calls)

    def returns(self) -> None:
        if threading.current_thread().name != TUNER:  # a candidate may be decorated
            self.is_active = True
            with self.memory:
                pass

    def positions(self) -> list[object]:
        """Its threads stand still while they wait. That shows work which no scope sees, such as loading a model."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # this one would form a cycle, which would hold the others and their tensors
        return [(frame.f_code, frame.f_lasti) for thread in list(self.threads) if (frame := frames.get(thread))]


PROGRAM = Program()


def _is_computing() -> bool:
    """For the next moment. One long call, or a wait for the GPU, uses the CPU."""
    cpu = time.process_time()
    time.sleep(QUIET_SECONDS)
    return time.process_time() - cpu > QUIET_SECONDS / 2


def _give_way(*_: object) -> None:
    """A compiling thread's profile hook. A compiler cannot be stopped, and its Python half would hold up the program's.

    So the thread halts while the program computes. A program that does not may be waiting for a lock of this thread's.
    """
    if not PROGRAM.is_away:
        sys.setprofile(None)  # from Python 3.12, one thread's hook slows them all
        deadline = time.monotonic() + _LONGEST_HALT
        while _is_computing() and not PROGRAM.is_away and time.monotonic() < deadline:
            pass
        if PROGRAM.is_away:
            sys.setprofile(_give_way)


class Pause(Budget):
    """The time until the program comes back."""

    cores = 4
    is_waited_for = False

    def __init__(self) -> None:
        super().__init__()
        PROGRAM.is_active = PROGRAM.is_paused = False
        self._positions, self._is_over = PROGRAM.positions(), False

    @classmethod
    def wait(cls) -> "Pause | None":
        """None unless the program did nothing for a moment."""
        pause = cls()
        PROGRAM.is_paused = not (_is_computing() or pause.is_over)
        return pause if PROGRAM.is_paused else None

    @property
    def is_over(self) -> bool:
        self._is_over |= PROGRAM.is_active or bool(PROGRAM.whole_calls) or PROGRAM.positions() != self._positions
        PROGRAM.is_paused &= not self._is_over
        return self._is_over

    @property
    def remaining(self) -> float:
        return 0 if self.is_over else super().remaining

    def require_quiet(self) -> None:
        if self.is_over:
            raise OutOfTime

    def compile(self, build: Callable[[], T]) -> T:
        sys.setprofile(_give_way)
        try:
            return build()
        finally:
            sys.setprofile(None)

    @contextlib.contextmanager
    def drawing_on(self, budget: Budget) -> Iterator[None]:
        self.seconds, self.spent = budget.remaining, 0
        try:
            yield
        finally:
            budget.spent += self.spent
