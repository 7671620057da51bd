"""MIOpen's or cuDNN's gradient of a convolution in channels-last, between our own copies."""

from typing import Any

from torch import Tensor

from amdtune.kernels.chip import Chip
from amdtune.kernels.triton.channelwise import relayout
from amdtune.kernels.views import allocator, channels_last, same_strides
from amdtune.ops.conv_backward import INPUT_GRADIENT, WEIGHT_GRADIENT
from amdtune.ops.spec import TensorSpec


def _copy(chip: Chip, source: TensorSpec, target: TensorSpec) -> Any:
    return (lambda tensor: tensor) if same_strides(source, target) else relayout(chip, source, target, is_weight=False)


class OfWeight:
    def __init__(self, chip: Chip, _: None, result: TensorSpec, *specs: Any) -> None:
        self._grad, self._x = (_copy(chip, each, channels_last(each)) for each in specs[:2])

    def __call__(self, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
        return WEIGHT_GRADIENT.stock(self._grad(grad), self._x(x), *others)


class OfInput:
    def __init__(self, chip: Chip, _: None, result: TensorSpec, grad: TensorSpec, *others: Any) -> None:
        self._raw = channels_last(result)
        self._grad, self._back = _copy(chip, grad, channels_last(grad)), _copy(chip, self._raw, result)
        self._blank = allocator(self._raw, chip.device)  # only the input's sizes and layout count

    def __call__(self, grad: Tensor, _: Tensor, *others: Any) -> Tensor:
        raw = INPUT_GRADIENT.stock(self._grad(grad), self._blank(), *others)
        is_as_asked = raw.stride() == self._raw.strides or same_strides(TensorSpec.of(raw), self._raw)
        return self._back(raw) if is_as_asked else raw
