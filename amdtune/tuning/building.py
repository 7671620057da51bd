"""Compiling candidates side by side."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from functools import partial
from typing import TypeAlias

from amdtune.backends import Candidate, Kernel
from amdtune.ops import Args, TensorSpec
from amdtune.tuning.budget import Budget

Build: TypeAlias = Callable[[Candidate], Kernel]

_POLL_SECONDS = 0.01  # the budget can end at any moment, and on Windows Ctrl-C does not end a wait


def side_by_side(
    builds: Iterable[Callable[[], Kernel]], budget: Budget, advance: Callable[[], object] = lambda: None
) -> list[futures.Future[Kernel]]:
    """Returns when all have ended, or they would slow what is timed next."""
    pool = futures.ThreadPoolExecutor(min(budget.cores, os.cpu_count() or 1), "amdtune-build")
    try:
        started = [pool.submit(budget.compile, build) for build in builds]
        for build in started:
            while futures.wait([build], _POLL_SECONDS).not_done:
                budget.require_time()
            advance()
        return started
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def build_all(candidates: Sequence[Candidate], result: TensorSpec, args: Args, budget: Budget) -> Build:
    """A build that failed raises when its kernel is asked for."""
    slow = [candidate for candidate in candidates if candidate.compiles]
    started = side_by_side([partial(candidate.build, result, *args) for candidate in slow], budget)
    built = dict(zip(slow, started, strict=True))
    return lambda candidate: built[candidate].result() if candidate.compiles else candidate.build(result, *args)
