"""Our kernels at work on other ops. Stored trials go by name, so rename an offer when its adapter changes."""

import math
from typing import Any

import torch
from torch import Tensor

from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import activation, channel_norm, channelwise, gemm, row_norm, running_statistics
from amdtune.kernels.triton.launch import Schedule
from amdtune.kernels.triton.token_norm import as_image
from amdtune.kernels.views import allocator, channels_last, planes_of, scratch
from amdtune.ops import TensorSpec


def with_scales(product: gemm.Product, beta: float) -> gemm.Product:
    """As `ScaledSum` computes it."""
    addend = product.bias if product.bias is None or beta == 1 else scratch(*product.bias.shape)
    return product._replace(bias=addend, scales=(scratch(), scratch()), fast_accum=True)


class ScaledSum(gemm.Tiled):
    """`addmm`. The kernel has a scale for each operand, as FP8 needs, and each gets the root of alpha."""

    def __call__(self, a: Tensor, b: Tensor, *others: Any) -> Tensor:
        addend, beta, alpha = others
        if addend is not None and beta != 1:
            addend = addend.new_empty(addend.shape, dtype=torch.float32).copy_(addend).mul_(beta)
        root = a.new_full((), math.sqrt(abs(alpha)), dtype=torch.float32)
        return super().__call__(a, b, root if alpha > 0 else -root, root, addend)


class InPlace(activation.Plain):
    """Each lane reads an element before it writes it."""

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        self._launch(x, x)
        return x


class InstanceNorm(channel_norm.GroupNorm):
    """Each channel is a group."""

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, x: TensorSpec, *others: Any) -> None:
        super().__init__(chip, schedule, result, x, x.shape[1], *others)

    def __call__(self, *args: Any) -> Tensor:
        return super().__call__(args[0], args[0].shape[1], *args[1:])


def _channels_as_groups(x: TensorSpec) -> tuple[TensorSpec, int]:
    """A view in which each group is one channel of the whole batch, and the number of groups in a sample of it."""
    batch, channels, pixels, batch_stride, channel_stride, pixel_stride = planes_of(x)
    if channel_stride == 1 and (1 in (batch, pixels) or batch_stride == pixels * pixel_stride):
        strides = 0, 1, batch_stride if pixels == 1 else pixel_stride
        return TensorSpec((1, channels, batch * pixels), strides, x.dtype, x.offset), channels
    return TensorSpec((channels, batch, pixels), (channel_stride, batch_stride, pixel_stride), x.dtype, x.offset), 1


class BatchNormTraining(channel_norm.GroupNorm):
    """Group norm's statistics, and then batch norm as in inference."""

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, running_mean, running_var, weight, bias, momentum, eps = specs
        view, groups = _channels_as_groups(x)
        super().__init__(chip, schedule, view, view, groups, None, None, eps)
        stats = scratch(x.shape[1])
        self._normalise = channelwise.launch(
            chip, x, result, stats=(stats, stats), weight=weight, bias=bias, eps=0.0, elements=schedule.tile[0]
        )
        self._new = allocator(result, chip.device)
        self._update = running_statistics.launch(chip, x, running_mean, running_var, momentum, eps)

    def with_statistics(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, running_mean, running_var, weight, bias = args[:5]
        moments, (mean, rstd, spread) = self._new_moments(), (self._new_stats().view(-1) for _ in range(3))
        self._moments(x, moments)
        self._statistics(moments, mean, rstd)
        out = self._new()  # before anything changes: if memory runs out, stock runs in its place
        self._update(mean, rstd, spread, running_mean, running_var)
        self._normalise(x, mean, spread, weight, bias, out)
        return out, mean, rstd


class PermutedLayerNorm(row_norm.LayerNorm):
    """On an image that is seen as tokens. Stock makes the rows dense too, but with a general copy."""

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, x: TensorSpec, *others: Any) -> None:
        super().__init__(chip, schedule, result, TensorSpec.contiguous(x.shape, x.dtype), *others)
        self._dense = channelwise.relayout(chip, as_image(x), channels_last(as_image(x)), is_weight=False)

    def __call__(self, x: Tensor, *others: Any) -> Tensor:
        return super().__call__(self._dense(x), *others)

    def with_statistics(self, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        return super().with_statistics(self._dense(x), *others)
