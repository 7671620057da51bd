"""gelu(input, approximate), silu(input, inplace) and the three gated activations of one input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import tokens
from amdtune.ops.base import Args, Bound, Op, spells


class Activation(Op):
    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        return tokens.resize_rows(specs[0], resize), *specs[1:]

    def fold(self, *specs: Any) -> Args:
        return tokens.flatten_rows(specs[0]), *specs[1:]

    def obstacle(self, *specs: Any) -> str | None:
        return super().obstacle(*specs) if specs[0].ndim else "the input is a scalar"


class Gated(Activation):
    def __init__(self, name: str, activation: Callable[[Tensor], Tensor]) -> None:
        def stock(input: Tensor) -> Tensor:
            if not input.ndim or input.shape[-1] % 2:
                raise ValueError(f"{name} needs an even last dimension, [..., 2d], not {list(input.shape)}")
            width = input.shape[-1] // 2
            return activation(input[..., :width]) * input[..., width:]

        super().__init__(name, stock)
        spells(stock)(lambda input: Bound(self, (input,)))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:-1], specs[0].shape[-1] // 2)


GELU = Activation("gelu", lambda input, approximate: F.gelu(input, approximate=approximate))
SILU = Activation("silu", F.silu)
SILU_AND_MUL = Gated("silu_and_mul", F.silu)
GELU_AND_MUL = Gated("gelu_and_mul", F.gelu)
GELU_TANH_AND_MUL = Gated("gelu_tanh_and_mul", partial(F.gelu, approximate="tanh"))


@spells(F.gelu, aten.gelu)
def _gelu(input: Tensor, *, approximate: str = "none") -> Bound:
    return Bound(GELU, (input, approximate))


@spells(F.silu, aten.silu)
def _silu(input: Tensor, inplace: bool = False) -> Bound:
    return Bound(SILU, (input, bool(inplace)), "it works in place" if inplace else None)
