"""Schedules, and launches that are compiled once and cost the host little."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl

from amdtune import _private
from amdtune.kernels.chip import Chip, next_power_of_2
from amdtune.ops.spec import DTYPES, TensorSpec

Launch: TypeAlias = Callable[..., None]  # of the tensors, which come first in a kernel's signature

_NO_DEVICE = contextlib.nullcontext()
_INT32_SPAN = 2**31 - 2**24  # masked lanes compute offsets beyond the last element


class Schedule(NamedTuple):
    """One configuration of a kernel."""

    tile: tuple[int, ...]
    warps: int = 4
    stages: int = 1
    splits: int = 1
    waves_per_eu: int = 0  # AMD: the occupancy that the register allocator aims at
    mfma: int = 0  # CDNA: the side of the matrix instruction

    @property
    def name(self) -> str:
        extras = {"s": self.stages - 1 and self.stages, "k": self.splits - 1 and self.splits}
        extras |= {"e": self.waves_per_eu, "m": self.mfma}
        words = ["x".join(map(str, self.tile)), f"w{self.warps}", *(f"{k}{n}" for k, n in extras.items() if n)]
        return "_".join(words)

    @property
    def options(self) -> dict[str, int]:
        amd = {"waves_per_eu": self.waves_per_eu, "matrix_instr_nonkdim": self.mfma}
        return {"num_warps": self.warps, "num_stages": self.stages} | {name: n for name, n in amd.items() if n}

    def buffers(self, chip: Chip) -> int:
        """Copies of a loop's tiles that the pipeline holds in shared memory."""
        return self.stages if chip.family == "nvidia" or chip.arch == "gfx950" else max(1, self.stages - 1)


def streaming(chip: Chip, elements: int, *tile: int) -> Schedule:
    """For a kernel that only streams memory: as many waves as give each lane this many elements of the tile."""
    total = math.prod(tile)
    return Schedule(tile, warps=max(1, min(total // (elements * chip.wave_size), 1024 // chip.wave_size, 16)))


def fitting(schedules: Iterable[Schedule], sizes: Sequence[int], smallest: int = 16) -> list[Schedule]:
    """The schedules with their tiles cut down to the problem's sizes, without repeats."""
    limits = [max(smallest, next_power_of_2(size)) for size in sizes]
    cut = (each._replace(tile=tuple(map(min, each.tile, limits)) + each.tile[len(limits) :]) for each in schedules)
    return list({each.tile + each[3:]: each for each in cut}.values())


def dot_precision(chip: Chip, reduced_fp32: bool) -> str:
    """Triton's own default is TF32, which a user of fp32 has not asked for."""
    return "tf32" if reduced_fp32 and chip.has_tf32 else "ieee"


@functools.lru_cache(maxsize=64)
def _compiling(*identity: Any) -> contextlib.AbstractContextManager[Any]:
    """Candidates that are built side by side often share a kernel. One compiles it, and the others wait."""
    return threading.Lock()


def prepare(
    kernel: Any,
    chip: Chip,
    schedule: Schedule,
    grid: Sequence[int],
    tensors: Sequence[TensorSpec | None],
    **scalars: Any,
) -> Launch:
    """Compile a kernel, and fix its grid and scalars."""
    wide = any(spec and max(spec.span, spec.numel) > _INT32_SPAN for spec in tensors)
    scalars["INDEX"] = tl.int64 if wide else tl.int32
    values = [scalars[name] for name in kernel.arg_names[len(tensors) :]]
    grid = (*grid, 1, 1)[:3]
    if not _private.is_interpreted(kernel):
        pointers = [spec and _private.TritonPointer(DTYPES[spec.dtype], spec.offset, spec.nbytes) for spec in tensors]
        on_gpu = chip.device.type == "cuda"  # otherwise it is compiled for a chip that is not here
        with _compiling(id(kernel), schedule, grid), torch.cuda.device(chip.device) if on_gpu else _NO_DEVICE:
            binary = _private.compile_triton(kernel, [*pointers, *values], schedule.options)
            if on_gpu:
                return _private.triton_launcher(binary, grid, _private.stream_getter(chip.device), values)
    return lambda *tensors: kernel[grid](*tensors, *values)
