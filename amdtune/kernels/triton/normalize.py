"""`F.normalize` along any dimension of a dense tensor."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import VECTOR, Free, Schedule, in_vectors, prepare, streaming, whole
from amdtune.kernels.views import allocator
from amdtune.ops import TensorSpec
from amdtune.ops.norm import least_norm

_TILE = 2048


@triton.jit
def _vectors(x, out, first, count, length, along, across, eps, BL: tl.constexpr, BV: tl.constexpr, INDEX: tl.constexpr):
    """BV vectors. The second pass finds them in cache."""
    vector, lane = first + tl.arange(0, BV)[None, :], tl.arange(0, BL)[:, None]
    squares = tl.zeros([BL, BV], tl.float32)
    for start in range(0, length, BL):
        at = (start + lane).to(INDEX) * along + vector * across
        values = tl.load(x + at, (start + lane < length) & (vector < count), 0.0).to(tl.float32)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares, 0))[None, :]
    scale = 1.0 / tl.where(norm < eps, eps, norm)  # `maximum` would drop a NaN
    for start in range(0, length, BL):
        at, inside = (start + lane).to(INDEX) * along + vector * across, (start + lane < length) & (vector < count)
        tl.store(out + at, (tl.load(x + at, inside).to(tl.float32) * scale).to(out.dtype.element_ty), inside)


@triton.jit
def _normalize(
    x, out, count, length, eps, in_vectors,
    ROWS: tl.constexpr, BL: tl.constexpr, BV: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The memory is [count, length] with ROWS, and else [any, length, count]."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(count, BV)
    first = program % tiles * BV
    if ROWS:
        _vectors(x, out, first, count, length, 1, length, eps, BL, BV, INDEX)
    elif in_vectors:
        run = whole(count, VECTOR)
        block = program // tiles * length * run
        _vectors(x + block, out + block, first, run, length, run, 1, eps, BL, BV, INDEX)
    else:
        start = program // tiles * length * count
        _vectors(x + start, out + start, first, count, length, count, 1, eps, BL, BV, INDEX)


def refusal(x: TensorSpec, dim: int, _: float) -> str | None:
    return None if x.is_dense and x.shape[dim] > 1 else "the input is not dense, or its vectors have one element"


def schedules(chip: Chip, x: TensorSpec, dim: int, _: float) -> list[Schedule]:
    longest = (512, 128) if x.strides[dim] == 1 else (32, 8)
    lengths = dict.fromkeys(min(each, next_power_of_2(x.shape[dim])) for each in longest)
    return [streaming(chip, 8, length, _TILE // length) for length in lengths]


class Normalize:
    def __init__(self, chip: Chip, schedule: Schedule, _: TensorSpec, x: TensorSpec, dim: int, eps: float) -> None:
        out, (tile_length, tile_vectors) = TensorSpec(x.shape, x.strides, x.dtype), schedule.tile
        length, rows = x.shape[dim], x.strides[dim] == 1
        count = x.numel // length if rows else x.strides[dim]
        self._launch = prepare(
            _normalize, chip, schedule, [x.numel // length // count * cdiv(count, tile_vectors)], [x, out],
            count=Free(count), length=length, eps=least_norm(x.dtype, eps), in_vectors=in_vectors(count),
            ROWS=rows, BL=tile_length, BV=tile_vectors,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out
