"""linear_activation(input, weight, bias, activation): the first half of a transformer's feed-forward layer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from amdtune.ops.base import Bound, Cases, spells
from amdtune.ops.cases import spec
from amdtune.ops.gemm import Linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "silu": partial(F.silu, inplace=True),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def linear_activation(input: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return _ACTIVATIONS[activation](F.linear(input, weight, bias))


class LinearActivation(Linear):
    activations = tuple(_ACTIVATIONS)

    def condition(self, *args: Any) -> None:
        super().condition(*args)
        if args[3] == "relu" and len(args[1]) > 1:  # a maximum may turn NaN into 0, and so hide an overflow
            args[1][1, 0] = math.nan

    def awkward_cases(self, t: str) -> Cases:
        yield "aligned", spec(t, 2, 64, 128), spec(t, 192, 128), spec(t, 192), "gelu_tanh"
        yield "ragged", spec(t, 67, 75), spec(t, 45, 75), spec(t, 45), "relu"
        yield "views", spec(t, 33, 64, gap=8, skip=1), spec(t, 40, 64, gap=3), None, "gelu"
        yield "skinny", spec(t, 4, 1024), spec(t, 64, 1024), spec(t, 64), "silu"


LINEAR_ACTIVATION = LinearActivation("linear_activation", linear_activation)
spells(linear_activation)(lambda *args: Bound(LINEAR_ACTIVATION, args))
