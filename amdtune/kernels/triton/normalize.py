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
_MOST_HELD = 4  # tiles


@triton.jit
def _vectors(
    x, out, first, count, length, along, across, eps, HELD: tl.constexpr, BL: tl.constexpr, BV: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """BV vectors. Their first HELD tiles stay in registers, and the second pass finds the others in cache."""
    vector, lane = first + tl.arange(0, BV)[None, :], tl.arange(0, BL).to(INDEX)[:, None]
    x, out, wanted = x + vector * across, out + vector * across, vector < count
    held, squares = (), tl.zeros([BL, BV], tl.float32)
    for part in tl.static_range(HELD):
        tile = tl.load(x + (part * BL + lane) * along, wanted & (part * BL + lane < length), 0.0)
        held += (tile,)  # type: ignore[assignment]
        squares += tile.to(tl.float32) * tile.to(tl.float32)
    for start in range(HELD * BL, length, BL):
        values = tl.load(x + (start + lane) * along, wanted & (start + lane < length), 0.0).to(tl.float32)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares, 0))[None, :]
    scale = 1.0 / tl.where(norm < eps, eps, norm)  # `maximum` would drop a NaN
    for part in tl.static_range(HELD):
        scaled = (held[part].to(tl.float32) * scale).to(out.dtype.element_ty)
        tl.store(out + (part * BL + lane) * along, scaled, wanted & (part * BL + lane < length))
    for start in range(HELD * BL, length, BL):
        at, inside = (start + lane) * along, wanted & (start + lane < length)
        tl.store(out + at, (tl.load(x + at, inside).to(tl.float32) * scale).to(out.dtype.element_ty), inside)


@triton.jit
def _normalize(
    x, out, count, length, eps, in_vectors,
    ROWS: tl.constexpr, HELD: tl.constexpr, BL: tl.constexpr, BV: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The memory is [count, length] with ROWS, and else [any, length, count]."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(count, BV)
    first = program % tiles * BV
    if ROWS:
        _vectors(x, out, first, count, length, 1, length, eps, HELD, BL, BV, INDEX)
    elif in_vectors:
        run = whole(count, VECTOR)
        block = program // tiles * length * run
        _vectors(x + block, out + block, first, run, length, run, 1, eps, HELD, BL, BV, INDEX)
    else:
        start = program // tiles * length * count
        _vectors(x + start, out + start, first, count, length, count, 1, eps, HELD, BL, BV, INDEX)


def refusal(x: TensorSpec, dim: int, _: float) -> str | None:
    return None if x.is_dense and x.shape[dim] > 1 else "the input is not dense, or its vectors have one element"


def schedules(chip: Chip, x: TensorSpec, dim: int, _: float) -> list[Schedule]:
    longest, elements = ((512, 128), 8) if x.strides[dim] == 1 else ((64, 32), 16)
    lengths = dict.fromkeys(min(each, next_power_of_2(x.shape[dim])) for each in longest)
    return [streaming(chip, elements, length, _TILE // length) for length in lengths]


class Normalize:
    def __init__(self, chip: Chip, schedule: Schedule, _: TensorSpec, x: TensorSpec, dim: int, eps: float) -> None:
        out, (tile_length, tile_vectors) = TensorSpec(x.shape, x.strides, x.dtype), schedule.tile
        length, rows = x.shape[dim], x.strides[dim] == 1
        count = x.numel // length if rows else x.strides[dim]
        self._launch = prepare(
            _normalize, chip, schedule, [x.numel // length // count * cdiv(count, tile_vectors)], [x, out],
            count=Free(count), length=length, eps=least_norm(x.dtype, eps), in_vectors=in_vectors(count),
            ROWS=rows, HELD=0 if rows else min(_MOST_HELD, cdiv(length, tile_length)), BL=tile_length, BV=tile_vectors,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out
