"""Attention for a head too wide for fused kernels, as in a VAE: product, softmax, product, for a chunk of queries."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.hip import conv, runtime
from amdtune.kernels.hip.runtime import C_TYPES, Program
from amdtune.kernels.views import allocator, broadcast_strides, itemsize, scratch
from amdtune.ops.attention import scale_of
from amdtune.ops.spec import ALIGNMENT, TensorSpec

_WIDEST_FUSED_HEAD = 256
_MOST_QUERIES = 2**13  # in a chunk
_MOST_KEYS, _WIDEST_HEAD = 2**20, 2**12  # with such a chunk, the products stay within 32-bit positions
_THREADS = 512
_MASK_TYPES = {**C_TYPES, "bool": "bool"}


def refusal(*specs: Any) -> str | None:
    query, key, value, mask, _, causal, *_ = specs
    if query.shape[-1] <= _WIDEST_FUSED_HEAD or causal:
        return "it is for wide heads, with no causal flag"
    if itemsize(query) != 2 or not query.dtype == key.dtype == value.dtype:
        return "the operands are not of one 16-bit dtype"
    if mask and mask.dtype not in ("bool", "float32", query.dtype):
        return "the mask has another dtype"
    if key.shape[-2] > _MOST_KEYS or max(key.shape[-1], value.shape[-1]) > _WIDEST_HEAD:
        return "it is too large for 32-bit positions"
    return None


def _matrix(spec: TensorSpec, rows: int | None = None) -> TensorSpec:
    """Of any head. It counts as aligned only if every head is."""
    steps = (step * itemsize(spec) for step in broadcast_strides(spec, spec.ndim)[:-2])
    offset = math.gcd(ALIGNMENT, spec.offset, *steps) % ALIGNMENT
    return TensorSpec((rows or spec.shape[-2], spec.shape[-1]), spec.strides[-2:], spec.dtype, offset)


def _product(chip: Chip, left: TensorSpec, right: TensorSpec) -> conv.ImplicitGemm:
    """`left @ right` in fp32, called with (right, left). It is a convolution of `right` with filters of one tap."""
    x = TensorSpec((1, *right.shape), (0, *right.strides), right.dtype, right.offset)
    filters = TensorSpec((*left.shape, 1), (*left.strides, 0), left.dtype, left.offset)
    result = scratch(1, left.shape[0], right.shape[1])
    return conv.ImplicitGemm(chip, conv.best_tile(chip, x.dtype), result, x, filters, None, (1,), (0,), (1,), 1)


def _head(tensor: Tensor, index: tuple[int, ...], batch: tuple[int, ...]) -> Tensor:
    """The matrix that serves this head of the queries. It may serve a group of them, or all."""
    return tensor[tuple(at * own // heads for at, heads, own in zip(index, batch, tensor.shape, strict=False))]


class InChunks:
    def __init__(self, chip: Chip, result: TensorSpec, *specs: Any) -> None:
        query, key, value, mask, _, _, scale, _ = specs
        queries, keys, tile = query.shape[-2], key.shape[-2], conv.best_tile(chip, query.dtype)
        # The second product has few tiles to a query. A chunk is as small as gives each compute unit one.
        enough = min(_MOST_QUERIES, cdiv(chip.cus, cdiv(value.shape[-1], tile.pixels)) * tile.filters)
        chunks = cdiv(queries, enough)
        rows = cdiv(queries, chunks)
        self._chunks = [slice(end - rows, end) for end in (min(queries, (i + 1) * rows) for i in range(chunks))]

        by_key = _matrix(key)
        transposed = TensorSpec(by_key.shape[::-1], by_key.strides[::-1], key.dtype, by_key.offset)
        weights = TensorSpec.contiguous((rows, conv.in_whole_chunks(keys, query.dtype)), query.dtype)
        self._score = _product(chip, _matrix(query, rows), transposed)
        self._blend = _product(chip, weights, _matrix(value))
        types = {"T": C_TYPES[query.dtype], "MASK": _MASK_TYPES[(mask or query).dtype]}
        self._softmax = runtime.Launch(
            chip, "softmax", Program.of("softmax.hip", threads=_THREADS, VECTOR=1, **types), (rows, 1), 4,
            keys, weights.shape[1], float(scale_of(query, scale)), *broadcast_strides(mask, query.ndim)[-2:],
        )  # fmt: skip
        self._new_weights, self._new_totals = allocator(weights, chip.device), allocator(scratch(rows, 1), chip.device)
        self._new = allocator(result, chip.device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
        out, weights, totals, batch = self._new(), self._new_weights(), self._new_totals(), query.shape[:-2]
        mask = None if mask is None else mask.expand(*query.shape[:-1], -1)
        for index, rows in itertools.product(itertools.product(*map(range, batch)), self._chunks):
            here = (*index, rows)
            scores = self._score(_head(key, index, batch), query[here], None)
            self._softmax(scores, None if mask is None else mask[here], weights, totals)
            del scores
            torch.div(self._blend(_head(value, index, batch), weights, None)[0], totals, out=out[here])
        return out
