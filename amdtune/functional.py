"""Gated activations, from `[..., 2d]` to `[..., d]`: tuned in a scope, plain PyTorch outside."""

from torch import Tensor

from amdtune.intercept import own_ops
from amdtune.ops import activation

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(input: Tensor) -> Tensor:
    """`silu(input[..., :d]) * input[..., d:]`"""
    return own_ops.call(activation.SILU_AND_MUL, input)


def gelu_and_mul(input: Tensor) -> Tensor:
    """`gelu(input[..., :d]) * input[..., d:]`"""
    return own_ops.call(activation.GELU_AND_MUL, input)


def gelu_tanh_and_mul(input: Tensor) -> Tensor:
    """`gelu(input[..., :d], approximate="tanh") * input[..., d:]`"""
    return own_ops.call(activation.GELU_TANH_AND_MUL, input)
