"""Buckets for token-like sizes, so that a growing sequence is not tuned at every length."""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

from amdtune.ops.spec import TensorSpec

EXACT_UP_TO = 16  # skinny kernels win or lose by the single row

Resize: TypeAlias = Callable[[int], int]


def bucket(size: int) -> int:
    """The largest size in this one's bucket. Edges are powers of two, as are the cliffs in libraries' speed."""
    return size if size <= EXACT_UP_TO else 1 << (size - 1).bit_length()


def ragged(size: int) -> int:
    """The nearest other size in the same bucket that no tile divides."""
    if size <= EXACT_UP_TO:
        return size
    below = size - 1 - size % 2
    return below if bucket(below) == bucket(size) else size + 2


def flatten_rows(spec: TensorSpec, row_dims: int = 1) -> TensorSpec:
    """`spec` with one dimension before its last `row_dims`, where that is a view of row-major rows."""
    split = spec.ndim - row_dims
    row = TensorSpec.contiguous(spec.shape[split:], spec.dtype)
    if any(n > 1 and a != b for n, a, b in zip(row.shape, row.strides, spec.strides[split:], strict=True)):
        return spec
    leading = [(n, step) for n, step in zip(spec.shape[:split], spec.strides, strict=False) if n > 1]
    pitch = leading[-1][1] if leading else row.numel
    if pitch < row.numel or any(outer != n * step for (_, outer), (n, step) in itertools.pairwise(leading)):
        return spec
    return TensorSpec((math.prod(spec.shape[:split]), *row.shape), (pitch, *row.strides), spec.dtype, spec.offset)


def resize_rows(spec: TensorSpec, resize: Resize, row_dims: int = 1) -> TensorSpec:
    """`spec` with another number of rows, and the same rank and layout."""
    split = spec.ndim - row_dims
    flat = flatten_rows(spec, row_dims)
    if flat is spec or not split:
        return spec.resized([*map(resize, spec.shape[:split]), *spec.shape[split:]])
    rows = resize(flat.shape[0])
    if rows == flat.shape[0]:
        return spec
    ones = split - 1
    shape, strides = (1,) * ones + (rows, *flat.shape[1:]), (rows * flat.strides[0],) * ones + flat.strides
    return TensorSpec(shape, strides, spec.dtype, spec.offset)


def resize_dims(spec: TensorSpec, resize: Resize, *dims: int) -> TensorSpec:
    """`spec` with other sizes at the given negative dimensions, as far as it has them."""
    return spec.resized([resize(size) if dim - spec.ndim in dims else size for dim, size in enumerate(spec.shape)])
