"""MIOpen's or cuDNN's convolution between our own copies and bias add, which stock does in slow generic kernels."""

from typing import Any

import torch
from torch import Tensor

from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.conv_call import Conv, staging
from amdtune.kernels.views import allocator, channels_last, same_strides
from amdtune.ops.spec import TensorSpec


class LibraryConv:
    def __init__(self, chip: Chip, result: TensorSpec, conv: Conv, to_channels_last: bool) -> None:
        self._stages = (staging(chip, conv.x), staging(chip, conv.weight, is_weight=True)) if to_channels_last else None
        self._geometry = (conv.stride, conv.padding, conv.dilation, False, (0,) * len(conv.stride), conv.groups)
        self._raw = channels_last(result) if to_channels_last else result
        in_place = same_strides(self._raw, result)
        self._new = None if in_place else allocator(result, chip.device)
        self._finish = (
            channelwise.launch(chip, self._raw, result, bias=conv.bias) if conv.bias or not in_place else None
        )

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        if self._stages:
            x, weight = self._stages[0](x), self._stages[1](weight)
        raw = torch.convolution(x, weight, None, *self._geometry)
        del x  # a staged copy's memory can serve the result
        if raw.stride() != self._raw.strides and not same_strides(TensorSpec.of(raw), self._raw):
            raw = raw.new_empty_strided(self._raw.shape, self._raw.strides).copy_(raw)  # the library chose otherwise
        out = self._new() if self._new else raw
        if self._finish:
            self._finish(raw, None, None, None, bias, out)
        return out
