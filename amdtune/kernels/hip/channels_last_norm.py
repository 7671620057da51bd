"""Group norm of a channels-last tensor, into either layout."""

import math
from typing import Any

from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.hip import runtime
from amdtune.kernels.hip.plans import widest_vector
from amdtune.kernels.hip.runtime import C_TYPES, MOST_BLOCKS, MOST_BLOCKS_ALONG_Y, Program
from amdtune.kernels.views import allocator, channels_last, is_contiguous, is_vector, same_strides, scratch
from amdtune.ops.spec import TensorSpec

_THREADS = 256
_WIDEST = 32  # vectors of channels in a block
_WIDEST_INTO_PLANES = 4  # so that a wave writes one run of pixels
_BLOCKS_PER_CU, _WRITING_BLOCKS_PER_CU = 4, 32
_LEAST_STEPS = 8  # for a thread, to repay its preparations


def refusal(*specs: Any) -> str | None:
    x, groups, weight, bias, _ = specs
    if is_contiguous(x) or not same_strides(x, channels_last(x)):
        return "the input is not channels-last"
    if not (is_vector(weight) and is_vector(bias)) or (weight and bias and weight.dtype != bias.dtype):
        return "the weight and the bias are not dense vectors of one dtype"
    batch, channels, *size = x.shape
    too_large = batch * groups >= MOST_BLOCKS or math.prod(size) > 2**29 or channels > MOST_BLOCKS_ALONG_Y
    return "it is too large for one grid" if too_large else None


class GroupNorm:
    def __init__(self, chip: Chip, result: TensorSpec, *specs: Any) -> None:
        x, groups, weight, bias, eps = specs
        batch, channels = x.shape[:2]
        pixels, width, vector = x.numel // (batch * channels), channels // groups, widest_vector(x, None, channels)
        planar = not same_strides(result, x)
        program = Program.of(
            "channels_last_norm.hip", threads=_THREADS, T=C_TYPES[x.dtype], W=C_TYPES[(weight or bias or x).dtype],
            VECTOR=vector, PLANAR=int(planar),
        )  # fmt: skip

        def divide(widest: int, per_cu: int) -> tuple[tuple[int, int], tuple[int, ...]]:
            """A grid, and its `Image`."""
            tiles = cdiv(channels // vector, widest)
            across = cdiv(channels // vector, tiles)
            shares, share = chip.split(batch * tiles, pixels, _THREADS // across * _LEAST_STEPS, per_cu)
            return (batch * shares, tiles), (channels, pixels, across, share, shares)

        grid, image = divide(_WIDEST, _BLOCKS_PER_CU)
        self._moments = runtime.Launch(chip, "channel_moments", program, grid, 2, image)
        self._statistics = runtime.Launch(chip, "group_statistics", program, (batch * groups, 1), 3, image, width, eps)
        self._new_moments = allocator(scratch(grid[0], channels, 2), chip.device)
        grid, image = divide(_WIDEST_INTO_PLANES if planar else _WIDEST, _WRITING_BLOCKS_PER_CU)
        self._normalise = runtime.Launch(chip, "normalise", program, grid, 6, image, width)
        self._new_statistic = allocator(scratch(batch, groups), chip.device)
        self._new = allocator(TensorSpec.contiguous(x.shape, x.dtype) if planar else result, chip.device)

    def __call__(self, *args: Any) -> Tensor:
        return self.with_statistics(*args)[0]

    def with_statistics(
        self, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and each group's mean and reciprocal deviation in fp32."""
        moments, means, rstds, out = self._new_moments(), self._new_statistic(), self._new_statistic(), self._new()
        self._moments(x, moments)
        self._statistics(moments, means, rstds)
        self._normalise(x, means, rstds, weight, bias, out)
        return out, means, rstds
