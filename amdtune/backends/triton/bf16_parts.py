"""An fp32 convolution on the bf16 matrix units, which can be over six times as fast as the chip's fp32 arithmetic.

Three bf16 numbers hold all the bits of an fp32 one. Triton sums the six products of such parts that fp32 would not
round away, so the result is as exact as stock's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from amdtune import _private
from amdtune.backends.triton.offer import Offer, reduced_fp32
from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import conv, tiles
from amdtune.kernels.triton.conv_call import Conv
from amdtune.kernels.triton.launch import Schedule

_FEWEST = 16  # channels and filters. With fewer, memory sets the pace


def _refusal(*specs: Any) -> str | None:
    call = Conv(*specs)
    if call.x.dtype != "float32" or min(call.weight.shape[:2]) < _FEWEST:
        return "it is for fp32, with many channels and filters"
    if _private.triton_version() < (3, 6) or _private.is_interpreted(tiles.never_empty):
        return "it needs the compiler of Triton 3.6 or later"
    return conv.refusal(call)


def _schedules(of: Callable[[Chip, Conv], list[Schedule]], chip: Chip, *specs: Any) -> list[Schedule]:
    has_tf32_instead = chip.has_tf32 and reduced_fp32(specs[0], "conv")
    return [] if chip.multiplier == "vector" or has_tf32_instead else of(chip, Conv(*specs))


OFFER = Offer(
    "bf16x6_implicit_gemm",
    [conv],
    _refusal,
    partial(_schedules, conv.schedules),
    lambda chip, schedule, result, *specs: conv.ImplicitGemm(chip, schedule, result, Conv(*specs), "bf16x6"),
    partial(_schedules, conv.nearby_schedules),
)
