"""Group norm, with each group split over many programs, and inference batch norm. Both take either layout."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.launch import VECTOR, Schedule, free, most_promising, prepare, streaming, whole
from amdtune.kernels.views import Planes, allocator, as_planes, is_vector, planes_of, scratch
from amdtune.ops.spec import TensorSpec

# The loop below has few loads in flight, so it needs as many programs as its registers allow at once.
_PROGRAMS_PER_CU, _PROGRAMS_PER_CU_IN_CHANNELS_LAST = 8, 7


@triton.jit
def _share_moments(
    x, moments,
    channels, pixels, x_batch, x_channel, x_pixel, share, splits,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    channel_tiles = tl.cdiv(channels, BC)
    split, n = program // channel_tiles % splits, program // channel_tiles // splits
    c = program % channel_tiles * BC + tl.arange(0, BC)
    first = split * share
    count = tl.minimum(share, pixels - first).to(tl.int32)
    p = tl.arange(0, BP)[None, :]
    tile = x + n * x_batch + c[:, None] * x_channel + (first + p) * x_pixel
    in_channels = c[:, None] < channels
    # Sums are taken around the first tile's mean. Around zero, a large mean would cancel the variance away.
    values = tl.load(tile, in_channels & (p < count), 0.0).to(tl.float32)
    pivot = tl.sum(values, 1) / tl.minimum(count, BP)
    sums = tl.where(p < count, values - pivot[:, None], 0.0)
    squares = sums * sums
    for start in range(BP, count, BP):
        inside = in_channels & (start + p < count)
        values = tl.load(tile + tl.cast(start, INDEX) * x_pixel, inside).to(tl.float32)
        deviations = tl.where(inside, values - pivot[:, None], 0.0)
        sums += deviations
        squares += deviations * deviations
    total = tl.sum(sums, 1)
    at = moments + 2 * ((n * channels + c) * splits + split)
    tl.store(at, pivot + total / count, c < channels)
    tl.store(at + 1, tl.sum(squares, 1) - total * total / count, c < channels)


@triton.jit
def _channel_moments(
    x, moments,
    channels, pixels, x_batch, x_channel, x_pixel, share, splits, in_vectors,
    PLANAR: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The mean and the sum of squared deviations of each channel, over one share of its pixels."""
    if not PLANAR:
        _share_moments(x, moments, channels, pixels, x_batch, x_channel, x_pixel, share, splits, BC, BP, INDEX)
    elif in_vectors:
        pixels, x_batch, x_channel = whole(pixels, VECTOR), whole(x_batch, VECTOR), whole(x_channel, VECTOR)
        _share_moments(x, moments, channels, pixels, x_batch, x_channel, x_pixel, share, splits, BC, BP, INDEX)
    else:  # in shorter steps, or this path's registers would halve the other's occupancy
        _share_moments(x, moments, channels, pixels, x_batch, x_channel, x_pixel, share, splits, BC, BP // 2, INDEX)


@triton.jit
def _group_statistics(
    moments, mean, rstd,
    parts, splits, share, pixels, group_elements, eps,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Join the moments of one group's channels and shares."""
    group = tl.program_id(0).to(INDEX)
    moments += 2 * group * parts
    pivot = tl.load(moments)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, parts, BLOCK):
        part = start + tl.arange(0, BLOCK)
        counts = tl.minimum(share, pixels - part % splits * share)
        sums += (tl.load(moments + 2 * part, part < parts, pivot) - pivot) * counts
    center = pivot + tl.sum(sums) / group_elements
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, parts, BLOCK):
        part = start + tl.arange(0, BLOCK)
        counts = tl.minimum(share, pixels - part % splits * share)
        offsets = tl.load(moments + 2 * part, part < parts, center) - center
        squares += tl.load(moments + 2 * part + 1, part < parts, 0.0) + offsets * offsets * counts
    tl.store(mean + group, center)
    tl.store(rstd + group, tl.rsqrt(tl.sum(squares) / group_elements + eps))


def refusal(x: TensorSpec, *parameters: TensorSpec | None) -> str | None:
    if as_planes(x) is None:
        return "the input has gaps between its spatial dimensions"
    return None if all(map(is_vector, parameters)) else "a parameter is not a dense vector"


def nearby_schedules(chip: Chip) -> list[Schedule]:
    return [Schedule((elements,)) for elements in channelwise.TILE_ELEMENTS[chip.family]]


def schedules(chip: Chip, x: TensorSpec) -> list[Schedule]:
    small, large = nearby_schedules(chip)
    return most_promising(chip, [small, large], 1) if x.numel > chip.cus * large.tile[0] else [small]


def _groups_as_channels(planes: Planes, groups: int) -> Planes:
    """Where a group is one run of memory, it is summed as one plane, which fills a tile even if the image is small."""
    size = planes.channels // groups
    is_one_run = not planes.is_channels_last and planes.channel_stride == planes.pixels * planes.pixel_stride
    if not is_one_run or size * planes.pixels >= 2**31:  # positions in a plane have 32 bits
        return planes
    return planes._replace(channels=groups, pixels=size * planes.pixels, channel_stride=size * planes.channel_stride)


class GroupNorm:
    silu = False

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, groups, weight, bias, eps = specs
        planes, (elements,) = _groups_as_channels(planes_of(x), groups), schedule.tile
        last = planes.is_channels_last
        tile_channels, tile_pixels = (
            channelwise.tiling(chip, elements // 2, planes, planes).tile if last else (1, elements // 2)
        )
        tiles = planes.batch * cdiv(planes.channels, tile_channels)
        per_cu = _PROGRAMS_PER_CU_IN_CHANNELS_LAST if last else _PROGRAMS_PER_CU
        splits, share = chip.split(tiles, planes.pixels, max(16, 2 * tile_pixels), per_cu)
        moments, stats = scratch(planes.batch, planes.channels, splits, 2), scratch(planes.batch, groups)
        self._moments = prepare(
            _channel_moments, chip, streaming(chip, 16, tile_channels, tile_pixels), [tiles * splits], [x, moments],
            channels=planes.channels, share=share, **free(pixels=planes.pixels, splits=splits),
            **channelwise.strides("x", planes), in_vectors=channelwise.planes_in_vectors(planes),
            PLANAR=not last, BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip
        group_size = planes.channels // groups
        block = 1024 if last else 256  # in channels-last, each of a group's channels has moments of its own
        self._statistics = prepare(
            _group_statistics, chip, streaming(chip, 8, block), [stats.numel], [moments, stats, stats],
            **free(parts=group_size * splits, splits=splits, share=share, pixels=planes.pixels),
            group_elements=float(group_size * planes.pixels), eps=eps, BLOCK=block,
        )  # fmt: skip
        self._normalise = channelwise.launch(
            chip, x, result, stats=(stats, stats), weight=weight, bias=bias, elements=elements, silu=self.silu
        )
        self._new_moments, self._new_stats, self._new = (allocator(s, chip.device) for s in (moments, stats, result))

    def __call__(self, *args: Any) -> Tensor:
        return self.with_statistics(*args)[0]

    def with_statistics(
        self, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and each group's mean and reciprocal deviation in fp32."""
        moments, mean, rstd, out = self._new_moments(), self._new_stats(), self._new_stats(), self._new()
        self._moments(x, moments)
        self._statistics(moments, mean, rstd)
        self._normalise(x, mean, rstd, weight, bias, out)
        return out, mean, rstd


class GroupNormSilu(GroupNorm):
    silu = True


class BatchNorm:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, mean, variance, weight, bias, _, _, eps = specs
        self._normalise = channelwise.launch(
            chip, x, result, stats=(mean, variance), weight=weight, bias=bias, eps=eps, elements=schedule.tile[0]
        )
        self._new = allocator(result, chip.device)

    def __call__(self, *args: Any) -> Tensor:
        out = self._new()
        self._normalise(*args[:5], out)
        return out
