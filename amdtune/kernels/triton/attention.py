"""Attention with an online softmax: causal, masked, with grouped queries, split keys, and heads up to 512 wide."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, Multiplier, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import (
    Schedule,
    dot_precision,
    free,
    most_promising,
    nearby,
    prepare,
    strides_of_rows,
    whole,
)
from amdtune.kernels.views import allocator, broadcast_strides, itemsize, realigner, scratch, with_aligned_runs
from amdtune.ops import tokens
from amdtune.ops.attention import scale_of
from amdtune.ops.spec import TensorSpec

_WIDEST_HEAD = 512
_LEAST_KEYS_PER_SPLIT = 128
_MOST_SPLITS = 32
_LONGEST_SIDE = 128
_LOG2_E = tl.constexpr(math.log2(math.e))

# Tiles are queries x keys x head dimensions a step x value dimensions a program, by the widest head that they serve.
# A wide head fits neither registers nor LDS: its scores are summed in steps, and several programs share its values.
_SPACES: dict[Multiplier, dict[int, list[Schedule]]] = {
    "cdna": {
        64: [Schedule((128, 64, 64, 64), 4, 1, waves_per_eu=2, mfma=32), Schedule((128, 64, 64, 64), 4, 2, mfma=16)],
        128: [Schedule((128, 64, 128, 128), 4, 1, mfma=32), Schedule((128, 32, 128, 128), 8, 2, mfma=16)],
        512: [Schedule((64, 64, 64, 256), 4, 1, mfma=16), Schedule((128, 64, 64, 128), 8, 1, mfma=16)],
    },
    "rdna": {
        64: [Schedule((128, 32, 64, 64), 8, 1), Schedule((64, 32, 64, 64), 4, 1, waves_per_eu=2)],
        128: [Schedule((128, 16, 128, 128), 8, 1), Schedule((64, 16, 32, 128), 4, 1)],
        512: [Schedule((128, 32, 32, 128), 8, 1), Schedule((64, 32, 32, 128), 4, 1)],
    },
    "vector": {
        64: [Schedule((64, 16, 16, 64), 4), Schedule((32, 16, 16, 64), 4)],
        512: [Schedule((32, 16, 16, 128), 4)],
    },
    "nvidia": {
        64: [Schedule((64, 64, 64, 64), 4, 3), Schedule((128, 64, 64, 64), 8, 3), Schedule((64, 128, 64, 64), 4, 3)],
        128: [
            Schedule((128, 64, 128, 128), 8, 3),
            Schedule((64, 64, 128, 128), 4, 2),
            Schedule((128, 128, 128, 128), 8, 3),
        ],
        256: [Schedule((128, 64, 256, 256), 8, 2), Schedule((64, 32, 256, 256), 4, 2)],
        512: [
            Schedule((128, 32, 512, 256), 8, 2),
            Schedule((64, 64, 64, 256), 4, 3),
            Schedule((128, 64, 128, 256), 8, 3),
        ],
    },
}


@triton.jit
def _load(pointers, rows, row_count, columns, COLUMNS: tl.constexpr, EVEN: tl.constexpr, RAGGED: tl.constexpr):
    """A tile, with only the masks that it needs."""
    if RAGGED:
        tile = tl.load(pointers, (rows < row_count) & (columns < COLUMNS), 0.0)
    elif EVEN:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, columns < COLUMNS, 0.0)
    return tile


@triton.jit
def _attend(
    total, peak, weight_sum, queries, q, k, v, mask, m, dv, first, end,
    L, S, k_s, v_s, mask_s, scale,
    D: tl.constexpr, DV: tl.constexpr, CAUSAL: tl.constexpr, EDGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, BV: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Take in the keys from `first` to `end`. Only EDGE tiles cross the last key or the causal diagonal."""
    d = tl.arange(0, BD)[None, :]
    for start in range(first, end, BN):
        n = tl.cast(tl.multiple_of(start, BN), INDEX) + tl.arange(0, BN)
        if D <= BD:
            keys = _load(k + n[:, None] * k_s + d, n[:, None], S, d, D, D == BD, EDGE)
            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        else:
            scores = tl.zeros([BM, BN], tl.float32)
            for step in range(0, D, BD):
                part = _load(q + step + d, m, L, step + d, D, False, True)
                keys = _load(k + n[:, None] * k_s + step + d, n[:, None], S, step + d, D, D % BD == 0, EDGE)
                scores = tl.dot(part, tl.trans(keys), scores, input_precision=PRECISION)
        scores *= scale
        if mask is not None:
            entries = _load(mask + n[None, :] * mask_s, n[None, :], S, 0, 1, True, EDGE)
            if mask.dtype.element_ty.is_floating():
                scores += entries.to(tl.float32)
            else:
                scores = tl.where(entries != 0, scores, -float("inf"))
        if EDGE:
            visible = n[None, :] < S
            if CAUSAL:
                visible = visible & (n[None, :] <= m)
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        level = new_peak
        if mask is not None or EDGE:  # every score so far may be -inf
            level = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        if mask is not None:  # scores are in base e: in base 2, a mask of the most negative float would overflow
            weights, decay = tl.exp2((scores - level[:, None]) * _LOG2_E), tl.exp2((peak - level) * _LOG2_E)
        else:
            weights, decay = tl.exp2(scores - level[:, None]), tl.exp2(peak - level)
        values = _load(v + n[:, None] * v_s + dv, n[:, None], S, dv, DV, DV % BV == 0, EDGE)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision=PRECISION)
        peak, weight_sum = new_peak, weight_sum * decay + tl.sum(weights, 1)
    return total, peak, weight_sum


@triton.jit
def _attention(
    q, k, v, mask, out, softmax, logsumexp,
    L, S, share, heads, group, scale,
    q_b, q_h, q_l, k_b, k_h, k_s, v_b, v_h, v_s, mask_b, mask_h, mask_l, mask_s, out_b, out_h, out_l,
    D: tl.constexpr, DV: tl.constexpr, CAUSAL: tl.constexpr, BY_EIGHTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, BV: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """With keys split, `out` and `softmax` take each share's sum of values, peak score and sum of weights."""
    if BY_EIGHTS:  # Triton notices only multiples of 16, and would read a head of 40 one element at a time
        q_b, q_h, q_l = whole(q_b, 8), whole(q_h, 8), whole(q_l, 8)
        k_b, k_h, k_s = whole(k_b, 8), whole(k_h, 8), whole(k_s, 8)
        v_b, v_h, v_s = whole(v_b, 8), whole(v_h, 8), whole(v_s, 8)
    VALUE_TILES: tl.constexpr = (DV + BV - 1) // BV
    tiles, program = tl.cdiv(L, BM), tl.program_id(0) // VALUE_TILES
    first_query = (tiles - 1 - program % tiles) * BM  # causal rows grow longer: start with the longest
    batch_head = (program // tiles).to(INDEX)
    b, h = batch_head // heads, batch_head % heads
    m = first_query.to(INDEX) + tl.arange(0, BM)[:, None]
    dv = tl.program_id(0) % VALUE_TILES * BV + tl.arange(0, BV)[None, :]
    q += b * q_b + h * q_h + m * q_l
    k += b * k_b + h // group * k_h
    v += b * v_b + h // group * v_h
    if mask is not None:
        mask += b * mask_b + h * mask_h + tl.minimum(m, L - 1) * mask_l
    queries = _load(q + tl.arange(0, BD)[None, :], m, L, tl.arange(0, BD)[None, :], D, False, True)
    first = tl.program_id(1) * share
    end = tl.minimum(S, first + share)
    edge = end // BN * BN
    if CAUSAL:
        end, edge = tl.minimum(end, first_query + BM), tl.minimum(edge, first_query // BN * BN)
    total, weight_sum = tl.zeros([BM, BV], tl.float32), tl.zeros([BM], tl.float32)
    peak = tl.full([BM], -float("inf"), tl.float32)
    total, peak, weight_sum = _attend(
        total, peak, weight_sum, queries, q, k, v, mask, m, dv, first, edge, L, S, k_s, v_s, mask_s, scale,
        D, DV, CAUSAL, False, BM, BN, BD, BV, PRECISION, INDEX,
    )  # fmt: skip
    total, peak, weight_sum = _attend(
        total, peak, weight_sum, queries, q, k, v, mask, m, dv, edge, end, L, S, k_s, v_s, mask_s, scale,
        D, DV, CAUSAL, True, BM, BN, BD, BV, PRECISION, INDEX,
    )  # fmt: skip
    if logsumexp is not None:  # only without a mask, so the scores are in base 2
        tl.store(logsumexp + batch_head * L + m, ((peak + tl.log2(weight_sum)) / _LOG2_E)[:, None], m < L)
    if softmax is None:
        total /= tl.where(weight_sum == 0, 1.0, weight_sum)[:, None]  # a query that sees no key gives zeros
        tl.store(out + b * out_b + h * out_h + m * out_l + dv, total.to(out.dtype.element_ty), (m < L) & (dv < DV))
    else:
        row = (batch_head * L + m) * tl.num_programs(1) + tl.program_id(1)
        tl.store(out + row * DV + dv, total, (m < L) & (dv < DV))
        tl.store(softmax + 2 * row, peak[:, None], m < L)
        tl.store(softmax + 2 * row + 1, weight_sum[:, None], m < L)


@triton.jit
def _join_shares(
    shares, softmax, out,
    L, splits, heads, to_base_2, out_b, out_h, out_l,
    DV: tl.constexpr, BS: tl.constexpr, BV: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(INDEX)
    split, dv = tl.arange(0, BS), tl.arange(0, BV)
    at = row * splits + split
    peaks = tl.load(softmax + 2 * at, split < splits, -float("inf"))
    peak = tl.max(peaks)
    decay = tl.exp2((peaks - tl.where(peak == -float("inf"), 0.0, peak)) * to_base_2)
    weight_sum = tl.sum(decay * tl.load(softmax + 2 * at + 1, split < splits, 0.0))
    parts = tl.load(shares + at[:, None] * DV + dv[None, :], (split[:, None] < splits) & (dv[None, :] < DV), 0.0)
    total = tl.sum(parts * decay[:, None], 0) / tl.where(weight_sum == 0, 1.0, weight_sum)
    out += row // L // heads * out_b + row // L % heads * out_h + row % L * out_l
    tl.store(out + dv, total.to(out.dtype.element_ty), dv < DV)


def _heads_as_queries(spec: TensorSpec, kv_heads: int) -> TensorSpec:
    """[B, H, 1, D] as [B, kv_heads, H / kv_heads, D]: the heads of a group then share one pass over their keys."""
    batch_stride, head_stride, _, last_stride = broadcast_strides(spec, 4)
    batch, heads, _, width = (1, 1, *spec.shape)[-4:]
    group = max(1, heads // kv_heads)
    shape, strides = (
        (batch, heads // group, group, width),
        (batch_stride, head_stride * group, head_stride, last_stride),
    )
    return TensorSpec(shape, strides, spec.dtype, spec.offset)


class Problem(NamedTuple):
    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    mask: TensorSpec | None
    dropout_p: float
    causal: bool
    scale: float | None
    grouped: bool

    def refusal(self) -> str | None:
        if self.query.ndim != 4 or any(spec.strides[-1] != 1 for spec in self[:3]):
            return "the operands are not 4-D with dense heads"
        if max(self.query.shape[-1], self.value.shape[-1]) > _WIDEST_HEAD:
            return f"the head size is over {_WIDEST_HEAD}"
        return None

    @property
    def decodes(self) -> bool:
        return self.query.shape[2] == 1 and not self.causal

    @property
    def splits_keys(self) -> bool:
        return self.folded().query.shape[2] <= 16 and not self.causal

    def folded(self) -> "Problem":
        if not self.decodes:
            return self
        heads = self.key.shape[1]
        return self._replace(
            query=_heads_as_queries(self.query, heads), mask=self.mask and _heads_as_queries(self.mask, heads)
        )


def schedules(chip: Chip, problem: Problem) -> list[Schedule]:
    query, key = problem.folded()[:2]
    queries, keys = tokens.bucket(query.shape[2]), tokens.bucket(key.shape[2])
    found = _fitting(chip, problem, queries, keys)
    if not problem.splits_keys:
        return most_promising(chip, found, 2)
    splits = min(chip.split(query.shape[0] * query.shape[1], keys, _LEAST_KEYS_PER_SPLIT)[0], _MOST_SPLITS)
    return list(dict.fromkeys(found + [each._replace(splits=splits) for each in found]))


def nearby_schedules(chip: Chip, problem: Problem) -> list[Schedule]:
    cuts = itertools.product(*(nearby(spec.shape[2], _LONGEST_SIDE) for spec in problem.folded()[:2]))
    space = dict.fromkeys(each for queries, keys in cuts for each in _fitting(chip, problem, queries, keys))
    most = min(cdiv(4 * tokens.bucket(problem.key.shape[2]), _LEAST_KEYS_PER_SPLIT), _MOST_SPLITS)
    return [each._replace(splits=n + 1) for each in space for n in range(most if problem.splits_keys else 1)]


def _fitting(chip: Chip, problem: Problem, queries: int, keys: int) -> list[Schedule]:
    """The chip's tiles for this head, cut down to these lengths and to shared memory."""
    query, _, value, mask = problem[:4]
    size = itemsize(query)
    head, value_head = (max(16, next_power_of_2(spec.shape[3])) for spec in (query, value))
    value_head = max(head, value_head)  # Triton 3.6 miscompiles a value tile narrower than the key tile, on Hopper
    space = next(found for widest, found in _SPACES[chip.multiplier].items() if widest >= value_head)
    limits = max(16, next_power_of_2(queries)), max(16, next_power_of_2(keys)), head, value_head
    found = []
    for each in space:
        rows, columns, step, values = map(min, each.tile, limits)
        if size == 4:  # twice the bytes, and no 16-bit matrix instructions
            rows, columns, step, values = min(rows, 64), min(columns, 32), min(step, 64), min(values, 128)
        # A matrix instruction takes 16 rows.
        warps = each.warps if chip.multiplier == "vector" else min(each.warps, max(2, rows // 16))
        each = each._replace(
            tile=(rows, columns, step, values), warps=warps, mfma=min(each.mfma, rows, columns, step, values)
        )
        while each.stages > 1 and _shared_bytes(chip, each, head, size, mask) > chip.shared_bytes:
            each = each._replace(stages=each.stages - 1)
        if _shared_bytes(chip, each, head, size, mask) <= chip.shared_bytes:
            found.append(each)
    return found


def _shared_bytes(chip: Chip, schedule: Schedule, head: int, size: int, mask: TensorSpec | None) -> int:
    (rows, columns, step, values), buffers = schedule.tile, schedule.buffers(chip)
    if step < head:
        return ((rows + columns) * step * buffers + columns * values) * size
    masks = rows * columns * itemsize(mask) * (buffers - 1) if mask else 0
    return (rows * step + columns * (step + values) * buffers) * size + masks


def _aligned(mask: TensorSpec) -> TensorSpec:
    """A mask's rows are as long as the keys, which are any number. Stock too copies one whose rows are not aligned."""
    *outer, inner = broadcast_strides(mask, 4)
    return with_aligned_runs(mask, mask.ndim - 1) if inner == 1 and math.gcd(16, *outer) < 16 else mask


def _strides(name: str, dims: str, spec: TensorSpec | None) -> dict[str, int]:
    return {f"{name}_{dim}": stride for dim, stride in zip(dims, broadcast_strides(spec, 4), strict=False)}


class Attention:
    keeps_logsumexp = False

    def __init__(
        self, chip: Chip, schedule: Schedule, result: TensorSpec, problem: Problem, reduced_fp32: bool
    ) -> None:
        out = result if result.strides[-1] == 1 else TensorSpec.contiguous(result.shape, result.dtype)
        target = _heads_as_queries(out, problem.key.shape[1]) if problem.decodes else out
        self._align = None
        if problem.mask and (aligned := _aligned(problem.mask)) is not problem.mask:
            self._align, problem = realigner(problem.mask, aligned, chip.device), problem._replace(mask=aligned)
        query, key, value, mask = problem.folded()[:4]
        (batch, heads, queries, head), keys, value_head = query.shape, key.shape[2], value.shape[3]
        tile_m, tile_n, tile_d, tile_v = schedule.tile
        share = cdiv(cdiv(keys, schedule.splits), tile_n) * tile_n
        splits, rows = cdiv(keys, share), batch * heads * queries
        scratches = [scratch(rows, splits, value_head), scratch(rows, splits, 2)] if schedule.splits > 1 else []
        strides = _strides("q", "bhl", query) | _strides("k", "bhs", key) | _strides("v", "bhs", value)
        out_strides = strides_of_rows(value_head, **_strides("out", "bhl", target))
        self._attend = prepare(
            _attention, chip, schedule, [batch * heads * cdiv(queries, tile_m) * cdiv(value_head, tile_v), splits],
            [query, key, value, mask, *(scratches or (out, None)), scratch(rows) if self.keeps_logsumexp else None],
            **strides_of_rows(head, **strides), **_strides("mask", "bhls", mask), **out_strides,
            **free(L=queries, S=keys, share=share), heads=heads, group=heads // key.shape[1],
            scale=scale_of(query, problem.scale) * (1 if mask else math.log2(math.e)),
            D=head, DV=value_head, CAUSAL=problem.causal, BM=tile_m, BN=tile_n, BD=tile_d, BV=tile_v,
            PRECISION=dot_precision(chip, reduced_fp32),
            BY_EIGHTS=math.gcd(16, head, *strides.values()) == 8,
        )  # fmt: skip
        if scratches:
            self._join = prepare(
                _join_shares, chip, Schedule(()), [rows], [*scratches, out], **out_strides,
                **free(L=queries, splits=splits), heads=heads, to_base_2=math.log2(math.e) if mask else 1.0,
                DV=value_head, BS=next_power_of_2(schedule.splits), BV=next_power_of_2(value_head),
            )  # fmt: skip
        self._new, self._new_scratches = allocator(out, chip.device), [allocator(s, chip.device) for s in scratches]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
        if self._align and mask is not None:
            mask = self._align(mask)
        out = self._new()
        if self._new_scratches:
            shares, softmax = (new() for new in self._new_scratches)
            self._attend(query, key, value, mask, shares, softmax, None)
            self._join(shares, softmax, out)
        else:
            self._attend(query, key, value, mask, out, None, None)
        return out


class AttentionInTraining(Attention):
    """With no mask, and with the keys in one share."""

    keeps_logsumexp = True

    def with_statistics(self, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        out, logsumexp = self._new(), query.new_empty(query.shape[:3], dtype=torch.float32)
        self._attend(query, key, value, None, out, None, logsumexp)
        return out, logsumexp

    def __call__(self, *args: Any) -> Tensor:
        return self.with_statistics(*args)[0]
