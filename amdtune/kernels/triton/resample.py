"""Padding and nearest-pixel upsampling of images and videos, in either layout."""

import ctypes
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.channelwise import image_strides
from amdtune.kernels.triton.launch import VECTOR, Free, Schedule, free, in_vectors, prepare, streaming, whole
from amdtune.kernels.views import allocator, as_3d, channels_last
from amdtune.ops.spec import TensorSpec

_TILE_ELEMENTS = {"cdna": 4096, "rdna": 2048, "nvidia": 2048}
_OUTER = ("batch", "channel", "depth")
_PLANES_PER_TILE = 4  # they share the arithmetic of positions, which is otherwise the bottleneck


@triton.jit
def _source(position, before, size, MODE: tl.constexpr):
    """The nearest position in the input, or the mirrored one, and whether it lies inside."""
    at = position - before
    if MODE == "reflect":
        at = tl.minimum(tl.abs(at), 2 * (size - 1) - at)
    return tl.minimum(tl.maximum(at, 0), size - 1), (at >= 0) & (at < size)


@triton.jit
def _filled(values, inside, fill, MODE: tl.constexpr):
    if MODE == "constant":
        values = tl.where(inside, values.to(tl.float32), fill).to(values.dtype)
    return values


@triton.jit
def quotient(n, multiplier, shift):
    """By the divisor that `reciprocal` was given. A real division by a variable would be the bottleneck."""
    n = n.to(tl.uint32)
    return ((tl.umulhi(n, multiplier.to(tl.uint32)) + n) >> shift.to(tl.uint32)).to(tl.int32)


def reciprocal(divisor: int) -> dict[str, Any]:
    shift = (divisor - 1).bit_length()
    multiplier = (2**shift - divisor) * 2**32 // divisor + 1
    return free(multiplier=ctypes.c_int32(multiplier).value, shift=shift)


@triton.jit
def _resample(
    x, out,
    channels, depth, height, width, out_depth, row_length, multiplier, shift, area, front, top, left,
    x_batch, x_channel, x_depth, x_height, x_width, fill, copies_frames,
    DEEPER: tl.constexpr, HIGHER: tl.constexpr, WIDER: tl.constexpr,
    MODE: tl.constexpr, CHANNELS_LAST: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One tile of one frame. Positions count the pixels of the result before each is repeated HIGHER x WIDER times."""
    program = tl.program_id(0).to(INDEX)
    pixel_tiles, channel_tiles = tl.cdiv(area, BP), tl.cdiv(channels, BC)
    p = (program % pixel_tiles).to(tl.int32) * BP + tl.arange(0, BP)[:, None]  # a gather's lanes go along it
    frame, plane = program // pixel_tiles % out_depth, program // pixel_tiles // out_depth
    n, c = plane // channel_tiles, plane % channel_tiles * BC + tl.arange(0, BC)[None, :]
    d, in_depth = _source(frame // DEEPER, front, depth, MODE)
    if not CHANNELS_LAST and HIGHER * WIDER == 1 and copies_frames:
        area = whole(area, VECTOR)
        in_frame = (p < area) & (c < channels)
        first = n * whole(x_batch, VECTOR) + d * whole(x_depth, VECTOR) + c * whole(x_channel, VECTOR)
        copied = _filled(tl.load(x + first + p, in_frame), in_depth, fill, MODE)
        tl.store(out + ((n * channels + c) * out_depth + frame) * area + p, copied, in_frame)
    else:
        row = quotient(p, multiplier, shift)
        h, in_height = _source(row, top, height, MODE)
        w, in_width = _source(p - row * row_length, left, width, MODE)
        inside = (p < area) & (c < channels)
        source = x + n * x_batch + d * x_depth + c * x_channel + (h.to(INDEX) * x_height + w.to(INDEX) * x_width)
        values = tl.load(source[:, :, None], inside[:, :, None])  # in two dimensions, it would get the copy's lanes
        values = _filled(values, (in_depth & in_height & in_width)[:, :, None], fill, MODE)
        repeat = tl.arange(0, WIDER)[None, None, :]
        for line in tl.static_range(HIGHER):
            pixel = p + (row * (HIGHER - 1) + line) * row_length
            if CHANNELS_LAST:
                run = (n * out_depth + frame) * area * HIGHER + pixel
                at = (run[:, :, None] * WIDER + repeat) * channels + c[:, :, None]
            else:
                run = ((n * channels + c) * out_depth + frame) * area * HIGHER + pixel
                at = run[:, :, None] * WIDER + repeat
            tl.store(out + at, values, inside[:, :, None])


def schedules(chip: Chip) -> list[Schedule]:
    return [Schedule((_TILE_ELEMENTS[chip.family],))]


class Resample:
    def __init__(
        self,
        chip: Chip,
        schedule: Schedule,
        result: TensorSpec,
        x: TensorSpec,
        before: Sequence[int] = (),
        factors: Sequence[int] = (),
        mode: str = "replicate",
        fill: float | None = None,
    ) -> None:
        batch, channels = x.shape[:2]
        last = channels > 1 and result.strides[1] == 1
        out = channels_last(result) if last else TensorSpec.contiguous(result.shape, result.dtype)
        size, out_size = as_3d(x.shape[2:], 1), as_3d(out.shape[2:], 1)
        (_, higher, wider), (elements,) = as_3d(factors, 1), schedule.tile
        row_length = out_size[2] // wider
        area, strides = out_size[1] // higher * row_length, image_strides(x)
        keeps_frames = size[1:] == out_size[1:] and (strides["x_height"], strides["x_width"]) == (size[2], 1)
        tile_channels = _PLANES_PER_TILE
        if last or (channels > 1 and x.strides[1] == 1):
            tile_channels = min(next_power_of_2(channels), max(32, channels & -channels), 128)
        tile_pixels = elements // tile_channels // min(wider, 2)
        self._launch = prepare(
            _resample, chip, streaming(chip, 16, elements),
            [batch * cdiv(channels, tile_channels) * out_size[0] * cdiv(area, tile_pixels)], [x, out],
            channels=channels, **strides, **reciprocal(row_length),
            copies_frames=Free(keeps_frames and in_vectors(area, *(strides[f"x_{dim}"] for dim in _OUTER))),
            **free(out_depth=out_size[0], row_length=row_length, area=area),
            **free(**dict(zip(("depth", "height", "width"), size, strict=True))),
            **free(**dict(zip(("front", "top", "left"), as_3d(before, 0), strict=True))),
            **dict(zip(("DEEPER", "HIGHER", "WIDER"), as_3d(factors, 1), strict=True)),
            fill=fill or 0.0, MODE=mode, CHANNELS_LAST=last, BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out


def pad(chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> Resample:
    x, sides, mode, value = specs
    return Resample(chip, schedule, result, x, before=sides[-2::-2], mode=mode, fill=value)


def reflect(chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> Resample:
    return pad(chip, schedule, result, *specs, "reflect", None)


def upsample(chip: Chip, schedule: Schedule, result: TensorSpec, x: TensorSpec, *_: Any) -> Resample:
    factors = [after // before for after, before in zip(result.shape[2:], x.shape[2:], strict=True)]
    return Resample(chip, schedule, result, x, factors=factors)
