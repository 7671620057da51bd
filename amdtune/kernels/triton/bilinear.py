"""Bilinear interpolation, in either layout."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.channelwise import image_strides
from amdtune.kernels.triton.launch import Schedule, free, prepare, streaming
from amdtune.kernels.views import allocator, channels_last
from amdtune.ops import TensorSpec
from amdtune.ops.resample import source_steps

_TILE = 1024
_PLANES_PER_TILE = 4  # they share the arithmetic of positions


@triton.jit
def _neighbours(position, size, step, half):
    """The two input positions around an output's, and the share of the second."""
    source = tl.maximum(step * (position.to(tl.float32) + half) - half, 0.0)
    before = tl.minimum(source.to(tl.int32), size - 1)
    return before, tl.minimum(before + 1, size - 1), tl.minimum(source - before, 1.0)


@triton.jit
def _blend(row, left, right, share, inside):
    return (1.0 - share) * tl.load(row + left, inside).to(tl.float32) + share * tl.load(row + right, inside).to(
        tl.float32
    )


@triton.jit
def _bilinear(
    x, out,
    channels, height, width, out_width, area, x_batch, x_channel, x_height, x_width, step_h, step_w, half,
    CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program, pixel_tiles, channel_tiles = tl.program_id(0), tl.cdiv(area, BP), tl.cdiv(channels, BC)
    p, plane = program % pixel_tiles * BP + tl.arange(0, BP)[None, :], (program // pixel_tiles).to(INDEX)
    n, c = plane // channel_tiles, plane % channel_tiles * BC + tl.arange(0, BC)[:, None]
    top, bottom, lower_share = _neighbours(p // out_width, height, step_h, half)
    left, right, right_share = _neighbours(p % out_width, width, step_w, half)
    inside, left, right = (c < channels) & (p < area), left.to(INDEX) * x_width, right.to(INDEX) * x_width
    x += n * x_batch + c * x_channel
    upper = _blend(x + top.to(INDEX) * x_height, left, right, right_share, inside)
    lower = _blend(x + bottom.to(INDEX) * x_height, left, right, right_share, inside)
    at = (n * area + p) * channels + c if CHANNELS_LAST else (n * channels + c) * area + p
    tl.store(out + at, ((1.0 - lower_share) * upper + lower_share * lower).to(out.dtype.element_ty), inside)


def refusal(_: TensorSpec, size: tuple[int, int], *__: Any) -> str | None:
    return None if size[0] * size[1] < 2**30 else "a plane is too large for 32-bit positions"


def schedules(chip: Chip, x: TensorSpec, *_: Any) -> list[Schedule]:
    channels = min(next_power_of_2(x.shape[1]), 64 if x.strides[1] == 1 else _PLANES_PER_TILE)
    return [streaming(chip, 8, channels, _TILE // channels)]


class Bilinear:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, (out_height, out_width), align_corners = specs[:3]
        (batch, channels, height, width), (tile_channels, tile_pixels) = x.shape, schedule.tile
        last, area = channels > 1 and result.strides[1] == 1, out_height * out_width
        out = channels_last(result) if last else TensorSpec.contiguous(result.shape, result.dtype)
        step_h, step_w = source_steps(*specs)
        self._launch = prepare(
            _bilinear, chip, schedule, [batch * cdiv(channels, tile_channels) * cdiv(area, tile_pixels)], [x, out],
            channels=channels, **free(height=height, width=width, out_width=out_width, area=area), **image_strides(x),
            step_h=step_h, step_w=step_w, half=0.0 if align_corners else 0.5,
            CHANNELS_LAST=last, BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out
