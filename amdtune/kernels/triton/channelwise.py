"""One pass over [batch, channels, pixels] that scales and shifts each channel, and may change the layout.

It is a bias add, a copy to or from channels-last, inference batch norm, and the last step of group norm.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import Launch, Schedule, prepare, streaming
from amdtune.kernels.views import Planes, allocator, planes_of
from amdtune.ops.spec import TensorSpec

TILE_ELEMENTS = {"cdna": (4096, 8192), "rdna": (2048, 4096), "nvidia": (4096, 8192)}


@triton.jit
def _channelwise(
    x, mean, spread, weight, bias, out,
    channels, pixels, x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, stats_batch, group_size, eps,
    IS_VARIANCE: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    channel_tiles, pixel_tiles = tl.cdiv(channels, BC), tl.cdiv(pixels, BP)
    if x_channel == 1:  # neighbouring programs read neighbouring memory
        channel_tile, pixel_tile = program % channel_tiles, program // channel_tiles % pixel_tiles
    else:
        pixel_tile, channel_tile = program % pixel_tiles, program // pixel_tiles % channel_tiles
    n = program // (channel_tiles * pixel_tiles)
    c = channel_tile * BC + tl.arange(0, BC)[:, None]
    p = pixel_tile * BP + tl.arange(0, BP)[None, :]
    inside = (c < channels) & (p < pixels)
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
    tl.store(out + n * out_batch + c * out_channel + p * out_pixel, y.to(out.dtype.element_ty), inside)


def tiling(chip: Chip, elements: int, source: Planes, target: Planes) -> Schedule:
    """A tile that is long where memory is contiguous, and square where it is transposed."""
    channels_inner = {planes.channel_stride == 1 and planes.pixel_stride != 1 for planes in (source, target)}
    if channels_inner == {False}:
        pixels = _divisor_like(source.pixels, elements)
        channels = min(elements // pixels, next_power_of_2(source.channels))
    else:
        channels = _divisor_like(source.channels, 64 if len(channels_inner) == 2 else 512)
        pixels = min(elements // channels, next_power_of_2(source.pixels))
        channels = max(channels, min(elements // pixels, next_power_of_2(source.channels), 512))
    return streaming(chip, 32, channels, pixels)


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
) -> Launch:
    """Takes (x, mean, spread, weight, bias, out). `stats` are [batch, groups] with a reciprocal deviation as the
    spread; or, given `eps`, [channels] with a variance."""
    source, target = planes_of(x), planes_of(out)
    schedule = tiling(chip, elements or TILE_ELEMENTS[chip.family][0], source, target)
    tile_channels, tile_pixels = schedule.tile
    groups = stats[0].shape[-1] if stats else source.channels
    return prepare(
        _channelwise, chip, schedule,
        [source.batch * cdiv(source.channels, tile_channels) * cdiv(source.pixels, tile_pixels)],
        [x, *(stats or (None, None)), weight, bias, out],
        channels=source.channels, pixels=source.pixels,
        x_batch=source.batch_stride, x_channel=source.channel_stride, x_pixel=source.pixel_stride,
        out_batch=target.batch_stride, out_channel=target.channel_stride, out_pixel=target.pixel_stride,
        stats_batch=groups if eps is None else 0, group_size=source.channels // groups, eps=eps or 0.0,
        IS_VARIANCE=eps is not None, BC=tile_channels, BP=tile_pixels,
    )  # fmt: skip


def relayout(chip: Chip, x: TensorSpec, out: TensorSpec) -> Callable[[Tensor], Tensor]:
    """A copy into another layout."""
    copy, new = launch(chip, x, out), allocator(out, chip.device)

    def run(tensor: Tensor) -> Tensor:
        result = new()
        copy(tensor, None, None, None, None, result)
        return result

    return run
