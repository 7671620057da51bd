"""Running a call under graph capture, so that its work is done exactly once however the capture ends."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from amdtune.forms.graph import neighbours
from amdtune.forms.graph.gpu import Gpu, Ruined
from amdtune.forms.graph.hazards import Hazards
from amdtune.forms.graph.reasons import SHARED_GENERATOR, TOO_LARGE, why_ruined
from amdtune.forms.graph.state import State
from amdtune.forms.graph.trace import Trace

_LOOKS_AT_MEMORY = 16  # times while the call allocates its allowance


class Capture:
    """Of a call that is known to be fit for a graph."""

    def __init__(self, gpu: Gpu, allowance: float, draws: bool) -> None:
        """`allowance` is in bytes. `draws` says that random numbers were drawn during an earlier such call."""
        self.gpu, self.recording = gpu, gpu.new_recording()
        self.reason: str | None = None  # why the graph does not hold the whole call
        self.allowance, self._draws, self._reserved = allowance, draws, gpu.reserved_memory()
        self.has_ended, self._over = False, threading.Event()  # the second is for other threads
        self._ruin: str | None = None

    @property
    def size(self) -> int:
        return max(0, self.gpu.reserved_memory() - self._reserved)

    def run(self, call: Callable[[], Any]) -> Any:
        """Capture the call and replay it once. Raises Ruined, or the call's own exception."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._over.set)
            stack.enter_context(neighbours.holding_back_waits(self._over, lambda: self.stop("it waits for the GPU")))
            shared = neighbours.other_threads_run()
            if shared and (self._draws or neighbours.others_are_drawing(self.gpu)):
                self.reason = SHARED_GENERATOR
            if self.reason:
                self.has_ended = True
                stack.close()
                return call()
            # A cast that autocast has cached is freed when the caller's autocast ends, and follows no weight.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(self.recording.started(may_draw=not shared))
            return self._record(call)

    def _record(self, call: Callable[[], Any]) -> Any:
        try:
            result = call()
        except BaseException as error:
            if not self.has_ended:
                captures_fault = "captur" in str(error).lower() or isinstance(error, torch.OutOfMemoryError)
                self._end(replay=not captures_fault)  # the work before the call's own exception is still due
                self._ruin = why_ruined(error) if captures_fault else None
            if self._ruin is None:
                raise
        if self._ruin is not None:  # the call may have caught the exception
            raise Ruined(self._ruin)
        if not self.has_ended:
            self._end(replay=True)
        return result

    def stop(self, reason: str) -> None:
        """Replay what there is so far, and let the call go on eagerly."""
        if not self.has_ended:
            self.reason = reason
            self._end(replay=True)
            self.recording.free()

    def _end(self, replay: bool) -> None:
        self.has_ended = True
        try:
            self.recording.end(replay)
        except Ruined as failure:
            self._ruin = str(failure)
            raise
        finally:
            self._over.set()


class TracedCapture(Capture):
    """It follows what the call reads, and ends before anything that a graph cannot hold."""

    def __init__(self, gpu: Gpu, state: State, allowance: float, draws: bool) -> None:
        super().__init__(gpu, allowance, draws)
        self.state, self.reason, self._unseen_bytes = state, state.obstacle, 0
        self.change: str | None = None  # what the call did in Python
        self.outside: dict[int, Callable[[], Any]] = {}  # the tensors that it read and did not make, by storage

    def _record(self, call: Callable[[], Any]) -> Any:
        hazards, trace = Hazards(self, self.gpu.device), Trace(self.state, self.stop)
        self.outside = hazards.outside

        def traced() -> Any:
            with hazards, trace.following():
                return call()

        result = super()._record(traced)
        if not self.reason:
            self.change = trace.change()
        return result

    def count_allocation(self, size: int) -> None:
        self._unseen_bytes += size
        if self._unseen_bytes > self.allowance / _LOOKS_AT_MEMORY:
            self._unseen_bytes = 0
            if self.size > self.allowance:
                self.stop(TOO_LARGE)
