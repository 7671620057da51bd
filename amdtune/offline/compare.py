"""`amdtune.compare`, and what one run of a job shows."""

import contextlib
import functools
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from typing_extensions import Unpack

from amdtune.cache import machine_of
from amdtune.intercept import switch
from amdtune.offline.comparison import Comparison, Run, alternate
from amdtune.offline.outputs import Outputs, outputs_in
from amdtune.scope.policy import Settings
from amdtune.scope.report import Report, printable, shapes_text, winner_text
from amdtune.scope.scope import Scope, tune_pending, tuned
from amdtune.tuning import timing

SWITCHED_OFF = "amdtune is switched off, so both sides ran stock."

_WINNERS_SHOWN = 5
_NEED_A_WHOLE_CALL = ("graph", "compile")


def compare(job: Callable[[], Any], /, **settings: Unpack[Settings]) -> Comparison:
    """Run `job()` with tuning off and on, in alternation, and compare its times, outputs and memory.

    Each run starts from the same random state. The keywords are those of `tuned`. Print the result.
    """
    if not callable(job):
        raise TypeError(f"the job is a {type(job).__name__}: pass a function, as in compare(lambda: model(x))")
    scope, off = tuned(**settings), tuned(enabled=False)

    @functools.wraps(job, updated=())  # for the verdict's name. A job that is a module must not be decorated in place
    def call() -> Any:
        return job()

    def within(scope: Scope) -> Any:
        with scope:
            return job()

    is_whole_call = any(settings.get(name) for name in _NEED_A_WHOLE_CALL)
    stock_side = functools.partial(_run, functools.partial(within, off), off)
    tuned_side = functools.partial(_run, scope(call) if is_whole_call else functools.partial(within, scope), scope)
    return alternate(stock_side, tuned_side, scope.policy._asdict(), [SWITCHED_OFF] if switch.is_off() else [])


def _run(job: Callable[[], Any], scope: Scope, is_watched: bool) -> Run:
    waited = scope.report().time_tuning
    if is_watched:
        reset_peak_memory()
    with _random_state_kept():
        result, seconds = timing.time_whole_call(job)
    peak, outputs = peak_memory(), outputs_in(result) if is_watched else []
    del result
    report = scope.report()
    seconds_tuning = report.time_tuning - waited + (0 if scope.policy.enabled is False else tune_queued())
    is_settled = not seconds_tuning and all(call.form for call in report.whole_calls)
    return run_of(report, seconds, seconds_tuning, is_settled, outputs, peak)


def run_of(
    report: Report, seconds: float, seconds_tuning: float, is_settled: bool, outputs: Outputs, peak: int | None
) -> Run:
    device = torch.device("cuda", torch.cuda.current_device()) if peak else torch.device("cpu")
    winners = [
        printable(f"{row.op} {shapes_text(row)} {row.dtype}: {winner_text(row)}, {row.speedup:.2f} times")
        for row in report.rows[:_WINNERS_SHOWN]
        if row.time_saved > 0 and row.speedup
    ]
    return Run(
        seconds, seconds_tuning, is_settled, str(machine_of(device)), winners if report.rows else None, outputs, peak
    )


def tune_queued() -> float:
    """Returns the seconds that it took, or 0 if nothing was tuned."""
    began, queued = time.perf_counter(), tune_pending(0)
    return time.perf_counter() - began if tune_pending() < queued else 0.0


def reset_peak_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory() -> int | None:
    """What is reserved, since a graph's memory does not count as allocated."""
    return (torch.cuda.is_initialized() and torch.cuda.max_memory_reserved()) or None


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else []
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield
