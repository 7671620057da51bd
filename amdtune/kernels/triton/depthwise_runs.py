"""Depthwise convolution of planes with a small filter, a run of pixels to a lane."""

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton.conv_call import Conv
from amdtune.kernels.triton.launch import VECTOR, Schedule, free, prepare, whole
from amdtune.kernels.triton.positions import divide
from amdtune.kernels.triton.runs import has_runs, load_window, store_run
from amdtune.kernels.views import allocator, as_3d, itemsize, planes_of
from amdtune.ops.spec import TensorSpec

_MOST_TAPS = 9


@triton.jit
def _depthwise_runs(
    x, weight, bias, out, count, filters, multiplier, height, runs, x_batch, x_channel, x_height, w_filter, w_tap,
    KERNEL: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A lane makes LINES runs, one below the other. `runs` is the number in a line."""
    m = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)[:, None]
    band, run = divide(m, runs)
    plane, band = divide(band, tl.cdiv(height, LINES))
    image, n = divide(plane, filters)
    top, w, wanted = band * LINES, run * RUN, m < count
    x += image * whole(x_batch, VECTOR) + n // multiplier * whole(x_channel, VECTOR) + w
    start = tl.zeros([BLOCK, 1], tl.float32) if bias is None else tl.load(bias + n).to(tl.float32)
    TAPS: tl.constexpr = KERNEL[1] * KERNEL[2]  # Triton 3.5 takes no plain int for a static range
    taps, windows = (), ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + n * w_filter + tap * w_tap).to(tl.float32),)  # type: ignore[assignment]
    for down in tl.static_range(LINES + KERNEL[1] - 1):
        h = top + (down - KERNEL[1] // 2)
        first, inside = x + h * whole(x_height, VECTOR), wanted & (h >= 0) & (h < height)
        windows += (load_window(first, w, runs * RUN, 1, inside, RUN, KERNEL[2] // 2),)  # type: ignore[assignment]
    for line in tl.static_range(LINES):
        totals = ()
        for pixel in tl.static_range(RUN):
            total = start
            for tap in tl.static_range(TAPS):
                total += taps[tap] * windows[line + tap // KERNEL[2]][pixel + tap % KERNEL[2]]
            totals += (total,)  # type: ignore[assignment]
        store_run(out + ((plane * height + top + line) * runs + run) * RUN, totals, wanted & (top + line < height))


def refusal(conv: Conv) -> str | None:
    kernel = conv.weight.shape[2:]
    is_centred = all(side == 2 * pad + 1 for side, pad in zip(kernel, conv.padding, strict=True))
    if not (conv.is_depthwise and is_centred and len(kernel) < 3 and max(*conv.stride, *conv.dilation) == 1):
        return "it is for depthwise convolutions in one or two dimensions that keep the size"
    if conv.weight.numel > _MOST_TAPS * conv.weight.shape[0]:
        return f"the filter has over {_MOST_TAPS} taps"
    return conv.refusal() or (None if has_runs(conv.x) else "the lines are not made of whole vectors")


def schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    """Tiles are lanes x lines."""
    return [Schedule((4 * chip.wave_size, 1 if conv.x.ndim == 3 else 4))]


class DepthwiseRuns:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, conv: Conv) -> None:
        x, planes, (block, lines) = conv.x, planes_of(conv.weight), schedule.tile
        out, run = TensorSpec.contiguous(result.shape, result.dtype), 16 // itemsize(x)
        _, height, width = as_3d(x.shape[2:], 1)
        count = x.shape[0] * planes.batch * cdiv(height, lines) * width // run
        self._launch = prepare(
            _depthwise_runs, chip, schedule, [cdiv(count, block)], [x, conv.weight, conv.bias, out],
            **free(count=count, height=height, runs=width // run), filters=planes.batch,
            **free(x_batch=x.strides[0], x_channel=x.strides[1], x_height=x.strides[-2]),
            multiplier=planes.batch // conv.groups, w_filter=planes.batch_stride, w_tap=planes.pixel_stride,
            KERNEL=as_3d(conv.weight.shape[2:], 1), RUN=run, BLOCK=block, LINES=lines,
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, weight, bias, out)
        return out
