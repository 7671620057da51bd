"""Padding and nearest-pixel upsampling of images and videos, from any layout into either."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.hip import runtime
from amdtune.kernels.hip.plans import widest_vector
from amdtune.kernels.hip.runtime import C_TYPES, MOST_BLOCKS_ALONG_Y, MOST_THREADS, Program
from amdtune.kernels.views import allocator, as_3d, broadcast_strides, channels_last, planes_of
from amdtune.ops.spec import TensorSpec

_THREADS = 256
_WIDEST = 16  # vectors of one pixel's channels that are moved side by side
_STEPS = 16  # for a thread. They share the arithmetic of positions


def refusal(result_shape: Sequence[int]) -> str | None:
    batch, channels, *size = result_shape
    too_large = (batch * math.prod(size) + _THREADS) * _WIDEST >= MOST_THREADS or channels > MOST_BLOCKS_ALONG_Y
    return "it is too large for one grid" if too_large else None


class Resample:
    def __init__(
        self,
        chip: Chip,
        result: TensorSpec,
        x: TensorSpec,
        before: Sequence[int] = (),
        doublings: Sequence[int] = (),
        fill: float | None = None,
    ) -> None:
        """With no `fill`, the edge is replicated."""
        channels, (x_image, x_channel, *x_strides) = x.shape[1], broadcast_strides(x, x.ndim)
        last = channels > 1 and result.strides[1] == 1
        out = channels_last(result) if last else TensorSpec.contiguous(result.shape, result.dtype)
        vector = widest_vector(x, None, channels, x_image, *x_strides) if last and x_channel == 1 else 1
        across = min(next_power_of_2(channels // vector), _WIDEST) if last else 1
        pixels, share = out.numel // channels, across * vector * _STEPS
        axes = zip(as_3d(x.shape[2:], 1), as_3d(out.shape[2:], 1), as_3d(before, 0), as_3d(doublings, 0), strict=True)
        self._launch = runtime.Launch(
            chip, "resample", Program.of("resample.hip", threads=_THREADS, T=C_TYPES[x.dtype], VECTOR=vector),
            (cdiv(pixels * across, _THREADS), cdiv(channels, share)), 2,
            (pixels, channels, across, share, fill is None, *(field for axis in axes for field in axis)),
            float(fill or 0), x_image, x_channel, *as_3d(x_strides, 0), *planes_of(out)[3:],
        )  # fmt: skip
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out


def pad(chip: Chip, result: TensorSpec, *specs: Any) -> Resample:
    x, sides, mode, value = specs
    return Resample(chip, result, x, before=sides[-2::-2], fill=None if mode == "replicate" else value or 0.0)


def upsample(chip: Chip, result: TensorSpec, x: TensorSpec, *_: Any) -> Resample:
    sides = zip(result.shape[2:], x.shape[2:], strict=True)
    return Resample(chip, result, x, doublings=[(after // before).bit_length() - 1 for after, before in sides])
