"""Timing one run of a callable: on the host and on the device, with a cold cache."""

import contextlib
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

_GPU_FLUSH_BYTES = 2**28  # AMD's chips have up to 256 MB of cache behind L2
_CPU_FLUSH_BYTES = 2**26
_CPU_STAYS_WARM = 2**20  # operands this small are still in cache when a model calls the op


class Timing(NamedTuple):
    host: float  # seconds until the call returns
    device: float  # seconds of the device's work

    @property
    def cost(self) -> float:
        """Host and device work overlap, so a stream of such calls runs at the pace of the slower."""
        return max(self.host, self.device)


Timer: TypeAlias = Callable[[Callable[[], object]], Timing]


def timer_for(device: torch.device, operand_bytes: int) -> Timer:
    """The timer owns the buffer that flushes the cache: drop it after the race."""
    return _gpu_timer(device) if device.type == "cuda" else _wall_timer(device, operand_bytes)


def time_whole_call(run: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the seconds until the GPU had finished it."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    began = time.perf_counter()
    result = run()
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return result, time.perf_counter() - began


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def _gpu_timer(device: torch.device) -> Timer:
    filler = torch.empty(_GPU_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)

    def timer(run: Callable[[], object]) -> Timing:
        # Reading leaves no dirty lines for `run` to write back. Two passes keep the device busy while the host
        # launches `run`, so that the events enclose no idle time.
        filler.sum()
        filler.sum()
        start.record(stream)
        began = time.perf_counter()
        run()
        host = time.perf_counter() - began
        end.record(stream)
        end.synchronize()
        on_device = start.elapsed_time(end) / 1e3
        if host > on_device / 2:  # it matters, and a host that has just waited is several times slower than a busy one
            host = min(host, *timeit.repeat(run, number=1, repeat=3))
            stream.synchronize()
        return Timing(host, on_device)

    return timer


def _wall_timer(device: torch.device, operand_bytes: int) -> Timer:
    cold = operand_bytes > _CPU_STAYS_WARM
    filler = torch.zeros(_CPU_FLUSH_BYTES // 4, dtype=torch.float32, device=device) if cold else None

    def timer(run: Callable[[], object]) -> Timing:
        if filler is not None:
            filler.sum()
        synchronize(device)
        began = time.perf_counter()
        run()
        host = time.perf_counter() - began
        synchronize(device)
        return Timing(host, host if device.type == "cpu" else time.perf_counter() - began)

    return timer
