"""A convolution's gradients in channels-last, as a forward convolution, and as GEMMs."""

from typing import Any

import torch
from torch import Tensor

from amdtune.backends.candidate import Kernel
from amdtune.backends.torch.dnn import why_it_may_crash, why_one_layout
from amdtune.backends.torch.routes import route
from amdtune.ops import Op
from amdtune.ops.conv import hangs_in_channels_last
from amdtune.ops.conv_backward import INPUT_GRADIENT, WEIGHT_GRADIENT, weight_gradient_by_taps

_MOST_TAPS = 27


def _channels_last_may_gain(*args: Any) -> bool | str:
    _, x, weight, _, padding, dilation, groups = args
    if x.ndim == 3 or hangs_in_channels_last(x, groups):
        return "it is 1-D, or oneDNN could hang on it"
    reason = why_it_may_crash(weight, padding, dilation) or why_one_layout(x.device, x.ndim)
    return reason or x.stride(1) != 1 or "the input is channels-last already"


def _in_channels_last(op: Op) -> Kernel:
    def channels_last(grad: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        # The input's gradient needs only the input's sizes.
        x = torch.empty_like(x, memory_format=layout) if op is INPUT_GRADIENT else x.contiguous(memory_format=layout)
        return op.stock(grad.contiguous(memory_format=layout), x, weight, *geometry)

    return channels_last


for _op in (INPUT_GRADIENT, WEIGHT_GRADIENT):
    route(_op.name, supports=_channels_last_may_gain, new_problem=True)(_in_channels_last(_op))


def full_padding(weight: Any, padding: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(gap * (taps - 1) - pad for taps, pad, gap in zip(weight.shape[2:], padding, dilation, strict=True))


def mirrored(weight: Tensor) -> Tensor:
    return weight.transpose(0, 1).flip(list(range(2, weight.ndim))).contiguous()


def why_not_forward(*args: Any) -> str | None:
    _, _, weight, stride, padding, dilation, groups = args
    plain = set(stride) == {1} and groups == 1 and min(full_padding(weight, padding, dilation)) >= 0
    return None if plain else "it has a stride, groups or more padding than filter"


@route(INPUT_GRADIENT.name, supports=lambda *args: why_not_forward(*args) or True, new_problem=True)
def as_forward(*args: Any) -> Tensor:
    """Libraries often have better kernels for the forward pass."""
    grad, _, weight, stride, padding, dilation, _ = args
    geometry = stride, full_padding(weight, padding, dilation), dilation
    return torch.convolution(grad, mirrored(weight), None, *geometry, False, [0] * len(stride), 1)


@route(WEIGHT_GRADIENT.name, supports=lambda *args: args[2][0, 0].numel() <= _MOST_TAPS or "the filter is large")
def gemm(*args: Any) -> Tensor:
    return weight_gradient_by_taps(args[0].dtype, *args)
