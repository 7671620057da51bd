"""Calls as problems for the binding, and the copies that bring their tensors to and from channels-last."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.candidate import Kernel
from amdtune.backends.ck.binding import DTYPES, Launch, Problem
from amdtune.kernels.views import channels_last, itemsize, same_strides
from amdtune.ops import OPS, TensorSpec

_MOST_BYTES = 2**31 - 1  # of a tensor: CK's buffer offsets are 32-bit


def _why_unaddressable(result_shape: tuple[int, ...], *specs: TensorSpec) -> str | None:
    if max(math.prod(result_shape), *(spec.numel for spec in specs)) * itemsize(specs[0]) > _MOST_BYTES:
        return "a tensor has 2 GiB or more"
    return operands.why_not_alike(*specs) or operands.why_unaligned(*specs)


def _to_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous()


def _conv_problem(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, *options: Any) -> Problem | str:
    stride, padding, dilation, groups = options
    if x.ndim != weight.ndim:
        return "the input has no batch dimension"
    shape = OPS[f"conv{len(stride)}d"].result_shape(x, weight, bias, *options)
    counts = x.shape[0], groups, weight.shape[1], weight.shape[0] // groups
    sizes = x.shape[2:], weight.shape[2:], shape[2:], stride, dilation, padding
    return _why_unaddressable(shape, x, weight) or Problem(DTYPES.index(x.dtype), len(stride), *counts, *sizes)


def _conv_kernel(launch: Launch, result: TensorSpec) -> Kernel:
    batch, filters, *size = result.shape
    stays_last = same_strides(result, channels_last(result))

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        last = x.new_empty((batch, *size, filters))
        launch(_to_last(x), _to_last(weight), None, last)
        out = last.movedim(-1, 1)
        if bias is None:
            return out
        target = out if stays_last else x.new_empty_strided(result.shape, result.strides)  # one pass does both
        return torch.add(out, bias.view(-1, *[1] * len(size)), out=target)

    return conv


def _linear_problem(x: TensorSpec, weight: TensorSpec, _: TensorSpec | None) -> Problem | str:
    """A product is a 1x1 convolution, for which CK has instances that skip all indexing of a window."""
    (filters, channels), rows, ones = weight.shape, (1, math.prod(x.shape[:-1])), (1, 1)
    if weight.strides != (channels, 1):
        return "the weight is not dense"
    problem = Problem(DTYPES.index(x.dtype), 2, 1, 1, channels, filters, rows, ones, rows, ones, ones, (0, 0))
    return _why_unaddressable((*rows, filters), x, weight) or problem


def _linear_kernel(launch: Launch, result: TensorSpec) -> Kernel:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(result.shape)
        launch(x.contiguous(), weight, None, out)
        return operands.add_bias(out, bias)

    return linear


def _norm_problem(
    x: TensorSpec, groups: int, weight: TensorSpec | None, bias: TensorSpec | None, eps: float
) -> Problem | str:
    sizes = x.shape[0], groups, x.shape[1] // groups
    problem = Problem(DTYPES.index(x.dtype), 2, *sizes, input=(math.prod(x.shape[2:]),), eps=eps)
    return operands.why_not_parameters(x, weight, bias) or _why_unaddressable(x.shape, x) or problem


def _norm_kernel(launch: Launch, _: TensorSpec) -> Kernel:
    def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        last = _to_last(x)
        out = torch.empty_like(last)
        launch(last, weight, bias, out)
        return out.movedim(-1, 1)

    return group_norm


class Plan(NamedTuple):
    part: str
    problem: Callable[..., Problem | str]  # of the call's specs; or why it has none
    kernel: Callable[[Launch, TensorSpec], Kernel]


PLANS = {
    "conv2d": Plan("conv", _conv_problem, _conv_kernel),
    "conv3d": Plan("conv", _conv_problem, _conv_kernel),
    "linear": Plan("conv", _linear_problem, _linear_kernel),
    "group_norm": Plan("norm", _norm_problem, _norm_kernel),
}
