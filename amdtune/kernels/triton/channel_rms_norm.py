"""RMS norm over the channels of each pixel, with SiLU, in either layout. Each element is read once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.channelwise import fast_silu
from amdtune.kernels.triton.launch import VECTOR, Free, Schedule, prepare, streaming, whole
from amdtune.kernels.views import allocator, as_planes, is_vector, planes_of
from amdtune.ops.spec import TensorSpec

_MOST_CHANNELS = 1024


@triton.jit
def _pixels(
    x, weight, bias, out, n, first, channels, pixels, x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel,
    gain, eps, X_LAST: tl.constexpr, OUT_LAST: tl.constexpr,
    PARTS: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """The channels come in PARTS, so that 96 of them fill their tiles. Planes start and end at multiples of UNIT."""
    if not X_LAST:
        x_batch, x_channel = whole(x_batch, UNIT), whole(x_channel, UNIT)
    if not OUT_LAST:
        out_batch, out_channel = whole(out_batch, UNIT), whole(out_channel, UNIT)
    lane, p = tl.arange(0, BC).to(n.dtype)[:, None], first + tl.arange(0, BP)[None, :]
    in_plane, parts, squares = p < whole(pixels, UNIT), (), tl.zeros([BC, BP], tl.float32)
    for part in tl.static_range(PARTS):
        c = part * BC + lane
        values = tl.load(x + n * x_batch + c * x_channel + p * x_pixel, in_plane & (c < channels), 0.0)
        parts += (values,)  # type: ignore[assignment]
        squares += values.to(tl.float32) * values.to(tl.float32)
    total = tl.sum(squares, 0)[None, :]
    scale = gain * tl.where(total < eps * eps, 1.0 / eps, tl.rsqrt(total))  # `maximum` would drop a NaN
    for part in tl.static_range(PARTS):
        c = part * BC + lane
        y = parts[part].to(tl.float32) * scale
        if weight is not None:
            y *= tl.load(weight + c, c < channels).to(tl.float32)
        if bias is not None:
            y += tl.load(bias + c, c < channels).to(tl.float32)
        at = n * out_batch + c * out_channel + p * out_pixel
        tl.store(out + at, fast_silu(y).to(out.dtype.element_ty), in_plane & (c < channels))


@triton.jit
def _channel_rms_norm(
    x, weight, bias, out,
    channels, pixels, x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, gain, eps, in_vectors,
    X_LAST: tl.constexpr, OUT_LAST: tl.constexpr,
    PARTS: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(pixels, BP)
    n, first = program // tiles, program % tiles * BP
    if (X_LAST and OUT_LAST) or in_vectors == 0:
        _pixels(
            x, weight, bias, out, n, first, channels, pixels, x_batch, x_channel, x_pixel,
            out_batch, out_channel, out_pixel, gain, eps, X_LAST, OUT_LAST, PARTS, BC, BP, 1,
        )  # fmt: skip
    else:
        _pixels(
            x, weight, bias, out, n, first, channels, pixels, x_batch, x_channel, x_pixel,
            out_batch, out_channel, out_pixel, gain, eps, X_LAST, OUT_LAST, PARTS, BC, BP, VECTOR,
        )  # fmt: skip


def refusal(x: TensorSpec, weight: TensorSpec | None, bias: TensorSpec | None, _: float) -> str | None:
    if as_planes(x) is None or not (is_vector(weight) and is_vector(bias)):
        return "the input or a parameter has gaps"
    return None if x.shape[1] <= _MOST_CHANNELS else "a tile cannot hold all the channels"


def schedules(chip: Chip, x: TensorSpec, *_: Any) -> list[Schedule]:
    channels = cdiv(next_power_of_2(x.shape[1]), 4)
    if x.strides[1] == 1:
        return [streaming(chip, 8, channels, max(1, 1024 // channels))]
    return [streaming(chip, 16, channels, max(32, 2048 // channels))]  # a plane's run must fill half a cache line


class ChannelRmsNormSilu:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        (x, weight, bias, eps), (tile_channels, tile_pixels) = specs, schedule.tile
        source, target = planes_of(x), planes_of(result)
        self._launch = prepare(
            _channel_rms_norm, chip, schedule, [source.batch * cdiv(source.pixels, tile_pixels)],
            [x, weight, bias, result], channels=source.channels, pixels=Free(source.pixels),
            **channelwise.strides("x", source), **channelwise.strides("out", target),
            gain=source.channels**0.5, eps=eps, PARTS=cdiv(source.channels, tile_channels),
            in_vectors=channelwise.planes_in_vectors(source, target),
            X_LAST=source.is_channels_last, OUT_LAST=target.is_channels_last, BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip
        self._new = allocator(result, chip.device)

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, _: float) -> Tensor:
        out = self._new()
        self._launch(x, weight, bias, out)
        return out
