"""The product of a mixture of experts, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from amdtune import _private
from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import Free, Schedule, dot_precision, nearby, prepare
from amdtune.kernels.triton.tiles import LONGEST_SIDE, matrix_schedules, matrix_space, never_empty
from amdtune.kernels.views import allocator, itemsize
from amdtune.ops import TensorSpec, tokens

_MOST_GROUPS = 1023


@triton.jit
def _place(offsets, tile, M, groups, BM: tl.constexpr, BG: tl.constexpr):
    """The group of a tile of rows, its first row and the group's end. Rows after the last offset are one more group."""
    each = tl.arange(0, BG)
    starts = tl.maximum(tl.minimum(tl.load(offsets + each - 1, (each > 0) & (each <= groups), M), M), 0)
    starts = tl.where(each > 0, starts, 0)
    ends = tl.maximum(tl.minimum(tl.load(offsets + each, each < groups, M), M), starts)
    tiles = tl.cdiv(ends - starts, BM)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    here = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(here, each, 0)),
        tl.sum(tl.where(here, starts + within * BM, 0)),
        tl.sum(tl.where(here, ends, 0)),
    )


@triton.jit
def _grouped(
    a, b, offsets, out,
    M, N, K, groups, a_m, b_group, b_k, b_n,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BG: tl.constexpr, EVEN_K: tl.constexpr,
    PRECISION: tl.constexpr, NVIDIA: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Only the GPU knows the groups' sizes. So each gets a spare tile, and a program that has no rows ends at once."""
    tiles_n = tl.cdiv(N, BN)
    group, first, end = _place(offsets, tl.program_id(0) // tiles_n, M, groups, BM, BG)
    if first < end:
        m = first.to(INDEX) + tl.arange(0, BM)[:, None]
        n = (tl.program_id(0) % tiles_n).to(INDEX) * BN + tl.arange(0, BN)[None, :]
        k = tl.arange(0, BK).to(INDEX)
        rows = a + m * a_m + k[None, :]
        weights = b + tl.minimum(group, groups - 1).to(INDEX) * b_group + k[:, None] * b_k + n * b_n
        total = tl.zeros([BM, BN], tl.float32)
        for step in range(never_empty(tl.cdiv(K, BK), NVIDIA)):
            if EVEN_K:
                left, right = tl.load(rows, m < end, 0.0), tl.load(weights, n < N, 0.0)
            else:
                left = tl.load(rows, (m < end) & (k[None, :] < K - step * BK), 0.0)
                right = tl.load(weights, (n < N) & (k[:, None] < K - step * BK), 0.0)
            total = tl.dot(left, right, total, input_precision=PRECISION)
            rows += BK
            weights += tl.cast(BK, INDEX) * b_k
        tl.store(out + m * N + n, tl.where(group < groups, total, 0.0).to(out.dtype.element_ty), (m < end) & (n < N))


def refusal(rows: TensorSpec, weights: TensorSpec, offsets: TensorSpec) -> str | None:
    if rows.dtype != weights.dtype or offsets.strides != (1,):
        return "the operands differ in dtype, or the offsets have gaps"
    return None if offsets.numel <= _MOST_GROUPS else "there are too many groups"


def _rows_of_a_group(rows: TensorSpec, weights: TensorSpec) -> int:
    return cdiv(tokens.bucket(rows.shape[0]), weights.shape[0])


def schedules(chip: Chip, rows: TensorSpec, weights: TensorSpec, _: TensorSpec) -> list[Schedule]:
    groups, k, n = weights.shape
    return matrix_schedules(chip, min(groups, rows.shape[0]), (_rows_of_a_group(rows, weights), n, k), itemsize(rows))


def nearby_schedules(chip: Chip, rows: TensorSpec, weights: TensorSpec, _: TensorSpec) -> list[Schedule]:
    (_groups, k, n), heights = weights.shape, nearby(_rows_of_a_group(rows, weights), LONGEST_SIDE)
    return [each for m in heights for each in matrix_space(chip, (m, n, k), itemsize(rows))]


class Grouped:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: TensorSpec) -> None:
        (a, b, _), (tile_m, tile_n, tile_k) = specs, schedule.tile
        m, (groups, k, n), out = a.shape[0], b.shape, TensorSpec.contiguous(result.shape, result.dtype)
        reduced = a.dtype == "float32" and _private.reduced_fp32("cuda", "matmul")
        self._multiply = prepare(
            _grouped, chip, schedule, [min(m, m // tile_m + groups + 1) * cdiv(n, tile_n)], [*specs, out],
            M=Free(m), N=n, K=k, groups=Free(groups), a_m=a.strides[0],
            **dict(zip(("b_group", "b_k", "b_n"), b.strides, strict=True)),
            BM=tile_m, BN=tile_n, BK=tile_k, BG=next_power_of_2(groups + 1), EVEN_K=k % tile_k == 0,
            PRECISION=dot_precision(chip, reduced), NVIDIA=chip.family == "nvidia",
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, *operands: Tensor) -> Tensor:
        out = self._new()
        self._multiply(*operands, out)
        return out
