"""A run: neighbouring pixels of a line that one lane loads as a vector, and holds as a tuple of tiles.

A kernel that reads each pixel's neighbours in a plane would otherwise load them one by one.
"""

import triton
import triton.language as tl

from amdtune.kernels.triton.launch import in_vectors
from amdtune.ops.spec import TensorSpec


def has_runs(x: TensorSpec) -> bool:
    """Whether each line is made of whole vectors."""
    steps = [step for step, size in zip(x.strides[:-1], x.shape[:-1], strict=True) if size > 1]
    return x.strides[-1] == 1 and bool(in_vectors(x.shape[-1], *steps))


@triton.jit
def load_window(first, w, width, x_width, inside, RUN: tl.constexpr, REACH: tl.constexpr):
    """The run that starts at position `w`, and REACH pixels on either side. Beyond the line, those are zeros."""
    window = ()
    for back in tl.static_range(REACH, 0, -1):
        window += (tl.load(first - back * x_width, inside & (w >= back), 0.0).to(tl.float32),)  # type: ignore[assignment]
    if RUN == 1:
        window += (tl.load(first, inside, 0.0).to(tl.float32),)  # type: ignore[assignment]
    else:
        place = tl.arange(0, RUN)[None, None, :]
        bits = tl.load(first[:, :, None] + place, inside[:, :, None], 0.0).to(tl.float32).to(tl.int32, bitcast=True)
        for each in tl.static_range(RUN):  # as integers, so that the compiler may drop the zeros
            window += (tl.sum(tl.where(place == each, bits, 0), 2).to(tl.float32, bitcast=True),)  # type: ignore[assignment]
    for forth in tl.static_range(RUN, RUN + REACH):
        window += (tl.load(first + forth * x_width, inside & (w + forth < width), 0.0).to(tl.float32),)  # type: ignore[assignment]
    return window


@triton.jit
def store_run(first, values, inside):
    place, run = tl.arange(0, len(values))[None, None, :], values[0][:, :, None]
    for each in tl.static_range(1, len(values)):
        run = tl.where(place == each, values[each][:, :, None], run)
    tl.store(first[:, :, None] + place, run.to(first.dtype.element_ty), inside[:, :, None])
