"""Timing one run of a callable: on the host and on the device, with a cold cache."""

import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from amdtune.tuning.devices import synchronize

# MiB of cache behind L2, of which the driver says nothing, by the start of a chip's name. The first match counts.
_LAST_LEVEL_MIB = {
    "gfx90": 0,
    "gfx9": 256,
    "gfx1100": 96,
    **dict.fromkeys(["gfx1033", "gfx1035", "gfx1036", "gfx1103"], 0),
    "gfx1151": 32,
    "gfx115": 0,
    "gfx11": 64,
    "gfx12": 64,
    "gfx": 128,
}
_BUSY_BYTES = 2**29  # reading so much keeps the fastest GPU busy for as long as a host needs to launch a call
_MOST_PASSES = 6
_LONGER = 3  # times as many, for a host that was too slow
_QUICK_HOST = 5e-3  # seconds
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


def flush_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_FLUSH_BYTES
    gpu = torch.cuda.get_device_properties(device)
    chip = gpu.gcnArchName if torch.version.hip else ""
    behind = next((mib for start, mib in _LAST_LEVEL_MIB.items() if chip.startswith(start)), 0)
    return min(2**28, max(2**24, 2 * gpu.L2_cache_size + behind * 3 * 2**19))


def time_once(device: torch.device, run: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the seconds from an idle device to an idle device."""
    synchronize(device)
    began = time.perf_counter()
    result = run()
    synchronize(device)
    return result, time.perf_counter() - began


def time_whole_call(run: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the seconds until the GPU had finished it."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    began = time.perf_counter()
    result = run()
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return result, time.perf_counter() - began


def _gpu_timer(device: torch.device) -> Timer:
    filler = torch.empty(flush_bytes(device) // 4, dtype=torch.float32, device=device)
    is_integrated = torch.cuda.get_device_properties(device).is_integrated
    passes = 2 if is_integrated else min(_MOST_PASSES, -(-_BUSY_BYTES // filler.nbytes))
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)

    def between_events(run: Callable[[], object]) -> tuple[float, float, bool]:
        """The seconds of host and device, and whether the device may have waited for the host."""
        start.record(stream)
        began = time.perf_counter()
        run()
        host = time.perf_counter() - began
        end.record(stream)
        was_late = start.query()
        end.synchronize()
        on_device = start.elapsed_time(end) / 1e3  # HIP's events can say 0 or less, on Windows
        return host, on_device if on_device > 0 else time_once(device, run)[1], was_late

    def timer(run: Callable[[], object]) -> Timing:
        # Reading leaves no dirty lines for `run` to write back. Several passes keep the device busy while the host
        # launches `run`, so that the events enclose no idle time.
        for _ in range(passes):
            filler.sum()
        host, on_device, was_late = between_events(run)
        if on_device / 2 < host < _QUICK_HOST:  # it matters, and a host that has just waited is several times slower
            if was_late:  # a slow host launches the passes no faster than they run. This is one long kernel
                filler.expand(_LONGER * passes, -1).sum()
                on_device = min(on_device, between_events(run)[1])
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
