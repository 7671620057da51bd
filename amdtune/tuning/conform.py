"""Giving a candidate's result the shape, dtype and strides of stock's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import Kernel
from amdtune.ops import OPS, Call
from amdtune.ops.spec import DTYPES, TensorSpec


class WrongResult(Exception):
    """Wrong at any tolerance."""


def require_like(out: Any, expected: TensorSpec, device: torch.device) -> None:
    if type(out) is not Tensor:
        raise WrongResult(f"it returned a {type(out).__name__}, not a tensor")
    for what, got, wanted in [
        ("shape", tuple(out.shape), expected.shape),
        ("dtype", out.dtype, DTYPES[expected.dtype]),
        ("device", out.device, device),
    ]:
        if got != wanted:
            raise WrongResult(f"its result has {what} {got}, where stock's has {wanted}")


def conformed(kernel: Kernel, expected: TensorSpec, always_copy: bool = False) -> Kernel:
    """What is timed, and what a hit runs: the kernel, and a copy if its strides are not stock's."""
    shape, strides = expected.shape, expected.strides

    def run(*args: Any) -> Tensor:
        out = kernel(*args)
        if out.stride() == strides and not always_copy:
            return out
        require_like(out, expected, args[0].device)
        if not always_copy and all(n == 1 or a == b for n, a, b in zip(shape, out.stride(), strides, strict=True)):
            return out.as_strided(shape, strides)
        return out.new_empty_strided(shape, strides).copy_(out)

    return run


def completed(call: Call, kernel: Kernel, expected: TensorSpec, always_copy: bool) -> Callable[..., Any]:
    """`conformed`, and with the statistics that backward needs if the call wants them.

    A kernel that has them anyway offers a method `with_statistics`. For any other they cost a pass over the input.
    """
    statistics = OPS[call.op].statistics
    if not (call.statistics and statistics):
        return conformed(kernel, expected, always_copy)
    everything = getattr(kernel, "with_statistics", lambda *args: (kernel(*args), *statistics(*args)))
    conform = conformed(lambda out: out, expected, always_copy)
    dtypes = DTYPES[call.tensors[0].dtype], DTYPES[call.tensors[-1].dtype]

    def run(*args: Any) -> tuple[Tensor, ...]:
        out, *others = everything(*args)
        dtype = OPS[call.op].statistics_dtype(*dtypes, out.device)
        return conform(out), *(other.to(dtype) for other in others)

    return run
