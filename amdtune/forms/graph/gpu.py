"""All that graphs ask of a GPU: its streams, its memory, its random generator, and recording."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from amdtune import _private
from amdtune.forms.graph.reasons import why_ruined
from amdtune.tuning import memory

capturing = threading.Lock()  # one capture at a time in a process
_undestroyed: list[Any] = []  # destroying a graph would ruin a capture, and the garbage collector may run at any time
_ruined: list[Any] = []  # never destroyed: the destructor of a half-ended capture may abort the process


class Ruined(Exception):
    """The capture failed, and none of the call's GPU work was done."""


class Gpu:
    # HIP lets some calls through under capture that it does not record, where CUDA raises an error.
    may_omit_work = torch.version.hip is not None

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()  # graphs share BLAS workspaces, and each has one set of buffers
        self._last_stream: Any = None

    def follow_last_replay(self) -> None:
        last = self._last_stream
        if last is None or last.cuda_stream != _private.current_stream_handle(self.device.index):
            self._last_stream = torch.cuda.current_stream(self.device)
            if last is not None:
                self._last_stream.wait_stream(last)

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def random_position(self) -> object:
        return self.generator.get_offset()

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def reserved_memory(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def make_room(self) -> int:
        """The bytes that a graph could take. It cannot use the allocator's cache, so a large one is emptied."""
        cached = self.reserved_memory() - torch.cuda.memory_allocated(self.device)
        if memory.free(self.device) < 2 * cached:
            torch.cuda.empty_cache()
            cached = self.reserved_memory() - torch.cuda.memory_allocated(self.device)
        return int(memory.free(self.device)) - cached

    @functools.cached_property
    def side_stream(self) -> Any:
        """The default stream cannot be captured."""
        return torch.cuda.Stream(self.device)

    def new_recording(self) -> "Recording":
        return Recording(self)


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None


class Recording:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._graph, self._pool = gpu, torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        self._caller = torch.cuda.current_stream(gpu.device)
        self.replay = self._graph.replay

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # the interpreter is shutting down
            _undestroyed.append(vars(self).pop("_graph"))
            del self.replay
            destroy_dropped_graphs()

    @contextlib.contextmanager
    def started(self, may_draw: bool) -> Iterator[None]:
        """Launches are recorded until `end`. Unless the graph may draw random numbers, other threads still can."""
        side, generator = self._gpu.side_stream, self._gpu.generator
        side.wait_stream(self._caller)
        with torch.cuda.device(self._gpu.device), torch.cuda.stream(side):
            try:
                with torch.inference_mode(False), _private.unobserved():  # the generator's tensors outlive the mode
                    square = torch.ones(16, 16, device=self._gpu.device, dtype=torch.float16)
                    torch.addmm(square[0], square, square @ square)  # BLAS makes its workspaces on first use
                    with contextlib.nullcontext() if may_draw else _in_a_spare_state(generator):
                        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            except RuntimeError as error:
                raise Ruined(why_ruined(error)) from None
            try:
                yield
            finally:
                self._caller.wait_stream(side)

    @staticmethod
    def is_recording() -> bool:
        """Whether a launch on the current stream would be recorded."""
        return torch.cuda.is_current_stream_capturing()

    def end(self, replay: bool) -> None:
        """What follows runs on the caller's stream, as it would without a graph. Raises Ruined."""
        gpu, side, current = self._gpu, self._gpu.side_stream, torch.cuda.current_stream(self._gpu.device)
        with _private.unobserved(), torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")
            with torch.cuda.stream(side):
                try:
                    self._graph.capture_end()
                except RuntimeError as error:
                    self._recover()
                    raise Ruined(why_ruined(error)) from None
            self._caller.wait_stream(side)
            if replay:
                with gpu.lock, torch.cuda.stream(self._caller):
                    gpu.follow_last_replay()
                    self.replay()
        current.wait_stream(self._caller)
        self.leave()

    def leave(self) -> None:
        """A call that was inside a stream of its own at the end comes back to ours later."""
        if _private.current_stream_handle(self._gpu.device.index) == self._gpu.side_stream.cuda_stream:
            self._caller.wait_stream(self._gpu.side_stream)
            torch.cuda.set_stream(self._caller)

    def free(self) -> None:
        """Let the allocator have the graph's memory, as soon as no tensor is in it."""
        self._caller.synchronize()
        self._graph.reset()

    def _recover(self) -> None:
        _private.abandon_capture_pool(self._gpu.device.index, self._pool)
        _ruined.append(self._graph)
        # Torch's generator believes that the capture is still on, until one ends well.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


def destroy_dropped_graphs() -> None:
    if _undestroyed and not (capturing.locked() or torch.cuda.is_current_stream_capturing()):
        _undestroyed.clear()


@contextlib.contextmanager
def _in_a_spare_state(generator: Any) -> Iterator[None]:
    """A capture claims the state that the generator has when it begins. Whoever else draws from that gets an error."""
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)
