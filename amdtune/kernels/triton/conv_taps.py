"""A convolution with very few filters, such as a VAE's last, in two steps.

Three filters fill a fifth of the narrowest matrix instruction, and each input pixel would be loaded for every tap.
Here each tap of a frame counts as a filter of its own, so a pixel is loaded once. The taps' planes are then shifted
and summed.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton import channelwise, conv
from amdtune.kernels.triton.conv_call import Conv
from amdtune.kernels.triton.launch import Schedule, free, prepare, streaming
from amdtune.kernels.triton.positions import position
from amdtune.kernels.views import allocator, channels_last, planes_of, scratch
from amdtune.ops.spec import TensorSpec

_MOST_PLANES = 36  # they are in fp32, and should not take more memory than the input
_FEWEST_CHANNELS = 64
_BLOCK = 256


@triton.jit
def _sum_taps(
    planes, bias, out, rows, frames, height, width, out_height, out_width, out_batch, out_channel, out_pixel,
    FILTERS: tl.constexpr, KERNEL: tl.constexpr, PADDING: tl.constexpr, GAP: tl.constexpr, REPLICATE: tl.constexpr,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`planes` is [batch, filters, *KERNEL, frames, height, width]."""
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1]
    row = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    image, d, out_h, out_w = position(row, frames, out_height, out_width, 3)
    for n in tl.static_range(FILTERS):
        total = tl.zeros([BLOCK], tl.float32)
        if bias is not None:
            total += tl.load(bias + n).to(tl.float32)
        for tap in tl.static_range(TAPS):
            h, w = out_h + tap // KERNEL[1] * GAP[0] - PADDING[0], out_w + tap % KERNEL[1] * GAP[1] - PADDING[1]
            inside = row < rows
            if REPLICATE:
                h, w = tl.minimum(tl.maximum(h, 0), height - 1), tl.minimum(tl.maximum(w, 0), width - 1)
            else:
                inside &= (h >= 0) & (h < height) & (w >= 0) & (w < width)
            plane = (image * FILTERS + n) * TAPS + tap
            total += tl.load(planes + ((plane * frames + d) * height + h) * width + w, inside, 0.0)
        at = image * out_batch + ((d * out_height + out_h) * out_width + out_w) * out_pixel
        tl.store(out + at + tl.cast(n, INDEX) * out_channel, total.to(out.dtype.element_ty), row < rows)


def _planes(whole: Conv) -> int:
    return whole.weight.shape[0] * math.prod(whole.weight.shape[-2:])


def refusal(whole: Conv) -> str | None:
    filters, channels = whole.weight.shape[:2]
    if whole.x.ndim < 4 or channels < _FEWEST_CHANNELS or not filters < _planes(whole) <= _MOST_PLANES:
        return "it is for few filters with several taps, on an image with many channels"
    if whole.residual or whole.norm[0] or whole.transposed or max(whole.groups, *whole.stride, *whole.factors) > 1:
        return "it has groups, a stride, upsampling, a norm or a residual, or is transposed"
    return whole.refusal()


def inner(whole: Conv) -> Conv:
    """The first step, which convolves only along the frames."""
    shape = _planes(whole), *whole.weight.shape[1:-2], 1, 1
    weight = channels_last(TensorSpec.contiguous(shape, whole.weight.dtype))
    before, after = ((*sides[:-2], 0, 0) for sides in (whole.padding, whole.after))
    return whole._replace(weight=weight, bias=None, padding=before, padding_after=after)


class TapsAsFilters:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, whole: Conv, precision: str) -> None:
        first, (height, width), (out_height, out_width) = inner(whole), whole.x.shape[-2:], whole.out_size[-2:]
        planes = scratch(whole.x.shape[0], _planes(whole), *first.out_size)
        self._multiply = conv.ImplicitGemm(chip, schedule, planes, first, precision)
        self._sum = prepare(
            _sum_taps, chip, streaming(chip, 1, _BLOCK), [cdiv(whole.rows, _BLOCK)], [planes, whole.bias, result],
            **free(rows=whole.rows, frames=math.prod(whole.out_size[:-2]), height=height, width=width),
            **free(out_height=out_height, out_width=out_width), **channelwise.strides("out", planes_of(result)),
            FILTERS=result.shape[1], KERNEL=whole.weight.shape[-2:], PADDING=whole.padding[-2:],
            GAP=whole.dilation[-2:], REPLICATE=whole.padding_mode == "replicate", BLOCK=_BLOCK,
        )  # fmt: skip
        self._new = allocator(result, chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        by_tap = weight.permute(0, -2, -1, *range(2, weight.ndim - 2), 1)  # [filters, *KERNEL, frames, channels]
        out = self._new()
        self._sum(self._multiply(x, by_tap.new_empty(by_tap.shape).copy_(by_tap), None), bias, out)
        return out
