"""A convolution of an upsampled image, as smaller convolutions of the image itself.

Upsampling repeats each pixel, so several taps of a filter meet the same one, and their weights can be summed first.
Which taps do depends on the output pixel's *phase*: its position modulo the factors. Doubled in two dimensions, a
3 x 3 filter becomes four of 2 x 2, with 4/9 of the multiplications.

A transposed convolution upsamples with zeros. Its phases are the same, but only one tap meets each pixel.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton.conv_call import Conv, staged, staging
from amdtune.kernels.triton.launch import prepare, streaming
from amdtune.kernels.triton.positions import digits
from amdtune.kernels.views import allocator, as_3d, channels_last, planes_of
from amdtune.ops.spec import TensorSpec

_BLOCK = 1024


@triton.jit
def first_pixel(phase, PADDING: tl.constexpr, FACTOR: tl.constexpr):
    """The input pixel under the first tap, for the first output pixel of this phase."""
    LIFT: tl.constexpr = PADDING if PADDING > 0 else 0  # Triton's `//` is a floor only from zero up
    return (phase - PADDING + LIFT * FACTOR) // FACTOR - LIFT


@triton.jit
def _meets(step, folded_step, phase, PADDING: tl.constexpr, FACTOR: tl.constexpr, REVERSED: tl.constexpr):
    """Whether a step of the filter belongs to this step of the phase's. REVERSED is the side of a transposed one."""
    pixel = first_pixel(phase, PADDING, FACTOR) + folded_step
    if REVERSED:
        meets = phase - PADDING + REVERSED - FACTOR - step == pixel * FACTOR
    else:
        meets = first_pixel(phase + step, PADDING, FACTOR) == pixel
    return meets


@triton.jit
def _fold(
    weight, out, filters, channels, group_filters, w_group, w_filter, w_channel, w_tap,
    KERNEL: tl.constexpr, FOLDED: tl.constexpr, PADDING: tl.constexpr, FACTOR: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    TAPS: tl.constexpr = FOLDED[0] * FOLDED[1] * FOLDED[2]
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    n, c, phase, folded_tap = at // channels, at % channels, tl.program_id(1) // TAPS, tl.program_id(1) % TAPS
    phase_d, phase_h, phase_w = digits(phase, FACTOR)
    fold_d, fold_h, fold_w = digits(folded_tap, FOLDED)
    weight += n // group_filters * w_group + n % group_filters * w_filter + c * w_channel
    total = tl.zeros([BLOCK], tl.float32)
    for tap in range(KERNEL[0] * KERNEL[1] * KERNEL[2]):
        i, j, k = digits(tap, KERNEL)
        meets = _meets(i, fold_d, phase_d, PADDING[0], FACTOR[0], TRANSPOSED * KERNEL[0])
        meets &= _meets(j, fold_h, phase_h, PADDING[1], FACTOR[1], TRANSPOSED * KERNEL[1])
        if meets & _meets(k, fold_w, phase_w, PADDING[2], FACTOR[2], TRANSPOSED * KERNEL[2]):
            total += tl.load(weight + tap * w_tap, n < filters).to(tl.float32)
    target = out + ((phase * filters + n) * TAPS + folded_tap) * channels + c
    tl.store(target, total.to(out.dtype.element_ty), n < filters)


def refusal(conv: Conv) -> str | None:
    """Another filter would need taps of weight zero, which spread a NaN further than stock does."""
    dims = zip(conv.factors, conv.weight.shape[2:], conv.stride, conv.dilation, strict=True)
    if all(factor == 1 or (step, gap, (taps - 1) % factor) == (1, 1, 0) for factor, taps, step, gap in dims):
        return None
    return "its stride, dilation or filter size does not fit the upsampling"


def folded(conv: Conv) -> TensorSpec:
    """The filters of all phases, one phase after the other."""
    if math.prod(conv.factors) == 1:
        return staged(conv.weight)
    filters, channels, *kernel = conv.weight.shape
    sides = [(taps - 1) // factor + 1 for taps, factor in zip(kernel, conv.factors, strict=True)]
    return channels_last(
        TensorSpec.contiguous((math.prod(conv.factors) * filters, channels, *sides), conv.weight.dtype)
    )


def folding(chip: Chip, conv: Conv) -> Callable[[Tensor], Tensor]:
    given, phases = conv.transposed or conv.weight, math.prod(conv.factors)
    stage = staging(chip, given, is_weight=True)
    if phases == 1 and not conv.transposed:
        return stage
    (filters, channels), source, target = conv.weight.shape[:2], planes_of(staged(given)), folded(conv)
    fold = prepare(
        _fold, chip, streaming(chip, 8, _BLOCK),
        [cdiv(filters * channels, _BLOCK), phases * math.prod(target.shape[2:])], [staged(given), target],
        filters=filters, channels=channels, group_filters=source.batch, w_group=channels * source.channel_stride,
        w_filter=source.batch_stride, w_channel=source.channel_stride, w_tap=source.pixel_stride,
        KERNEL=as_3d(given.shape[2:], 1), FOLDED=as_3d(target.shape[2:], 1), PADDING=as_3d(conv.padding, 0),
        FACTOR=as_3d(conv.factors, 1), TRANSPOSED=int(bool(conv.transposed)), BLOCK=_BLOCK,
    )  # fmt: skip
    new = allocator(target, chip.device)

    def run(weight: Tensor) -> Tensor:
        fold(stage(weight), out := new())
        return out

    return run
