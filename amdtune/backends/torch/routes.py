"""The table of this backend's routes."""

from collections.abc import Callable

from amdtune.backends.candidate import Candidate, Kernel, Supports

VERSION = "1"  # raise it when a route changes what it computes, or how fast
WORKSPACE_BYTES = 2**28  # what a route may allocate beyond copies of its operands and result

ROUTES: dict[str, list[Candidate]] = {}


def route(*ops: str, supports: Supports, name: str | None = None) -> Callable[[Kernel], Kernel]:
    def add(fn: Kernel) -> Kernel:
        for op in ops:
            ROUTES.setdefault(op, []).append(Candidate.of(fn, "torch", name or fn.__name__, VERSION, supports))
        return fn

    return add
