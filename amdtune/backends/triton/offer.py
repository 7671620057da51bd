"""What the backend knows of one kernel."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from amdtune import _private
from amdtune.backends.candidate import Kernel
from amdtune.kernels.triton.launch import Schedule
from amdtune.ops import TensorSpec


class Offer(NamedTuple):
    """A kernel for an op. Its functions take the specs of a call's arguments."""

    name: str
    sources: list[ModuleType]  # an edit to these, or to the kernels' modules that they import, ends its stored trials
    refusal: Callable[..., str | None]
    schedules: Callable[..., Iterable[Schedule | None]]  # of (chip, *specs)
    build: Callable[..., Kernel]  # of (chip, schedule, result, *specs)
    nearby: Callable[..., Iterable[Schedule]] = lambda *_: ()  # those that calls of other sizes may have raced


def reduced_fp32(spec: TensorSpec, op: str) -> bool:
    return spec.dtype == "float32" and _private.reduced_fp32("cuda", op)
