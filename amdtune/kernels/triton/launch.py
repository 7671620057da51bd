"""Schedules, and launches that are compiled once and cost the host little.

Triton bakes into a binary which integers are 1 and which are multiples of 16. A kernel must not let that happen to
sizes that change from call to call, nor cut its tiles to them: it passes them as `Free`. Where their alignment decides
the speed, one binary holds a path with vectors and a path without, and picks one as it runs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from amdtune import _private
from amdtune.kernels.chip import Chip, next_power_of_2
from amdtune.kernels.once import once
from amdtune.ops.spec import DTYPES, TensorSpec

Launch: TypeAlias = Callable[..., None]  # of the tensors, which come first in a kernel's signature

VECTOR = tl.constexpr(8)  # elements in the widest load of a 16-bit type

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


def most_promising(chip: Chip, schedules: list[Schedule], count: int) -> list[Schedule]:
    """On NVIDIA, those past the first `count` were measured and gain nothing. On AMD, only a race can tell."""
    return schedules[:count] if chip.family == "nvidia" else schedules


def nearby(size: int, largest: int) -> list[int]:
    """The sides that tiles are cut down to, for sizes from a quarter of this one to four times it."""
    return sorted({min(largest, max(16, next_power_of_2(size) * factor // 4)) for factor in (1, 2, 4, 8, 16)})


class Free(int):
    """A scalar of which the binary assumes nothing."""


def free(**scalars: int) -> dict[str, Any]:
    return {name: Free(value) for name, value in scalars.items()}


def strides_of_rows(width: int, **strides: int) -> dict[str, Any]:
    """Strides that step over whole rows, free unless the width makes them multiples of 16 at every size."""
    return strides if math.gcd(16, width, *strides.values()) == 16 else free(**strides)


def in_vectors(*sizes: int) -> Free:
    """Whether a kernel may take its path with vectors."""
    return Free(not any(size % VECTOR.value for size in sizes))


@triton.jit
def whole(size, UNIT: tl.constexpr):
    """A multiple of UNIT, unchanged, and now known to the compiler as one."""
    return size // UNIT * UNIT


def _stand_in(value: Any) -> Any:
    """One value for all those that give the same binary."""
    if isinstance(value, float):
        return 0.0
    beyond_int32 = 0 if -(2**31) <= value < 2**31 else 2**32
    if isinstance(value, Free) or (value != 1 and value % 16):
        return beyond_int32 + 3
    return 1 if value == 1 else beyond_int32 + 16


def _pointer(spec: TensorSpec | None) -> _private.TritonPointer | None:
    return _private.TritonPointer(DTYPES[spec.dtype], not spec.offset, spec.nbytes < 2**31) if spec else None


@once
def _binary(kernel: Any, chip: Chip, options: tuple[tuple[str, int], ...], *args: Any) -> Any:
    if chip.device.type != "cuda":  # it is compiled for a chip that is not here
        return _private.compile_triton(kernel, args, dict(options))
    with torch.cuda.device(chip.device):
        return _private.LoadedTriton(_private.compile_triton(kernel, args, dict(options)))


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
        constant = _private.constant_parameters(kernel)[len(tensors) :]
        stand_ins = [value if keep else _stand_in(value) for value, keep in zip(values, constant, strict=True)]
        binary = _binary(kernel, chip, tuple(schedule.options.items()), *map(_pointer, tensors), *stand_ins)
        if isinstance(binary, _private.LoadedTriton):
            return binary.launcher(grid, _private.stream_getter(chip.device), values)
    return lambda *tensors: kernel[grid](*tensors, *values)
