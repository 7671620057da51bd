"""Bilinear interpolation, in either layout."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.channelwise import image_strides
from amdtune.kernels.triton.launch import Schedule, free, prepare, streaming, whole
from amdtune.kernels.triton.positions import divide
from amdtune.kernels.triton.runs import has_runs, load_window, store_run
from amdtune.kernels.views import allocator, channels_last, itemsize
from amdtune.ops import TensorSpec
from amdtune.ops.resample import source_steps

_TILE = 1024
_PLANES_PER_TILE = 4  # they share the arithmetic of positions


@triton.jit
def _source(position, step, half):
    return tl.maximum(step * (position.to(tl.float32) + half) - half, 0.0)


@triton.jit
def _neighbours(position, size, step, half):
    """The two input positions around an output's, and the share of the second."""
    source = _source(position, step, half)
    before = tl.minimum(source.to(tl.int32), size - 1)
    return before, tl.minimum(before + 1, size - 1), tl.minimum(source - before, 1.0)


@triton.jit
def _blend(row, left, right, share, inside):
    return (1.0 - share) * tl.load(row + left, inside).to(tl.float32) + share * tl.load(row + right, inside).to(
        tl.float32
    )


@triton.jit
def _tile(channels, area, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr):
    """A program's image, channels and pixels. In a gather, neighbouring lanes go along the first dimension."""
    program, pixel_tiles, channel_tiles = tl.program_id(0), tl.cdiv(area, BP), tl.cdiv(channels, BC)
    p, plane = program % pixel_tiles * BP + tl.arange(0, BP)[:, None], (program // pixel_tiles).to(INDEX)
    return plane // channel_tiles, plane % channel_tiles * BC + tl.arange(0, BC)[None, :], p


@triton.jit
def _resized(
    x, out, channels, height, width, out_width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half,
    CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    n, c, p = _tile(channels, area, BC, BP, INDEX)
    top, bottom, lower_share = _neighbours(p // out_width, height, step_h, half)
    left, right, right_share = _neighbours(p % out_width, width, step_w, half)
    inside, left, right = (c < channels) & (p < area), left.to(INDEX) * x_width, right.to(INDEX) * x_width
    x += n * x_batch + c * x_channel
    upper = _blend(x + top.to(INDEX) * x_height, left, right, right_share, inside)
    lower = _blend(x + bottom.to(INDEX) * x_height, left, right, right_share, inside)
    at = (n * area + p) * channels + c if CHANNELS_LAST else (n * channels + c) * area + p
    tl.store(out + at, ((1.0 - lower_share) * upper + lower_share * lower).to(out.dtype.element_ty), inside)


@triton.jit
def _shares(position, size, step, half):
    """An input position has two outputs. The previous input's share in the first, and the next one's in the second."""
    forth = tl.where(position < size - 1, _source(2 * position + 1, step, half) - position, 0.0)
    return position - _source(2 * position, step, half), forth


@triton.jit
def _mixed(own, other, share):
    return share * other + (1.0 - share) * own


@triton.jit
def _doubled(
    x, out, channels, height, width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half,
    CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, RUN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each input pixel gives four outputs, which share their loads. A tile is BP runs."""
    n, c, p = _tile(channels, area // RUN, BC, BP, INDEX)
    h, w = divide(p, width // RUN)
    p, w, inside = p * RUN, w * RUN, (c < channels) & (p < area // RUN)
    x += n * whole(x_batch, RUN) + (c * whole(x_channel, RUN) + w.to(INDEX) * x_width)
    level = load_window(x + h.to(INDEX) * whole(x_height, RUN), w, width, x_width, inside, RUN, 1)
    down = _shares(h, height, step_h, half)
    for line in tl.static_range(2):
        beside = tl.minimum(h + 1, height - 1) if line else tl.maximum(h - 1, 0)
        other = load_window(x + beside.to(INDEX) * whole(x_height, RUN), w, width, x_width, inside, RUN, 1)
        mixed, results = (), ()  # type: tuple[Any, ...], tuple[Any, ...]
        for each in tl.static_range(RUN + 2):
            mixed += (_mixed(level[each], other[each], down[line]),)
        for each in tl.static_range(RUN):
            back, forth = _shares(w + each, width, step_w, half)
            results += (_mixed(mixed[each + 1], mixed[each], back), _mixed(mixed[each + 1], mixed[each + 2], forth))
        first = (p + (h + line) * whole(width, RUN)) * 2
        if CHANNELS_LAST:
            for side in tl.static_range(2):
                at = (n * 4 * area + first + side) * channels + c
                tl.store(out + at, results[side].to(out.dtype.element_ty), inside)
        else:
            store_run(out + ((n * channels + c) * 4 * whole(area, RUN) + first), results, inside)


@triton.jit
def _bilinear(
    x, out,
    channels, height, width, out_width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half, doubles,
    in_runs, CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, DOUBLED_BP: tl.constexpr,
    RUN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    if RUN > 1 and in_runs:
        _doubled(
            x, out, channels, height, width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half,
            CHANNELS_LAST, BC, DOUBLED_BP, RUN, INDEX,
        )  # fmt: skip
    elif doubles:
        _doubled(
            x, out, channels, height, width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half,
            CHANNELS_LAST, BC, DOUBLED_BP, 1, INDEX,
        )  # fmt: skip
    else:
        _resized(
            x, out, channels, height, width, out_width, area, x_batch, x_channel, x_height, x_width, step_h, step_w,
            half, CHANNELS_LAST, BC, BP, INDEX,
        )  # fmt: skip


def refusal(_: TensorSpec, size: tuple[int, int], *__: Any) -> str | None:
    return None if size[0] * size[1] < 2**30 else "a plane is too large for 32-bit positions"


def schedules(chip: Chip, x: TensorSpec, *_: Any) -> list[Schedule]:
    channels = min(next_power_of_2(x.shape[1]), 256 if x.strides[1] == 1 else _PLANES_PER_TILE)
    return [streaming(chip, 8, channels, _TILE // channels)]


class Bilinear:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, (out_height, out_width), align_corners = specs[:3]
        (batch, channels, height, width), (tile_channels, tile_pixels) = x.shape, schedule.tile
        last, area = channels > 1 and result.strides[1] == 1, out_height * out_width
        out = channels_last(result) if last else TensorSpec.contiguous(result.shape, result.dtype)
        step_h, step_w = source_steps(*specs)
        doubles = (out_height, out_width) == (2 * height, 2 * width) and not any(specs[3:])
        doubled_pixels = tile_pixels if last else tile_pixels // 2  # a planar tile takes more registers
        run = 8 // itemsize(x) if x.strides[3] == 1 and not last else 1  # doubled, it is the widest store
        in_runs = doubles and has_runs(x)
        area, pixels = (height * width, doubled_pixels * (run if in_runs else 1)) if doubles else (area, tile_pixels)
        self._launch = prepare(
            _bilinear, chip, schedule, [batch * cdiv(channels, tile_channels) * cdiv(area, pixels)], [x, out],
            channels=channels, **free(height=height, width=width, out_width=out_width, area=area), **image_strides(x),
            step_h=step_h, step_w=step_w, half=0.0 if align_corners else 0.5, **free(doubles=doubles, in_runs=in_runs),
            CHANNELS_LAST=last, BC=tile_channels, BP=tile_pixels, DOUBLED_BP=doubled_pixels, RUN=run,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out
