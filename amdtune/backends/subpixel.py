"""A transposed convolution as a plain one, with a filter for each position within a stride."""

import math
from typing import Any

from torch import Tensor

from amdtune.backends.candidate import Kernel
from amdtune.ops import Args, TensorSpec
from amdtune.ops.conv_transpose import Transposed


def why_not_subpixel(conv: Transposed) -> str | None:
    """Taps that were filled up with zeros would spread a NaN."""
    if set(conv.dilation) != {1} or any(taps % step for taps, step in zip(conv.kernel, conv.stride, strict=True)):
        return "it has a dilation, or the filter is no multiple of the stride"
    return None


class Subpixel:
    """It keeps no tensor."""

    def __init__(self, conv: Transposed) -> None:
        self.stride, self.size, self.groups, self.filters = conv.stride, conv.out_size, conv.groups, conv.filters
        self.kernel = [taps // step for taps, step in zip(conv.kernel, conv.stride, strict=True)]
        dims = list(zip(self.kernel, conv.stride, conv.padding, conv.output_padding, strict=True))
        self.padding = tuple(max(0, (taps * step - 1 - pad + more) // step) for taps, step, pad, more in dims)
        self.starts = [
            pad + (ours + 1 - taps) * step for (taps, step, pad, _), ours in zip(dims, self.padding, strict=True)
        ]
        self.shape = self.filters * math.prod(self.stride), conv.x.shape[1] // conv.groups, *self.kernel
        self.geometry = (1,) * len(dims), self.padding, (1,) * len(dims), conv.groups

    def specs(self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> Args:
        """Of the plain convolution."""
        biases = bias and TensorSpec.contiguous(self.shape[:1], bias.dtype)
        return x, TensorSpec.contiguous(self.shape, weight.dtype), biases, *self.geometry

    def run(self, convolve: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        dims = range(len(self.stride))
        sides = [n for pair in zip(self.kernel, self.stride, strict=True) for n in pair]
        taps, phases = [3 + 2 * dim for dim in dims], [4 + 2 * dim for dim in dims]
        weight = weight.reshape(self.groups, self.shape[1], -1, *sides).flip(taps).permute(0, 2, *phases, 1, *taps)
        bias = None if bias is None else bias[:, None].repeat(1, math.prod(self.stride)).view(-1)
        out: Tensor = convolve(x, weight.reshape(self.shape).contiguous(), bias, *self.geometry)
        size = [n * step for n, step in zip(out.shape[2:], self.stride, strict=True)]
        interleaved = [at for dim in dims for at in (2 + len(dims) + dim, 2 + dim)]
        out = out.unflatten(1, (-1, *self.stride)).permute(0, 1, *interleaved).reshape(len(x), -1, *size)
        return out[
            (
                slice(None),
                slice(None),
                *(slice(start, start + n) for start, n in zip(self.starts, self.size, strict=True)),
            )
        ]
