"""Running a call under graph capture, so that its work is done exactly once however the capture ends."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amdtune import _private
from amdtune.backends import explain
from amdtune.forms.graph.hazards import Hazards
from amdtune.tuning.race import is_out_of_memory


class Ruined(Exception):
    """The capture failed, and none of the call's GPU work was done."""


@functools.cache
def _side_stream(device: torch.device) -> Any:
    stream = torch.cuda.Stream(device)
    with _private.unobserved(), torch.cuda.stream(stream):  # BLAS makes its handles and workspaces on first use
        square = torch.ones(16, 16, device=device, dtype=torch.float16)
        torch.addmm(square[0], square, square @ square)
    return stream


_undestroyed: list[Any] = []


class Graph:
    """Destroying a graph would ruin a capture that is under way, and the garbage collector may run at any time."""

    def __init__(self) -> None:
        self.raw = torch.cuda.CUDAGraph()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # the interpreter is shutting down
            _undestroyed.append(self.raw)
            if not torch.cuda.is_current_stream_capturing():
                _undestroyed.clear()


class Capture:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph = Graph()
        self.hazards = Hazards(device, self._go_on_eagerly)
        self.reason: str | None = None  # why the graph does not hold the whole call
        self._pool = torch.cuda.graph_pool_handle()
        self._capturing = False

    def run(self, call: Callable[[], Any]) -> Any:
        """Capture the call and replay it once. Raises Ruined, or the call's own exception."""
        with self._on_side_stream():
            self.graph.raw.capture_begin(self._pool, capture_error_mode="thread_local")
            self._capturing = True
            try:
                with self.hazards.watching():
                    result = call()
            except BaseException as error:
                if self._capturing:
                    captures_fault = "captur" in str(error).lower() or is_out_of_memory(error)
                    self._end(replay=not captures_fault)  # the work before the call's own exception is still due
                    if captures_fault:
                        raise Ruined(explain(error)) from None
                raise
            if self._capturing:
                self._end(replay=True)
            return result

    def _go_on_eagerly(self, reason: str) -> None:
        self.reason = reason
        self._end(replay=True)

    def _end(self, replay: bool) -> None:
        self._capturing = False
        self.hazards.stopped = True
        with _private.unobserved(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")
            try:
                self.graph.raw.capture_end()
            except RuntimeError as error:
                self._recover()
                raise Ruined(explain(error)) from None
            if replay:
                self.graph.raw.replay()

    def _recover(self) -> None:
        _private.abandon_capture_pool(self.device.index, self._pool)
        _ruined_graphs.append(self.graph)
        # Torch's generator believes that the capture is still on, until one ends well.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured. Autocast's cached casts would not follow a changed weight."""
        caller, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        caching = torch.is_autocast_cache_enabled()
        side.wait_stream(caller)
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            caller.wait_stream(side)


_ruined_graphs: list[Any] = []  # never destroyed: the destructor of a half-ended capture may abort the process
