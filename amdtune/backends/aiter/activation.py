"""aiter's activations. They take the result first, and read no strides."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter.adapters import Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec

SERVES = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu")


def _why_not_gated(_: Chip, x: TensorSpec) -> str | None:
    return operands.why_not_vectors(x, x.shape[-1] // 2)  # or a row's last store would spill into the next


def _why_not_gelu(_: Chip, x: TensorSpec, approximate: str) -> str | None:
    if approximate != "tanh":
        return "its GELU is the tanh form"
    return operands.why_not_half(x) or operands.why_not_vectors(x, x.shape[-1])


def _activation(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    activate = function.load()

    def run(x: Tensor, *_: Any) -> Tensor:
        out = x.new_empty(result.shape)
        activate(out.view(-1, out.shape[-1]), x.contiguous().view(-1, x.shape[-1]))
        return out

    return run


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    function, refusal = ("gelu_fast", _why_not_gelu) if op == "gelu" else (op, _why_not_gated)
    yield Adapter(op, "hip", [f"ops.activation:{function}"], refusal, _activation)
