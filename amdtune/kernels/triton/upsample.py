"""Nearest-pixel upsampling of a contiguous tensor.

It walks the result as one run of memory, so its stores are aligned whatever the width. A kernel that goes by rows
writes parts of cache lines there, at half the speed.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton.launch import Schedule, free, prepare, streaming
from amdtune.kernels.triton.positions import divide
from amdtune.kernels.triton.resample import quotient, reciprocal
from amdtune.kernels.views import allocator, as_3d, is_contiguous
from amdtune.ops.spec import TensorSpec

_TILES = {"cdna": 2048, "rdna": 1024, "nvidia": 1024}


@triton.jit
def _upsample(
    x, out, count, height, width, multiplier, shift,
    DEEPER: tl.constexpr, HIGHER: tl.constexpr, WIDER: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Positions count the pixels of the result before each is repeated WIDER times."""
    first, lane = tl.program_id(0).to(INDEX) * BLOCK, tl.arange(0, BLOCK)
    from_row_start = (first % width).to(tl.int32) + lane
    rows_on = quotient(from_row_start, multiplier, shift)
    row = (first // width + rows_on) // HIGHER
    if DEEPER > 1:
        frame, h = divide(row, height)
        row = frame // DEEPER * height + h
    values = tl.load(x + row * width + (from_row_start - rows_on * width), first + lane < count)
    at = (first + lane)[:, None] * WIDER + tl.arange(0, WIDER)[None, :]
    tl.store(out + at, values[:, None], (first + lane < count)[:, None])


def refusal(x: TensorSpec, *_: Any) -> str | None:
    return None if is_contiguous(x) and x.strides[1] != 1 else "the input is not contiguous"


def schedules(chip: Chip, *_: Any) -> list[Schedule]:
    return [streaming(chip, 8, _TILES[chip.family])]


class Upsample:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, x: TensorSpec, *_: Any) -> None:
        out, (block,), (height, width) = TensorSpec.contiguous(result.shape, result.dtype), schedule.tile, x.shape[-2:]
        deeper, higher, wider = as_3d([m // n for m, n in zip(out.shape[2:], x.shape[2:], strict=True)], 1)
        self._launch = prepare(
            _upsample, chip, schedule, [cdiv(out.numel // wider, block)], [x, out],
            **free(count=out.numel // wider, height=height, width=width), **reciprocal(width),
            DEEPER=deeper, HIGHER=higher, WIDER=wider, BLOCK=block,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out
