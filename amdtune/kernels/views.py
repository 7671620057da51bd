"""Tensors as kernels address them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.kernels.chip import cdiv
from amdtune.ops import tokens
from amdtune.ops.spec import DTYPES, TensorSpec

FLOATS = ("float16", "bfloat16", "float32")


def itemsize(spec: TensorSpec) -> int:
    return DTYPES[spec.dtype].itemsize


def allocator(spec: TensorSpec, device: torch.device) -> Callable[[], Tensor]:
    """Like a launch, it needs the GPU to be the current one."""
    if device.type == "cuda":
        return _private.gpu_allocator(spec.shape, spec.strides, DTYPES[spec.dtype])
    return partial(torch.empty_strided, spec.shape, spec.strides, dtype=DTYPES[spec.dtype], device=device)


def with_aligned_runs(spec: TensorSpec, dim: int) -> TensorSpec:
    """`spec` with each dense run along `dim` starting at a multiple of 16 elements. Broadcast dimensions stay so."""
    strides, extent = [0] * spec.ndim, 1
    for each in [dim, *(other for other in reversed(spec.order) if other != dim)]:
        strides[each] = extent
        extent = cdiv(extent * spec.shape[each], 16) * 16
    return TensorSpec(spec.shape, tuple(strides), spec.dtype)


def realigner(spec: TensorSpec, aligned: TensorSpec, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor into the layout from `with_aligned_runs`, in which whole vectors can be read past a run's end."""
    shape = [n if step else 1 for n, step in zip(aligned.shape, aligned.strides, strict=True)]
    new = allocator(TensorSpec.contiguous([cdiv(aligned.span, 16) * 16], spec.dtype), device)
    return lambda tensor: new().as_strided(shape, aligned.strides).copy_(tensor.as_strided(shape, spec.strides))


def scratch(*shape: int) -> TensorSpec:
    return TensorSpec.contiguous(shape, "float32")


def is_vector(spec: TensorSpec | None) -> bool:
    """Whether an optional parameter, such as a bias, can be read as a flat array."""
    return spec is None or (spec.dtype in FLOATS and is_contiguous(spec))


def is_contiguous(spec: TensorSpec) -> bool:
    return same_strides(spec, TensorSpec.contiguous(spec.shape, spec.dtype))


def same_strides(a: TensorSpec, b: TensorSpec) -> bool:
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def channels_last(spec: TensorSpec) -> TensorSpec:
    batch, channels, *size = spec.shape
    first, *spatial, last = TensorSpec.contiguous((batch, *size, channels), spec.dtype).strides
    return TensorSpec(spec.shape, (first, last, *spatial), spec.dtype)


def broadcast_strides(spec: TensorSpec | None, ndim: int) -> list[int]:
    """Strides at a higher rank, with 0 wherever the tensor repeats."""
    own = [step * (n > 1) for n, step in zip(spec.shape, spec.strides, strict=True)] if spec else []
    return [0] * (ndim - len(own)) + own


def as_3d(values: Sequence[int], neutral: int) -> tuple[int, ...]:
    return (neutral,) * (3 - len(values)) + tuple(values)


class Rows(NamedTuple):
    height: int
    width: int
    pitch: int


def as_rows(spec: TensorSpec, row_dims: int = 1) -> Rows | None:
    flat = tokens.flatten_rows(spec, row_dims)
    if flat is spec:
        return None
    return Rows(flat.shape[0], math.prod(flat.shape[1:]), flat.strides[0])


class Planes(NamedTuple):
    """[batch, channels, *spatial] with the spatial dimensions as one."""

    batch: int
    channels: int
    pixels: int
    batch_stride: int
    channel_stride: int
    pixel_stride: int

    @property
    def is_channels_last(self) -> bool:
        return self.channel_stride == 1 and self.pixel_stride != 1


def as_planes(spec: TensorSpec) -> Planes | None:
    if spec.ndim < 2:
        return None
    spatial = [(n, step) for n, step in zip(spec.shape[2:], spec.strides[2:], strict=True) if n > 1]
    if any(outer != n * step for (_, outer), (n, step) in itertools.pairwise(spatial)):
        return None
    batch_stride, channel_stride = broadcast_strides(spec, spec.ndim)[:2]
    pixel_stride = spatial[-1][1] if spatial else 0
    return Planes(spec.shape[0], spec.shape[1], math.prod(spec.shape[2:]), batch_stride, channel_stride, pixel_stride)


def planes_of(spec: TensorSpec) -> Planes:
    planes = as_planes(spec)
    assert planes is not None, f"{spec} has gaps between its spatial dimensions"
    return planes
