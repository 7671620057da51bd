"""The table of this backend's routes, and how they keep their workspace small."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from amdtune.backends import own_kernels
from amdtune.backends.candidate import Candidate, Kernel, Supports
from amdtune.backends.torch.dnn import why_search
from amdtune.kernels.chip import cdiv
from amdtune.ops import Op

VERSION = "1"  # raise it when a route changes what it computes, or how fast
WORKSPACE_BYTES = 2**28  # what a route may allocate beyond copies of its operands and result

ROUTES: dict[str, list[Candidate]] = {}
NEW_PROBLEMS: dict[str, list[Candidate]] = {}  # the routes that can make MIOpen search, without their care for that


def route(
    *ops: str, supports: Supports, name: str | None = None, new_problem: bool = False
) -> Callable[[Kernel], Kernel]:
    """`new_problem` says that it calls the library for a convolution which stock would not."""

    def without_a_search(*args: Any) -> Any:
        answer = supports(*args)
        return (why_search(args[0].device) or True) if answer is True else answer

    def add(fn: Kernel) -> Kernel:
        candidate = Candidate.of(fn, "torch", name or fn.__name__, VERSION, supports)
        for op in ops:
            ROUTES.setdefault(op, []).append(
                replace(candidate, supports=without_a_search) if new_problem else candidate
            )
            if new_problem:
                NEW_PROBLEMS.setdefault(op, []).append(candidate)
        return fn

    return add


class WithStatistics:
    """From a function that also returns what backward needs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.with_statistics = function

    def __call__(self, *args: Any) -> Tensor:
        out: Tensor = self.with_statistics(*args)[0]
        return out


def streaming_route(op: Op, name: str, why_not: Callable[..., str | None]) -> Callable[[Kernel], Kernel]:
    """For an op whose work grows with its first argument."""

    def supports(*args: Any) -> bool | str:
        return (
            "the call is too small to gain" if args[0].numel() < own_kernels.LEAST_ELEMENTS else why_not(*args) or True
        )

    return route(op.name, supports=supports, name=name)


def blocks(shape: Sequence[int], most: int) -> list[tuple[slice, ...]]:
    """Cover a shape with even blocks of at most this many elements, or of one. Inner dimensions are cut last."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = cdiv(size, cdiv(size, max(1, most)))
        cuts.insert(0, [slice(at, min(at + step, size)) for at in range(0, size, step)])
        most //= size
    return list(itertools.product(*cuts))


def why_not_upcast(first: Tensor, *others: Tensor | None) -> str | None:
    """Stock rejects mixed dtypes, and a cast would hide them."""
    is_half = first.element_size() == 2 and all(each is None or each.dtype == first.dtype for each in others)
    return None if is_half else "the operands are not all of one 16-bit dtype"
