"""One pass over [batch, channels, pixels] that scales and shifts each channel, and may change the layout.

It is a bias add, a copy to or from channels-last, inference batch norm, and the last step of group norm, with or
without SiLU.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import (
    VECTOR,
    Free,
    Launch,
    Schedule,
    free,
    in_vectors,
    prepare,
    streaming,
    strides_of_rows,
    whole,
)
from amdtune.kernels.views import Planes, allocator, as_3d, broadcast_strides, planes_of
from amdtune.ops.spec import TensorSpec

TILE_ELEMENTS = {"cdna": (4096, 8192), "rdna": (2048, 4096), "nvidia": (4096, 8192)}
_RUN = 64  # elements: a cache line of a 16-bit type


@triton.jit
def fast_silu(x):
    """Beside a norm, the division of `sigmoid` would take longer than the memory does."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit
def _scale_and_shift(
    x, mean, spread, weight, bias, out, n, c, p,
    channels, pixels, x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, stats_batch, group_size, eps,
    IS_VARIANCE: tl.constexpr, X_LAST: tl.constexpr, OUT_LAST: tl.constexpr, SILU: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """One tile. Each plane's size and start are multiples of UNIT."""
    if not X_LAST:
        x_batch, x_channel = whole(x_batch, UNIT), whole(x_channel, UNIT)
    if not OUT_LAST:
        out_batch, out_channel = whole(out_batch, UNIT), whole(out_channel, UNIT)
    inside = (c < channels) & (p < whole(pixels, UNIT))
    y = tl.load(x + n * x_batch + c * x_channel + p * x_pixel, inside).to(tl.float32)
    if mean is not None:
        at = n * stats_batch + c // group_size
        scale = tl.load(spread + at, c < channels, 1.0).to(tl.float32)
        if IS_VARIANCE:
            scale = tl.rsqrt(scale + eps)
        if weight is not None:
            scale *= tl.load(weight + c, c < channels).to(tl.float32)
        y = (y - tl.load(mean + at, c < channels).to(tl.float32)) * scale
    if bias is not None:
        y += tl.load(bias + c, c < channels).to(tl.float32)
    if SILU:
        y = fast_silu(y)
    tl.store(out + n * out_batch + c * out_channel + p * out_pixel, y.to(out.dtype.element_ty), inside)


@triton.jit
def _block(program, channels, pixels, X_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr):
    """A program's image, channels and pixels. Neighbouring programs read neighbouring memory."""
    channel_tiles, pixel_tiles = tl.cdiv(channels, BC), tl.cdiv(pixels, BP)
    if X_LAST:
        channel_tile, pixel_tile = program % channel_tiles, program // channel_tiles % pixel_tiles
    else:
        pixel_tile, channel_tile = program % pixel_tiles, program // pixel_tiles % channel_tiles
    c, p = channel_tile * BC + tl.arange(0, BC)[:, None], pixel_tile * BP + tl.arange(0, BP)[None, :]
    return program // (channel_tiles * pixel_tiles), c, p


@triton.jit
def _runs(program, channels, pixels, RUNS: tl.constexpr, BP: tl.constexpr):
    """As `_block`, for runs of pixels in the order of memory. They fill a tile whatever the size of a plane."""
    in_plane = tl.cdiv(pixels, BP)
    tiles = tl.cdiv(channels * in_plane, RUNS)
    run = program % tiles * RUNS + tl.arange(0, RUNS)[:, None]
    return program // tiles, run // in_plane, run % in_plane * BP + tl.arange(0, BP)[None, :]


@triton.jit
def _channelwise(
    x, mean, spread, weight, bias, out,
    channels, pixels, x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, stats_batch, group_size, eps,
    in_vectors, IS_VARIANCE: tl.constexpr, X_LAST: tl.constexpr, OUT_LAST: tl.constexpr, UNIT: tl.constexpr,
    SILU: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, RUN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    if UNIT == 1 or in_vectors:
        if X_LAST or OUT_LAST:
            image, rows, columns = _block(program, channels, pixels, X_LAST, BC, BP)
        else:
            image, rows, columns = _runs(program, channels, pixels, BC * BP // RUN, RUN)
        _scale_and_shift(
            x, mean, spread, weight, bias, out, image, rows, columns, channels, pixels, x_batch, x_channel, x_pixel,
            out_batch, out_channel, out_pixel, stats_batch, group_size, eps, IS_VARIANCE, X_LAST, OUT_LAST, SILU, UNIT,
        )  # fmt: skip
    else:
        n, c, p = _block(program, channels, pixels, X_LAST, BC, BP)
        _scale_and_shift(
            x, mean, spread, weight, bias, out, n, c, p, channels, pixels, x_batch, x_channel, x_pixel,
            out_batch, out_channel, out_pixel, stats_batch, group_size, eps, IS_VARIANCE, X_LAST, OUT_LAST, SILU, 1,
        )  # fmt: skip


def strides(name: str, planes: Planes) -> dict[str, Any]:
    """A tensor's strides as scalars. Only the innermost is baked in, and in channels-last the others' alignment."""
    batch, channel, pixel = (f"{name}_{dim}" for dim in ("batch", "channel", "pixel"))
    if planes.is_channels_last:
        return {channel: 1} | strides_of_rows(
            planes.channels, **{batch: planes.batch_stride, pixel: planes.pixel_stride}
        )
    return {pixel: planes.pixel_stride} | free(**{batch: planes.batch_stride, channel: planes.channel_stride})


def image_strides(x: TensorSpec) -> dict[str, Any]:
    """As `strides`, with a stride for each spatial dimension."""
    batch, channel, *spatial = broadcast_strides(x, x.ndim)
    depth, height, width = as_3d(spatial, 0)
    if channel == 1:
        return {"x_channel": 1} | strides_of_rows(
            x.shape[1], x_batch=batch, x_depth=depth, x_height=height, x_width=width
        )
    return {"x_width": width} | free(x_batch=batch, x_channel=channel, x_depth=depth, x_height=height)


def planes_in_vectors(*tensors: Planes) -> Free:
    planar = [each for each in tensors if not each.is_channels_last]
    return in_vectors(*(size for each in planar for size in (each.pixels, each.batch_stride, each.channel_stride)))


def tiling(chip: Chip, elements: int, source: Planes, target: Planes, is_weight: bool = False) -> Schedule:
    """Channels x pixels. Only a weight's pixels, its taps, are the same in every call, and may shape the tile."""
    if is_weight:
        pixels = min(next_power_of_2(source.pixels), _RUN)
        return streaming(chip, 32, min(elements // pixels, 256), pixels)
    if not (source.is_channels_last or target.is_channels_last):
        return streaming(chip, 32, elements // 32, 32)  # for `_block`; `_runs` takes as many elements
    channels = _divisor_like(source.channels, _RUN)
    return streaming(chip, 32, channels, elements // channels)


def _divisor_like(size: int, limit: int) -> int:
    """The largest power of two, down to 32, whose tiles waste at most an eighth of their lanes."""
    side = min(limit, next_power_of_2(size))
    while side > 32 and cdiv(size, side) * side > size * 1.125:
        side //= 2
    return side


def launch(
    chip: Chip,
    x: TensorSpec,
    out: TensorSpec,
    *,
    stats: tuple[TensorSpec, TensorSpec] | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    eps: float | None = None,
    elements: int | None = None,
    is_weight: bool = False,
    silu: bool = False,
) -> Launch:
    """Takes (x, mean, spread, weight, bias, out). `stats` are [batch, groups] with a reciprocal deviation as the
    spread; or, given `eps`, [channels] with a variance."""
    source, target = planes_of(x), planes_of(out)
    schedule = tiling(chip, elements or TILE_ELEMENTS[chip.family][0], source, target, is_weight)
    tile_channels, tile_pixels = schedule.tile
    last, aligned = (source.is_channels_last, target.is_channels_last), planes_in_vectors(source, target)
    tiles = cdiv(source.channels, tile_channels) * cdiv(source.pixels, tile_pixels)
    if aligned and not any(last):
        tiles = cdiv(source.channels * cdiv(source.pixels, _RUN), tile_channels * tile_pixels // _RUN)
    groups = stats[0].shape[-1] if stats else source.channels
    return prepare(
        _channelwise, chip, schedule, [source.batch * tiles], [x, *(stats or (None, None)), weight, bias, out],
        channels=source.channels, **strides("x", source), **strides("out", target),
        **free(pixels=source.pixels, stats_batch=groups if eps is None else 0),
        group_size=Free(source.channels // groups) if eps is None else 1, eps=eps or 0.0, IS_VARIANCE=eps is not None,
        in_vectors=aligned, UNIT=1 if all(last) or is_weight else VECTOR.value,
        X_LAST=last[0], OUT_LAST=last[1], SILU=silu, BC=tile_channels, BP=tile_pixels, RUN=_RUN,
    )  # fmt: skip


def relayout(chip: Chip, x: TensorSpec, out: TensorSpec, is_weight: bool) -> Callable[[Tensor], Tensor]:
    """A copy into another layout."""
    copy, new = launch(chip, x, out, is_weight=is_weight), allocator(out, chip.device)

    def run(tensor: Tensor) -> Tensor:
        result = new()
        copy(tensor, None, None, None, None, result)
        return result

    return run
