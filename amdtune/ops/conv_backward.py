"""The two halves of a convolution's backward pass, which only a dispatch mode sees.

conv_backward_input and conv_backward_weight(grad_output, input, weight, stride, padding, dilation, groups)
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import switches
from amdtune.ops.base import Bound, Cases, Op, as_ints, spells, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.conv import CONVS, conv_kin, windows, zero_pad
from amdtune.ops.family import Kin


class ConvBackward(Op):
    fp32_rtol = 2e-5

    def __init__(self, name: str, operand: int, reference: Callable[..., Tensor]) -> None:
        mask = [operand == 0, operand == 1, False]

        def stock(
            grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
        ) -> Any:
            geometry = stride, padding, dilation, False, [0] * len(stride), groups
            return aten.convolution_backward.default(grad, x, weight, None, *geometry, mask)[operand]

        def bind(*args: Any) -> Bound:
            return Bound(self, (*args[:3], *(as_ints(each, args[2].ndim - 2) for each in args[3:6]), args[6]))

        super().__init__(name, stock)
        self._operand, self._reference = operand, reference
        spells(stock)(bind)

    def reference(self, *args: Any) -> Tensor:
        return self._reference(wide_dtype(args[0]), *args)

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return tuple(specs[1 + self._operand].shape)

    def kin(self, *specs: Any) -> Kin:
        return conv_kin(specs[1], specs[0], len(specs[3]), *specs[2:])

    def condition(self, *args: Any) -> None:
        args[0].mul_(args[0][:, 0].numel() ** -0.25)  # sums over all pixels must stay within fp16's range

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return switches.of_convolution(device_type, dtype)

    def work(self, *specs: Any) -> int:
        return math.prod([*specs[0].shape, *specs[2].shape[1:]])

    def awkward_cases(self, dtype: str) -> Cases:
        for conv in CONVS.values():
            for name, *specs in conv.awkward_cases(dtype):
                if name in ("same", "odd", "grouped_view", "strided", "causal"):
                    yield name, spec(dtype, *conv.result_shape(*specs)), *specs[:2], *specs[3:]


def input_gradient_by_taps(dtype: torch.dtype, *args: Any) -> Tensor:
    grad, x, weight, stride, padding, dilation, groups = args
    rows = grad.to(dtype).reshape(len(grad), groups, grad.shape[1] // groups, -1)
    padded = zero_pad(x.new_zeros(x.shape, dtype=dtype), padding)
    for tap, window in windows(padded, weight.shape[2:], grad.shape[2:], stride, dilation):
        window += (weight[(..., *tap)].to(dtype).unflatten(0, (groups, -1)).mT @ rows).view(window.shape)
    inside = (slice(pad, pad + size) for pad, size in zip(padding, x.shape[2:], strict=True))
    return padded[(slice(None), slice(None), *inside)]


def weight_gradient_by_taps(dtype: torch.dtype, *args: Any) -> Tensor:
    """One GEMM a filter tap, which sums over the batch and all pixels."""
    grad, x, weight, stride, padding, dilation, groups = args

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).to(dtype).reshape(groups, tensor.shape[1] // groups, -1)

    rows, out = by_group(grad), weight.new_empty(weight.shape, dtype=dtype)
    for tap, window in windows(zero_pad(x, padding), weight.shape[2:], grad.shape[2:], stride, dilation):
        out[(..., *tap)] = (rows @ by_group(window).mT).flatten(0, 1)
    return out  # type: ignore[no-any-return]


INPUT_GRADIENT = ConvBackward("conv_backward_input", 0, input_gradient_by_taps)
WEIGHT_GRADIENT = ConvBackward("conv_backward_weight", 1, weight_gradient_by_taps)
