"""Running a call under graph capture, so that its work is done exactly once however the capture ends."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from amdtune.backends import explain
from amdtune.forms.graph import neighbours
from amdtune.forms.graph.gpu import Gpu, Ruined
from amdtune.forms.graph.hazards import TOO_LARGE, Hazards
from amdtune.forms.graph.state import State
from amdtune.forms.graph.trace import Trace

_LOOKS_AT_MEMORY = 16  # times while the call allocates its allowance


class Capture:
    def __init__(self, gpu: Gpu, state: State, allowance: float, draws: bool) -> None:
        """`allowance` is in bytes. `draws` says that random numbers were drawn during an earlier such call."""
        self.gpu, self.state, self.recording = gpu, state, gpu.new_recording()
        self.reason: str | None = None  # why the graph does not hold the whole call
        self.change: str | None = None  # what the call did in Python
        self.outside: dict[int, Callable[[], Any]] = {}  # the tensors that it read and did not make, by storage
        self.allowance, self._draws = allowance, draws
        self._reserved, self._unseen_bytes = gpu.reserved_memory(), 0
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
                self.reason = "random numbers are drawn on the GPU while other threads run"
            if reason := self.reason or self.state.obstacle:
                self.reason, self.has_ended = reason, True
                stack.close()
                return call()
            # A cast that autocast has cached is freed when the caller's autocast ends, and follows no weight.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(self.recording.started(may_draw=not shared))
            return self._record(call, Hazards(self, self.gpu.device))

    def _record(self, call: Callable[[], Any], hazards: Hazards) -> Any:
        trace, self.outside = Trace(self.state, self.stop), hazards.outside
        try:
            with hazards, trace.following():
                result = call()
        except BaseException as error:
            if not self.has_ended:
                captures_fault = "captur" in str(error).lower() or isinstance(error, torch.OutOfMemoryError)
                self._end(replay=not captures_fault)  # the work before the call's own exception is still due
                self._ruin = explain(error) if captures_fault else None
            if self._ruin is None:
                raise
        if self._ruin is not None:  # the call may have caught the exception
            raise Ruined(self._ruin)
        if not self.has_ended:
            self._end(replay=True)
            self.change = trace.change()
        return result

    def stop(self, reason: str) -> None:
        """Replay what there is so far, and let the call go on eagerly."""
        if not self.has_ended:
            self.reason = reason
            self._end(replay=True)
            self.recording.free()

    def count_allocation(self, size: int) -> None:
        self._unseen_bytes += size
        if self._unseen_bytes > self.allowance / _LOOKS_AT_MEMORY:
            self._unseen_bytes = 0
            if self.size > self.allowance:
                self.stop(TOO_LARGE)

    def _end(self, replay: bool) -> None:
        self.has_ended = True
        try:
            self.recording.end(replay)
        except Ruined as failure:
            self._ruin = str(failure)
            raise
        finally:
            self._over.set()
