"""Padding and nearest-pixel upsampling of images and videos, in either layout."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import Schedule, prepare, streaming
from amdtune.kernels.views import allocator, broadcast_strides, channels_last
from amdtune.ops.spec import TensorSpec

_TILE_ELEMENTS = {"cdna": 4096, "rdna": 2048, "nvidia": 2048}


@triton.jit
def _source(position, BEFORE: tl.constexpr, FACTOR: tl.constexpr, size):
    """The nearest position in the input, and whether it lies inside."""
    at = position // FACTOR - BEFORE
    return tl.minimum(tl.maximum(at, 0), size - 1), (at >= 0) & (at < size)


@triton.jit
def _resample(
    x, out,
    channels, depth, height, width, out_depth, area, x_batch, x_channel, x_depth, x_height, x_width, fill,
    OUT_WIDTH: tl.constexpr, FRONT: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr,
    DEEPER: tl.constexpr, HIGHER: tl.constexpr, WIDER: tl.constexpr,
    REPLICATE: tl.constexpr, CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One tile of one frame. The width is a constant, because dividing by a variable would be the bottleneck."""
    program = tl.program_id(0).to(INDEX)
    pixel_tiles, channel_tiles = tl.cdiv(area, BP), tl.cdiv(channels, BC)
    p = (program % pixel_tiles).to(tl.int32) * BP + tl.arange(0, BP)[:, None]
    frame, plane = program // pixel_tiles % out_depth, program // pixel_tiles // out_depth
    n, c = plane // channel_tiles, plane % channel_tiles * BC + tl.arange(0, BC)[None, :]
    d, in_depth = _source(frame, FRONT, DEEPER, depth)
    h, in_height = _source(p // OUT_WIDTH, TOP, HIGHER, height)
    w, in_width = _source(p % OUT_WIDTH, LEFT, WIDER, width)
    inside = (p < area) & (c < channels)
    source = x + n * x_batch + d * x_depth + c * x_channel + (h.to(INDEX) * x_height + w.to(INDEX) * x_width)
    values = tl.load(source, inside)
    if not REPLICATE:
        values = tl.where(in_depth & in_height & in_width, values.to(tl.float32), fill).to(out.dtype.element_ty)
    if CHANNELS_LAST:
        tl.store(out + ((n * out_depth + frame) * area + p) * channels + c, values, inside)
    else:
        tl.store(out + ((n * channels + c) * out_depth + frame) * area + p, values, inside)


def schedules(chip: Chip) -> list[Schedule]:
    return [Schedule((_TILE_ELEMENTS[chip.family],))]


def _as_3d(values: Sequence[int], neutral: int) -> list[int]:
    return [neutral] * (3 - len(values)) + list(values)


class Resample:
    def __init__(
        self,
        chip: Chip,
        schedule: Schedule,
        result: TensorSpec,
        x: TensorSpec,
        before: Sequence[int] = (),
        factors: Sequence[int] = (),
        fill: float | None = None,
    ) -> None:
        batch, channels = x.shape[:2]
        last = channels > 1 and result.strides[1] == 1
        out = channels_last(result) if last else TensorSpec.contiguous(result.shape, result.dtype)
        size, out_size = _as_3d(x.shape[2:], 1), _as_3d(out.shape[2:], 1)
        strides, area, (elements,) = broadcast_strides(x, x.ndim), math.prod(out_size[1:]), schedule.tile
        tile_channels = (
            min(next_power_of_2(channels), max(32, channels & -channels), 128) if last or strides[1] == 1 else 1
        )
        tile_pixels = min(elements // tile_channels, next_power_of_2(area))
        self._launch = prepare(
            _resample, chip, streaming(chip, 16, tile_pixels, tile_channels),
            [batch * cdiv(channels, tile_channels) * out_size[0] * cdiv(area, tile_pixels)], [x, out],
            channels=channels, out_depth=out_size[0], area=area, x_batch=strides[0], x_channel=strides[1],
            **dict(zip(("depth", "height", "width"), size, strict=True)),
            **dict(zip(("x_depth", "x_height", "x_width"), _as_3d(strides[2:], 0), strict=True)),
            **dict(zip(("FRONT", "TOP", "LEFT"), _as_3d(before, 0), strict=True)),
            **dict(zip(("DEEPER", "HIGHER", "WIDER"), _as_3d(factors, 1), strict=True)),
            fill=fill or 0.0, OUT_WIDTH=out_size[2], REPLICATE=fill is None, CHANNELS_LAST=last,
            BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out


def pad(chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> Resample:
    x, sides, mode, value = specs
    return Resample(chip, schedule, result, x, before=sides[-2::-2], fill=None if mode == "replicate" else value or 0.0)


def upsample(chip: Chip, schedule: Schedule, result: TensorSpec, x: TensorSpec, *_: Any) -> Resample:
    factors = [after // before for after, before in zip(result.shape[2:], x.shape[2:], strict=True)]
    return Resample(chip, schedule, result, x, factors=factors)
