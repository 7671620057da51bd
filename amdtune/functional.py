"""Fused ops: tuned in a scope, plain PyTorch outside. Where a gradient is needed, they run unfused."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from amdtune.intercept import own_ops
from amdtune.ops import activation, fused_norm
from amdtune.ops.conv_batch_norm import ACTIVATIONS, CONV_BATCH_NORM
from amdtune.ops.fused_conv import FACTORS, FUSED_CONV, PADDING_MODES
from amdtune.ops.linear_activation import LINEAR_ACTIVATION

__all__ = [
    "channel_rms_norm_silu",
    "conv_batch_norm",
    "fused_conv",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "group_norm_silu",
    "linear_activation",
    "silu_and_mul",
]


def silu_and_mul(input: Tensor) -> Tensor:
    """`silu(input[..., :d]) * input[..., d:]`"""
    return own_ops.call(activation.SILU_AND_MUL, input)


def gelu_and_mul(input: Tensor) -> Tensor:
    """`gelu(input[..., :d]) * input[..., d:]`"""
    return own_ops.call(activation.GELU_AND_MUL, input)


def gelu_tanh_and_mul(input: Tensor) -> Tensor:
    """`gelu(input[..., :d], approximate="tanh") * input[..., d:]`"""
    return own_ops.call(activation.GELU_TANH_AND_MUL, input)


def linear_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["relu", "silu", "gelu", "gelu_tanh"],
) -> Tensor:
    """`activation(linear(input, weight, bias))`"""
    if activation not in LINEAR_ACTIVATION.activations:
        raise ValueError(f'the activation is "relu", "silu", "gelu" or "gelu_tanh", not {activation!r}')
    return own_ops.call(LINEAR_ACTIVATION, input, weight, bias, activation)


def group_norm_silu(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`silu(group_norm(input, num_groups, weight, bias, eps))`"""
    return own_ops.call(fused_norm.GROUP_NORM_SILU, input, num_groups, weight, bias, eps)


def channel_rms_norm_silu(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-12
) -> Tensor:
    """`silu(normalize(input, dim=1, eps=eps) * sqrt(channels) * weight + bias)`, computed in fp32 at least.

    `weight` and `bias` have one value for each channel.
    """
    if input.ndim < 2 or any(each is not None and each.numel() != input.shape[1] for each in (weight, bias)):
        shapes = [None if each is None else list(each.shape) for each in (input, weight, bias)]
        raise ValueError(f"channel_rms_norm_silu needs [batch, channels, ...] and a value a channel, not {shapes}")
    return own_ops.call(fused_norm.CHANNEL_RMS_NORM_SILU, input, weight, bias, eps)


def fused_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: Literal["zeros", "replicate"] = "zeros",
    upsample: int | Sequence[int] = 1,
    residual: Tensor | None = None,
) -> Tensor:
    """`conv(pad(upsample(input)), weight, bias) + residual`, for a batch in one to three dimensions.

    A dimension's `padding` is one number, or a pair of before and after. `upsample` repeats each pixel 1, 2, 4 or 8
    times. `residual` is broadcast to the result.
    """
    dims = _spatial_dims(input, weight)
    if padding_mode not in PADDING_MODES:
        raise ValueError(f'fused_conv\'s padding_mode is "zeros" or "replicate", not {padding_mode!r}')
    pairs = [_ints("padding", sides, 2) for sides in _for_each("padding", padding, dims)]
    before, after = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
    if min(before + after) < 0:
        raise ValueError(f"fused_conv's padding cannot be negative, as {padding} is")
    factors = _ints("upsample", upsample, dims)
    if any(factor not in FACTORS for factor in factors):
        raise ValueError(f"fused_conv can upsample by 1, 2, 4 or 8, not by {upsample}")
    plain = input, weight, bias, _ints("stride", stride, dims), before, _ints("dilation", dilation, dims), groups
    return own_ops.call(FUSED_CONV, *plain, after, padding_mode, factors, residual)


def conv_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    running_mean: Tensor,
    running_var: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    activation: Literal["relu", "silu"] | None = None,
) -> Tensor:
    """`activation(batch_norm(conv(input, weight, bias)) + residual)`, with the norm as in inference."""
    dims = _spatial_dims(input, weight)
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f'the activation is "relu", "silu" or None, not {activation!r}')
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    plain = input, weight, bias, *(_ints(name, value, dims) for name, value in sizes.items()), groups
    norm = running_mean, running_var, norm_weight, norm_bias, float(eps)
    return own_ops.call(CONV_BATCH_NORM, *plain, *norm, activation, residual)


def _spatial_dims(input: Tensor, weight: Tensor) -> int:
    if input.ndim != weight.ndim or input.ndim not in (3, 4, 5):
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise ValueError(f"the input and the weight must both have 3, 4 or 5 dimensions, not {shapes}")
    return input.ndim - 2


def _for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise ValueError(f"a convolution's {name} needs {count} values or one number, not {value}")
    return values


def _ints(name: str, value: Any, count: int) -> tuple[int, ...]:
    values = tuple(_for_each(name, value, count))
    if not all(isinstance(each, int) for each in values):
        raise TypeError(f"a convolution's {name} must be whole numbers, not {value!r}")
    return values
