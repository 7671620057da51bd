"""Matrix products: tiled, batched, with split K, in FP8, and skinny."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, Multiplier, cdiv
from amdtune.kernels.triton.activation import Function, activate
from amdtune.kernels.triton.launch import (
    Free,
    Schedule,
    dot_precision,
    fitting,
    nearby,
    prepare,
    strides_of_rows,
    whole,
)
from amdtune.kernels.triton.tiles import LONGEST_SIDE, count_tiles, matrix_schedules, matrix_space, never_empty
from amdtune.kernels.views import allocator, broadcast_strides, itemsize, realigner, scratch, with_aligned_runs
from amdtune.ops import tokens
from amdtune.ops.spec import TensorSpec

SKINNY_ROWS = 16
_LEAST_K_PER_SPLIT = 256
_MOST_SPLITS = 16
_DEPTHS = [16, 32, 64, 128, 256]  # of tiles

# Tiles are N x K for 16-bit operands: first for one row, which uses no matrix instruction, then for more.
_SKINNY_SPACES: dict[Multiplier, tuple[list[Schedule], list[Schedule]]] = {
    "cdna": (
        [Schedule((4, 1024), 4), Schedule((8, 1024), 4), Schedule((16, 512), 4)],
        [Schedule((16, 256), 1, 2, mfma=16), Schedule((32, 256), 2, 2, mfma=16), Schedule((64, 128), 4, 2, mfma=16)],
    ),
    "rdna": (
        [Schedule((2, 1024), 4), Schedule((4, 1024), 4), Schedule((8, 512), 4)],
        [Schedule((16, 64), 1, 2), Schedule((32, 64), 2, 2), Schedule((64, 64), 4, 2)],
    ),
    "vector": (
        [Schedule((2, 1024), 4), Schedule((4, 1024), 4), Schedule((8, 512), 4)],
        [Schedule((16, 32), 2), Schedule((32, 32), 4)],
    ),
    "nvidia": (
        [Schedule((2, 2048), 4), Schedule((4, 1024), 4), Schedule((8, 1024), 8)],
        [Schedule((16, 256), 2, 4), Schedule((32, 256), 2, 4), Schedule((64, 128), 4, 5), Schedule((128, 128), 4, 5)],
    ),
}


@triton.jit
def _tiled(
    a, b, bias, scale_a, scale_b, out,
    M, N, K, inner_batch, share,
    a_outer, a_inner, a_m, a_k, b_outer, b_inner, b_k, b_n, bias_inner, bias_m, bias_n, scale_m, scale_n,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr, ALIGNED_M: tl.constexpr,
    PRECISION: tl.constexpr, ROUGH_SUMS: tl.constexpr, NVIDIA: tl.constexpr, ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """With K split, `out` has an fp32 matrix for each share."""
    readable = M
    if ALIGNED_M:
        readable = whole(M + 15, 16)  # lets the compiler vectorise along M
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = (tl.program_id(0) // (tiles_m * tiles_n)).to(INDEX), tl.program_id(0) % (tiles_m * tiles_n)
    # Bands of 8 rows of tiles, walked by columns, so that programs which run together share operands in L2.
    band = tile // (8 * tiles_n) * 8
    band_height = tl.minimum(tiles_m - band, 8)
    m = (band + tile % (8 * tiles_n) % band_height).to(INDEX) * BM + tl.arange(0, BM)[:, None]
    n = (tile % (8 * tiles_n) // band_height).to(INDEX) * BN + tl.arange(0, BN)[None, :]
    split = tl.program_id(1).to(INDEX)
    k = split * share + tl.arange(0, BK)
    outer, inner = batch // inner_batch, batch % inner_batch
    a += outer * a_outer + inner * a_inner + m * a_m + k[None, :] * a_k
    b += outer * b_outer + inner * b_inner + k[:, None] * b_k + n * b_n
    total = tl.zeros([BM, BN], tl.float32)
    for step in range(never_empty(tl.cdiv(tl.minimum(share, K - split * share), BK), NVIDIA)):
        if EVEN_K:
            left, right = tl.load(a, m < readable, 0.0), tl.load(b, n < N, 0.0)
        else:
            left = tl.load(a, (m < readable) & (k[None, :] < K - step * BK), 0.0)
            right = tl.load(b, (n < N) & (k[:, None] < K - step * BK), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, max_num_imprecise_acc=ROUGH_SUMS)
        a += tl.cast(BK, INDEX) * a_k
        b += tl.cast(BK, INDEX) * b_k
    inside = (m < M) & (n < N)
    if scale_a is not None:
        total *= tl.load(scale_a + m * scale_m, m < M) * tl.load(scale_b + n * scale_n, n < N)
    if bias is not None:
        total += tl.load(bias + inner * bias_inner + m * bias_m + n * bias_n, inside & (split == 0), 0.0).to(tl.float32)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION)
    matrix = split * (tl.num_programs(0) // (tiles_m * tiles_n)) + batch
    tl.store(out + (matrix * M + m) * N + n, total.to(out.dtype.element_ty), inside)


@triton.jit
def _add_shares(shares, out, count, splits, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        total += tl.load(shares + tl.cast(split, INDEX) * count + at, at < count)
    tl.store(out + at, total.to(out.dtype.element_ty), at < count)


@triton.jit
def _skinny(
    a, b, bias, out,
    M, N, K, a_m, b_n, bias_m, bias_n,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """Streams BN rows of the weight once. They are the left operand, as matrix instructions are tall."""
    n = tl.program_id(0).to(INDEX) * BN + tl.arange(0, BN)[:, None]
    m = tl.arange(0, BM).to(INDEX)[None, :]
    k = tl.arange(0, BK)
    if BM == 1:
        products = tl.zeros([BN, BK], tl.float32)
        for start in range(0, K, BK):
            at = start + k[None, :]
            weights = tl.load(b + n * b_n + at, (n < N) & (at < K), 0.0)
            products += weights.to(tl.float32) * tl.load(a + at, at < K, 0.0).to(tl.float32)
        total = tl.sum(products, 1)[:, None]
    else:
        total = tl.zeros([BN, BM], tl.float32)
        for start in range(0, K, BK):
            weights = tl.load(b + n * b_n + start + k[None, :], (n < N) & (start + k[None, :] < K), 0.0)
            rows = tl.load(a + m * a_m + start + k[:, None], (m < M) & (start + k[:, None] < K), 0.0)
            total = tl.dot(weights, rows, total, input_precision=PRECISION)
    inside = (m < M) & (n < N)
    if bias is not None:
        total += tl.load(bias + m * bias_m + n * bias_n, inside).to(tl.float32)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION)
    tl.store(out + m * N + n, total.to(out.dtype.element_ty), inside)


class Product(NamedTuple):
    """activation(a[..., M, K] @ b[..., K, N] * scales + bias)"""

    a: TensorSpec
    b: TensorSpec
    bias: TensorSpec | None
    reduced_fp32: bool = False
    scales: tuple[TensorSpec, TensorSpec] | None = None
    fast_accum: bool = False
    activation: Function | None = None

    @classmethod
    def of(cls, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None, reduced_fp32: bool) -> "Product":
        return cls(tokens.flatten_rows(a) if b.ndim == 2 else a, b, bias, reduced_fp32)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]

    @property
    def batch(self) -> list[int]:
        """Two batch dimensions."""
        return list(map(max, *((1, 1, *spec.shape[:-2])[-2:] for spec in (self.a, self.b))))

    @property
    def most_splits(self) -> int:
        return 1 if self.activation else _MOST_SPLITS  # an activation needs the whole sum

    def refusal(self) -> str | None:
        return None if 2 <= self.a.ndim <= 4 and self.b.ndim <= 4 else "it has more than two batch dimensions"


def tiled_schedules(chip: Chip, product: Product) -> list[Schedule]:
    m, n, k = product.sizes
    batch, rows = math.prod(product.batch), tokens.bucket(m)  # one list for the whole bucket
    measured = chip.family == "nvidia"  # there, no tile beats a skinny kernel, and the tall one never wins
    if measured and skinny_schedules(chip, product):
        return []
    spilling = (256, 256) if product.activation else ()
    found = matrix_schedules(chip, batch, (rows, n, k), itemsize(product.a), (256, 128) if measured else spilling)
    operand_bytes = (rows + n) * k * itemsize(product.a)
    for each in found[:2]:
        splits = min(2 * chip.cus // count_tiles(each, batch, rows, n), k // _LEAST_K_PER_SPLIT, product.most_splits)
        if splits > 1 and splits * rows * n * 4 <= 0.75 * operand_bytes:  # more shares cost more than they gain
            found.append(each._replace(splits=splits))
    return found


def nearby_tiled_schedules(chip: Chip, product: Product) -> list[Schedule]:
    m, n, k = product.sizes
    sides, longest_k = [nearby(m, LONGEST_SIDE), [n], [k]], k
    if product.b.ndim > 2:  # it is an activation too
        sides, longest_k = [nearby(size, LONGEST_SIDE) for size in (m, n)] + [_DEPTHS], 4 * k
    cuts = itertools.product(*sides)
    space = dict.fromkeys(each for sizes in cuts for each in matrix_space(chip, sizes, itemsize(product.a)))
    few_tiles = [each for each in space if count_tiles(each, math.prod(product.batch), m, n) <= 16 * chip.cus]
    counts = range(2, min(longest_k // _LEAST_K_PER_SPLIT, product.most_splits) + 1)
    return [*space, *(each._replace(splits=splits) for each in few_tiles for splits in counts)]


def skinny_schedules(chip: Chip, product: Product) -> list[Schedule]:
    a, b, (m, n, k) = product.a, product.b, product.sizes
    if m > SKINNY_ROWS or a.ndim != 2 or b.ndim != 2 or a.strides[1] != 1 or b.strides[0] != 1:
        return []
    one_row, more_rows = _SKINNY_SPACES[chip.multiplier]
    more_rows = [each._replace(tile=(each.tile[0], each.tile[1] * 2 // itemsize(a))) for each in more_rows]
    found = [each._replace(tile=(SKINNY_ROWS, *each.tile)) for each in fitting(more_rows, (n, k))]
    found = [s for s in found if sum(s.tile[:2]) * s.tile[2] * itemsize(a) * s.buffers(chip) <= chip.shared_bytes]
    return found + [each._replace(tile=(1, *each.tile)) for each in fitting(one_row * (m == 1), (n, k))]


def _aligned(product: Product) -> TensorSpec:
    """Images seen as tokens are dense along M, which is any number. A copy costs less than loading them one by one."""
    a = product.a
    transposed = a.ndim > product.b.ndim == 2 and a.strides[-2] == 1 and a.strides[-1] > 1
    return with_aligned_runs(a, a.ndim - 2) if transposed and a.shape[-2] % 16 else a


def _strides(names: Sequence[str], spec: TensorSpec) -> dict[str, Any]:
    """Those of the batch are aligned only by chance, unless the matrix's rows are."""
    strides = dict(zip(names, broadcast_strides(spec, 4), strict=True))
    pitch = max(spec.strides[-2:] if min(spec.shape[-2:]) > 1 else spec.shape[-2:])
    return strides | strides_of_rows(pitch, **{name: strides[name] for name in names[:2]})


class Tiled:
    """Call it with (a, b, bias), or with (a, b, scale_a, scale_b, bias, ...) if the product has scales."""

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, product: Product) -> None:
        (m, n, k), (tile_m, tile_n, tile_k) = product.sizes, schedule.tile
        out = TensorSpec.contiguous(result.shape, result.dtype)
        share = cdiv(cdiv(k, schedule.splits), tile_k) * tile_k
        splits = cdiv(k, share)
        shares = scratch(splits, out.numel) if schedule.splits > 1 else None
        scale_a, scale_b = product.scales or (None, None)
        a, batched = _aligned(product), max(product.a.ndim, product.b.ndim) > 2
        self._align = realigner(product.a, a, chip.device) if a is not product.a else None
        rough_sums = None if not product.scales or product.fast_accum else tile_k  # Hopper's FP8 sums drop bits
        self._scaled = bool(product.scales)
        self._multiply = prepare(
            _tiled, chip, schedule, [count_tiles(schedule, math.prod(product.batch), m, n), splits],
            [a, product.b, product.bias, scale_a, scale_b, shares or out],
            M=Free(m), N=n, K=k, share=share, inner_batch=Free(product.batch[1]) if batched else 1,
            **_strides(("a_outer", "a_inner", "a_m", "a_k"), a),
            **_strides(("b_outer", "b_inner", "b_k", "b_n"), product.b),
            **dict(zip(("bias_inner", "bias_m", "bias_n"), broadcast_strides(product.bias, 3), strict=True)),
            scale_m=broadcast_strides(scale_a, 2)[-2], scale_n=broadcast_strides(scale_b, 2)[-1],
            BM=tile_m, BN=tile_n, BK=tile_k, EVEN_K=k % tile_k == 0,
            ALIGNED_M=a.strides[-2] == 1 and (m % 16 == 0 or a is not product.a),
            PRECISION=dot_precision(chip, product.reduced_fp32), ROUGH_SUMS=rough_sums, NVIDIA=chip.family == "nvidia",
            ACTIVATION=product.activation,
        )  # fmt: skip
        self._new, self._new_shares = allocator(out, chip.device), shares and allocator(shares, chip.device)
        if shares:
            self._add = prepare(
                _add_shares, chip, Schedule((512,)), [cdiv(out.numel, 512)], [shares, out],
                **strides_of_rows(n, count=out.numel), splits=Free(splits), BLOCK=512,
            )  # fmt: skip

    def __call__(self, a: Tensor, b: Tensor, *others: Any) -> Tensor:
        extras = (others[2], others[0], others[1]) if self._scaled else (others[0], None, None)
        if self._align:
            a = self._align(a)
        out = self._new()
        if self._new_shares:
            shares = self._new_shares()
            self._multiply(a, b, *extras, shares)
            self._add(shares, out)
        else:
            self._multiply(a, b, *extras, out)
        return out


class Skinny:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, product: Product) -> None:
        (m, n, k), (tile_m, tile_n, tile_k) = product.sizes, schedule.tile
        out = TensorSpec.contiguous(result.shape, result.dtype)
        bias_m, bias_n = broadcast_strides(product.bias, 2)
        self._multiply = prepare(
            _skinny, chip, schedule, [cdiv(n, tile_n)], [product.a, product.b, product.bias, out],
            M=Free(m), N=n, K=k, a_m=product.a.strides[0], b_n=product.b.strides[1], bias_m=bias_m, bias_n=bias_n,
            BM=tile_m, BN=tile_n, BK=tile_k, PRECISION=dot_precision(chip, product.reduced_fp32),
            ACTIVATION=product.activation,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        out = self._new()
        self._multiply(a, b, bias, out)
        return out
