"""A GPU's memory: what is free, what a race needs, and what a run takes."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from amdtune.backends.failures import is_out_of_memory
from amdtune.ops import OPS, Call
from amdtune.ops.spec import DTYPES
from amdtune.tuning.timing import flush_bytes

SMALL = 2**26  # bytes that are not worth a thought
_FRESH_SECONDS = 0.02  # asking takes as long as a small op does
_RESULTS_HELD = 4  # in a race: the reference, which is twice as wide, a candidate's result, and its copy
_PIECES_HELD = 2**28  # at most, while a piece of the reference is computed

_last_asked: dict[torch.device, tuple[float, float]] = {}


def _statistics(device: torch.device) -> dict[str, Any]:
    return torch.cuda.memory_stats_as_nested_dict(device)


def allocated(device: torch.device) -> tuple[int, int]:
    """Bytes in tensors now, and in all that were ever made. Torch's peak is the user's, and is never reset."""
    if device.type != "cuda":
        return 0, 0
    tensors = _statistics(device)["allocated_bytes"]["all"]
    return tensors["current"], tensors["allocated"]


def free(device: torch.device) -> float:
    """Bytes that this process can still put in tensors. A CPU's memory has no such edge."""
    if device.type != "cuda":
        return math.inf
    unclaimed, total = torch.cuda.mem_get_info(device)
    statistics, cap = _statistics(device), torch.cuda.get_per_process_memory_fraction(device) * total
    reserved, in_use = (statistics[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    return float(min(unclaimed + reserved, cap) - in_use)


def recently_free(device: torch.device) -> float:
    """Cheap enough for a hit."""
    when, amount = _last_asked.get(device, (-math.inf, 0))
    if time.monotonic() - when > _FRESH_SECONDS:
        amount = free(device)
        _last_asked[device] = time.monotonic(), amount
    return amount


@functools.lru_cache(maxsize=1024)
def needed_to_race(call: Call, device: torch.device) -> int:
    """Beside the caller's tensors. A candidate that needs more than this runs out of memory, which is no verdict."""
    result = math.prod(OPS[call.op].result_shape(*call.args)) * max(2, DTYPES[call.tensors[0].dtype].itemsize)
    operands = sum(spec.nbytes for spec in call.tensors)
    return 2 * operands + _RESULTS_HELD * result + min(_PIECES_HELD, 8 * (operands + result)) + flush_bytes(device)


def has_room_to_race(call: Call, device: torch.device) -> bool:
    return needed_to_race(call, device) <= free(device)


def could_starve_the_program(needed: int, device: torch.device) -> bool:
    """Whether the program would run short if it returned to its peak during such a race."""
    return (
        device.type == "cuda"
        and free(device) - 2 * needed < torch.cuda.max_memory_allocated(device) - allocated(device)[0]
    )


@contextlib.contextmanager
def if_it_fits() -> Iterator[None]:
    """For work that the user's call can do without."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None


@contextlib.contextmanager
def given_back(device: torch.device, share: float = 0.0) -> Iterator[None]:
    """Empty torch's cache of freed memory, if it has grown by more than this share. Other programs cannot use it."""
    reserved = torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
    try:
        yield
    finally:
        if device.type == "cuda" and torch.cuda.memory_reserved(device) > reserved * (1 + share) + SMALL // 2:
            with contextlib.suppress(RuntimeError):  # a candidate has broken the device
                torch.cuda.empty_cache()


class Peak:
    """An upper bound on the bytes that a run holds at once. It is the closer, the more often it is `read`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._most = device, 0
        self._at_start = self._last = allocated(device)

    def read(self) -> int:
        (held, ever), self._last = self._last, allocated(self._device)
        self._most = max(self._most, held - self._at_start[0] + self._last[1] - ever)
        return self._most
