"""A convolution's arguments, and the layout in which its kernels want them."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import channelwise
from amdtune.kernels.views import as_planes, channels_last, is_vector
from amdtune.ops.conv import output_size
from amdtune.ops.conv_transpose import Transposed
from amdtune.ops.fused_conv import padded_size
from amdtune.ops.spec import TensorSpec


class Conv(NamedTuple):
    """The arguments of `fused_conv`. A plain convolution has only the first seven."""

    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_after: tuple[int, ...] = ()
    padding_mode: str = "zeros"
    upsample: tuple[int, ...] = ()
    residual: TensorSpec | None = None
    transposed: TensorSpec | None = None  # a transposed convolution's real weight, with its filters first
    norm: tuple[TensorSpec | None, ...] = (None,) * 4  # a batch norm's mean, variance, weight and bias
    eps: float = 0.0
    activation: str | None = None

    @classmethod
    def with_batch_norm(cls, *specs: Any) -> "Conv":
        eps, activation, residual = specs[11:]
        return cls(*specs[:7])._replace(norm=specs[7:11], eps=eps, activation=activation, residual=residual)

    @classmethod
    def of_transposed(cls, *specs: Any) -> "Conv":
        """An upsampling convolution with the same phases. The filter must be a multiple of the stride."""
        conv = Transposed(*specs)
        weight, ones = conv.weight, (1,) * len(conv.stride)
        sides = [taps - step + 1 for taps, step in zip(conv.kernel, conv.stride, strict=True)]
        before = tuple(side - 1 - pad for side, pad in zip(sides, conv.padding, strict=True))
        after = tuple(map(operator.add, before, conv.output_padding))
        alike = TensorSpec.contiguous((conv.filters, weight.shape[0] // conv.groups, *sides), weight.dtype)
        shape, strides = ((each[1], each[0], *each[2:]) for each in (weight.shape, weight.strides))
        real = TensorSpec(shape, strides, weight.dtype, weight.offset)
        return cls(conv.x, alike, conv.bias, ones, before, ones, conv.groups, after, "zeros", conv.stride, None, real)

    @property
    def after(self) -> tuple[int, ...]:
        return self.padding_after or self.padding

    @property
    def factors(self) -> tuple[int, ...]:
        return self.upsample or (1,) * len(self.stride)

    @property
    def out_size(self) -> list[int]:
        size = padded_size(self.x.shape[2:], self.padding, self.after, self.factors)
        return output_size(size, self.weight.shape[2:], self.stride, [0] * len(size), self.dilation)

    @property
    def rows(self) -> int:
        return self.x.shape[0] * math.prod(self.out_size)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1 and not self.padding_after

    def refusal(self) -> str | None:
        if self.x.ndim != self.weight.ndim:
            return "the input has no batch dimension"
        if as_planes(self.transposed or self.weight) is None or not all(map(is_vector, (self.bias, *self.norm))):
            return "the weight or the bias has gaps"
        return "it has too many groups for one grid" if self.groups > 65535 and not self.is_depthwise else None


def staged(spec: TensorSpec) -> TensorSpec:
    return spec if spec.strides[1] == 1 or spec.shape[1] == 1 or as_planes(spec) is None else channels_last(spec)


def staging(chip: Chip, spec: TensorSpec, is_weight: bool = False) -> Callable[[Tensor], Tensor]:
    """Puts an operand's channels innermost. The copy is made for each call: nothing tells us when a weight changes."""
    target = staged(spec)
    return (lambda tensor: tensor) if target is spec else channelwise.relayout(chip, spec, target, is_weight)
