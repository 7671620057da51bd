"""The FP8 product with a scale for every 128 of K. Each step takes one such block."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton.launch import Schedule, free, prepare
from amdtune.kernels.views import allocator, is_vector
from amdtune.ops.block_scaled_mm import BLOCK
from amdtune.ops.spec import TensorSpec

_FEW_ROWS = 32
# Tiles are M x N, the last for a few rows. A step's product and the total are both in registers, so they are small.
_SPACES = {
    "cdna": [Schedule((128, 128), 8, 2, mfma=16), Schedule((64, 64), 4, 2, mfma=16), Schedule((16, 64), 4, 2, mfma=16)],
    "rdna": [Schedule((64, 128), 8, 1), Schedule((64, 64), 4, 1), Schedule((16, 64), 4, 1)],
    "nvidia": [Schedule((128, 128), 8, 3), Schedule((64, 128), 4, 4), Schedule((16, 64), 4, 4)],
}


@triton.jit
def _block_scaled(
    a, b, scale_a, scale_b, bias, out,
    M, N, steps, a_m, b_n, scale_b_k, scale_b_n,
    SHARED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """SHARED columns have one scale. Neighbouring programs read the same columns."""
    program, row_tiles = tl.program_id(0).to(INDEX), tl.cdiv(M, BM)
    m, n = program % row_tiles * BM + tl.arange(0, BM), program // row_tiles * BN + tl.arange(0, BN)
    k, row = tl.arange(0, BK), tl.minimum(m, M - 1)
    a += row[:, None] * a_m + k[None, :]
    b += n[None, :] * b_n + k[:, None]
    scale_a += row
    scale_b += n // SHARED * scale_b_n
    total = tl.zeros([BM, BN], tl.float32)
    for _ in range(steps):
        total += tl.dot(tl.load(a), tl.load(b)) * tl.load(scale_a)[:, None] * tl.load(scale_b)[None, :]
        a, b, scale_a, scale_b = a + BK, b + BK, scale_a + M, scale_b + scale_b_k
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[None, :]
    tl.store(out + m[:, None] * N + n[None, :], total.to(out.dtype.element_ty), m[:, None] < M)


def refusal(*specs: Any) -> str | None:
    return None if is_vector(specs[4]) else "the bias has gaps"


def nearby_schedules(chip: Chip, *_: Any) -> list[Schedule]:
    return _SPACES[chip.family]


def schedules(chip: Chip, a: TensorSpec, *_: Any) -> list[Schedule]:
    return _SPACES[chip.family][2:] if a.shape[0] <= _FEW_ROWS else _SPACES[chip.family][:2]


class BlockScaled:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        (a, b, _, scale_b), (m, n), (tile_m, tile_n) = specs[:4], result.shape, schedule.tile
        out = TensorSpec.contiguous(result.shape, result.dtype)
        self._launch = prepare(
            _block_scaled, chip, schedule, [cdiv(m, tile_m) * (n // tile_n)], [*specs[:5], out],
            **free(M=m, steps=a.shape[1] // BLOCK), N=n, a_m=a.strides[0], b_n=b.strides[1],
            scale_b_k=scale_b.strides[0], scale_b_n=scale_b.strides[1],
            SHARED=n // scale_b.shape[1], BM=tile_m, BN=tile_n, BK=BLOCK,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, *args: Any) -> Tensor:
        out = self._new()
        self._launch(*args[:5], out)
        return out
