"""The kernels of contiguous tensors as functions: their grids, vector widths and scratch memory."""

import math
from typing import Any

from torch import Tensor

from amdtune.kernels.chip import Chip, Family
from amdtune.kernels.hip import runtime
from amdtune.kernels.hip.runtime import C_TYPES, MOST_BLOCKS, Program
from amdtune.kernels.views import Rows, allocator, as_rows, is_contiguous, is_vector, itemsize, scratch
from amdtune.ops.norm import rms_eps
from amdtune.ops.spec import ALIGNMENT, DTYPES, TensorSpec

BLOCK_SIZES: dict[Family, tuple[int, ...]] = {"cdna": (256, 1024), "rdna": (128, 512), "nvidia": (256, 512)}

_GROUP_BLOCKS_PER_CU = 8


def widest_vector(x: TensorSpec, parameter: TensorSpec | None, *multiples: int) -> int:
    """That divides `multiples`, and that both pointers are aligned to."""
    offsets = (spec.offset // itemsize(spec) for spec in (x, parameter) if spec)
    return math.gcd(ALIGNMENT // itemsize(x), *offsets, *multiples)


def _program(threads: int, x: TensorSpec, parameter: TensorSpec | None, *multiples: int) -> Program:
    types = {"T": C_TYPES[x.dtype], "W": C_TYPES[(parameter or x).dtype]}
    return Program.of("kernels.hip", threads=threads, VECTOR=widest_vector(x, parameter, *multiples), **types)


def rows_refusal(x: TensorSpec, row_dims: int = 1, weight: TensorSpec | None = None) -> str | None:
    rows = as_rows(x, row_dims)
    if rows is None or not is_vector(weight):
        return "the rows or the weight are not dense and evenly spaced"
    return "it has too many rows for one grid" if rows.height >= MOST_BLOCKS else None


def _rows_of(x: TensorSpec, row_dims: int = 1) -> Rows:
    rows = as_rows(x, row_dims)
    assert rows is not None
    return rows


class RmsNorm:
    def __init__(self, chip: Chip, threads: int, *specs: Any) -> None:
        x, shape, weight, eps = specs
        count, width, pitch = _rows_of(x, len(shape))
        program = _program(threads, x, weight, width, pitch)
        self._launch = runtime.Launch(
            chip, "rms_norm", program, (count, 1), 3, width, pitch, rms_eps(DTYPES[x.dtype], eps)
        )
        self._new = allocator(TensorSpec.contiguous(x.shape, x.dtype), chip.device)

    def __call__(self, x: Tensor, shape: Any, weight: Tensor | None, eps: Any) -> Tensor:
        out = self._new()
        self._launch(x, weight, out)
        return out


class Gated:
    def __init__(self, name: str, chip: Chip, threads: int, x: TensorSpec) -> None:
        count, both_halves, pitch = _rows_of(x)
        width = both_halves // 2
        splits, share = chip.split(count, width, 256)
        program = _program(threads, x, None, width, pitch)
        self._launch = runtime.Launch(chip, name, program, (count, splits), 2, width, pitch, share)
        self._new = allocator(TensorSpec.contiguous((*x.shape[:-1], width), x.dtype), chip.device)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out


def group_norm_refusal(*specs: Any) -> str | None:
    x, groups, weight, bias, _ = specs
    if not (is_contiguous(x) and is_vector(weight) and is_vector(bias)):
        return "an operand is not contiguous"
    if weight and bias and weight.dtype != bias.dtype:
        return "the weight and the bias differ in dtype"
    return "it has too many groups for one grid" if x.shape[0] * groups >= MOST_BLOCKS else None


class GroupNorm:
    def __init__(self, chip: Chip, threads: int, *specs: Any) -> None:
        x, groups, weight, bias, eps = specs
        count, pixels = x.shape[0] * groups, math.prod(x.shape[2:])
        size = x.numel // count
        program = _program(threads, x, weight or bias)
        splits, share = chip.split(count, size, threads * widest_vector(x, weight or bias), _GROUP_BLOCKS_PER_CU)
        self._moments = runtime.Launch(chip, "group_moments", program, (count, splits), 2, size, share)
        self._normalise = runtime.Launch(
            chip, "group_norm", program, (count, splits), 5, size, share, pixels, groups, eps
        )
        self._new_moments = allocator(scratch(count, splits, 2), chip.device)
        self._new = allocator(TensorSpec.contiguous(x.shape, x.dtype), chip.device)

    def __call__(self, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        moments, out = self._new_moments(), self._new()
        self._moments(x, moments)
        self._normalise(x, moments, weight, bias, out)
        return out
