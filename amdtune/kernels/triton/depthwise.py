"""Depthwise convolution in one to three dimensions, in either layout."""

import math

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.conv_call import Conv, staged, staging
from amdtune.kernels.triton.launch import Schedule, free, most_promising, prepare
from amdtune.kernels.triton.positions import free_3d, position
from amdtune.kernels.views import allocator, as_3d, planes_of
from amdtune.ops.spec import TensorSpec

_UNROLLED = 9  # taps
_CHANNELS_A_LANE = 4


@triton.jit
def _add_column(
    totals, source, taps, inside, top, height, x_height, w_line, in_filters,
    SIDE: tl.constexpr, GAP: tl.constexpr, STEP: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One column of the filter. Each input pixel is loaded once, and added to every line that it belongs to."""
    for down in tl.static_range((LINES - 1) * STEP + (SIDE - 1) * GAP + 1):
        in_image = inside & ((top + down).to(tl.uint32) < height)  # as unsigned, a negative position is a large one
        values = tl.load(source + tl.cast(down, INDEX) * x_height, in_image, 0.0).to(tl.float32)
        sums = ()
        for line in tl.static_range(LINES):
            total = totals[line]
            if down >= line * STEP and (down - line * STEP) % GAP == 0 and (down - line * STEP) // GAP < SIDE:
                total += values * tl.load(taps + (down - line * STEP) // GAP * w_line, in_filters).to(tl.float32)
            sums += (total,)  # type: ignore[assignment]
        totals = sums
    return totals


@triton.jit
def _depthwise(
    x, weight, bias, out,
    columns, filters, multiplier, depth, height, width, out_depth, out_height, out_width, step_d, step_w,
    x_batch, x_channel, x_depth, x_height, x_width, w_filter, w_tap, out_batch, out_channel, out_pixel,
    DIMS: tl.constexpr, KERNEL: tl.constexpr, PADDING: tl.constexpr, GAP: tl.constexpr, STEP_H: tl.constexpr,
    UNROLL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A column is LINES output pixels, one below the other."""
    tiles_n = tl.cdiv(filters, BN)
    m = (tl.program_id(0) // tiles_n).to(INDEX) * BM + tl.arange(0, BM)[None, :]
    n = (tl.program_id(0) % tiles_n).to(INDEX) * BN + tl.arange(0, BN)[:, None]
    image, out_d, band, out_w = position(m, out_depth, tl.cdiv(out_height, LINES), out_width, DIMS)
    top, in_filters = band * LINES * STEP_H - PADDING[1], n < filters
    wanted = (m < columns) & in_filters
    x += image * x_batch + top * x_height + n // multiplier * x_channel
    start = tl.zeros([BN, BM], tl.float32)
    if bias is not None:
        start += tl.load(bias + n, in_filters).to(tl.float32)
    totals = ()
    for _ in tl.static_range(LINES):
        totals += (start,)  # type: ignore[assignment]
    for step in tl.range(0, KERNEL[0] * KERNEL[2], loop_unroll_factor=UNROLL):
        i, k = step // KERNEL[2], step % KERNEL[2]
        d, w = out_d * step_d + i * GAP[0] - PADDING[0], out_w * step_w + k * GAP[2] - PADDING[2]
        inside = wanted & (d.to(tl.uint32) < depth) & (w.to(tl.uint32) < width)
        taps = weight + n * w_filter + (i * KERNEL[1] * KERNEL[2] + k) * w_tap
        totals = _add_column(
            totals, x + (d * x_depth + w * x_width), taps, inside, top, height, x_height, KERNEL[2] * w_tap, in_filters,
            KERNEL[1], GAP[1], STEP_H, LINES, INDEX,
        )  # fmt: skip
    out += image * out_batch + ((out_d * out_height + band * LINES) * out_width + out_w) * out_pixel + n * out_channel
    for line in tl.static_range(LINES):
        in_image = wanted & (band * LINES + line < out_height)
        tl.store(out + line * out_width * out_pixel, totals[line].to(out.dtype.element_ty), in_image)


def schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    """Tiles are columns x filters x lines."""
    if not conv.is_depthwise:
        return []
    filters = min(next_power_of_2(conv.weight.shape[0]), 64 if conv.x.strides[1] == 1 else 1)
    columns = 4 * chip.wave_size * min(filters, _CHANNELS_A_LANE) // filters
    heights = [1] if conv.x.ndim == 3 else [16, 4] if filters == 1 else [8, 4]
    return most_promising(chip, [Schedule((columns, filters, lines)) for lines in heights], 1)


class Depthwise:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, conv: Conv) -> None:
        planes, (tile_m, tile_n, lines) = planes_of(conv.weight), schedule.tile
        filters, size, steps = planes.batch, as_3d(conv.out_size, 1), as_3d(conv.stride, 1)
        strides = 0, planes.batch_stride, planes.pixel_stride
        given = TensorSpec((1, filters, planes.pixels), strides, conv.weight.dtype, conv.weight.offset)
        weight, self._stage = given, None
        if conv.x.strides[1] == 1:  # a lane's channels then get their weights in one load
            weight, self._stage = staged(given), staging(chip, given, is_weight=True)
        columns = math.prod([conv.x.shape[0], size[0], cdiv(size[1], lines), size[2]])
        kernel = as_3d(conv.weight.shape[2:], 1)
        self._launch = prepare(
            _depthwise, chip, schedule, [cdiv(columns, tile_m) * cdiv(filters, tile_n)],
            [conv.x, weight, conv.bias, result], filters=filters, multiplier=filters // conv.groups,
            **free_3d("depth height width", conv.x.shape[2:]), **free_3d("out_depth out_height out_width", size),
            **free(columns=columns, step_d=steps[0], step_w=steps[2]),
            **channelwise.image_strides(conv.x), **channelwise.strides("out", planes_of(result)),
            w_filter=weight.strides[1], w_tap=weight.strides[2], DIMS=len(conv.stride),
            KERNEL=kernel, PADDING=as_3d(conv.padding, 0), GAP=as_3d(conv.dilation, 1), STEP_H=steps[1],
            UNROLL=kernel[0] * kernel[2] if planes.pixels <= _UNROLLED else 1, BM=tile_m, BN=tile_n, LINES=lines,
        )  # fmt: skip
        self._new = allocator(result, chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, self._stage(weight) if self._stage else weight, bias, out)
        return out
