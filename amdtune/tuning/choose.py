"""Picking from stored trials. The same trials and limits give the same pick in every process."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from amdtune.cache import STOCK, Trial
from amdtune.ops import Call, TensorSpec, Tolerance, default_tolerance

MARGIN = 1.05  # the speed-up that replaces stock
DISPATCH_SECONDS = 1e-6  # what sending a hit to a winner costs more than sending it to stock
_COLD_PYTHON_SECONDS = 5e-6  # what a winner's host time gains on stock's in a model, where no code stays in cache
_TIE = 1.02  # candidates this close go by name, so that noise does not reorder them


class Limits(NamedTuple):
    """What a policy allows to run."""

    backends: frozenset[str] | None = None
    tolerances: tuple[Tolerance, ...] = ()  # each must admit a candidate; with none, the op's default must
    replayed: bool = False  # the calls go into a graph, so only device time counts

    def allows(self, backend: str) -> bool:
        return backend == STOCK or self.backends is None or backend in self.backends

    def tolerances_for(self, call: Call, result: TensorSpec) -> Sequence[Tolerance]:
        return self.tolerances or [default_tolerance(call, result)]


def is_accurate(trial: Trial, tolerances: Sequence[Tolerance]) -> bool:
    return bool(trial.checks) and all(
        error <= max(stock_error, tolerance.atol + tolerance.rtol * scale)
        for error, scale, stock_error in trial.checks
        for tolerance in tolerances
    )


def explained(trials: Iterable[Trial], tolerances: Sequence[Tolerance]) -> list[Trial]:
    """For a report: with a reason on those that are too inexact."""
    return [
        replace(trial, reason=f"its error of {trial.error:.2g} is out of tolerance")
        if trial.checks and not trial.reason and not is_accurate(trial, tolerances)
        else trial
        for trial in trials
    ]


def as_replayed(trial: Trial) -> Trial:
    return replace(trial, time=trial.device_time, host_time=None, stock_time=trial.stock_device_time)


def beats_stock(trial: Trial) -> bool:
    if not (trial.time and trial.stock_time):
        return False
    host_time = trial.host_time + _COLD_PYTHON_SECONDS if trial.host_time else 0
    return max(trial.time + DISPATCH_SECONDS, host_time) * MARGIN <= trial.stock_time


def beats_stock_in_a_graph(trial: Trial) -> bool:
    return (trial.speedup or 0) >= MARGIN  # a replay dispatches nothing


def winners(trials: Iterable[Trial], limits: Limits, tolerances: Sequence[Tolerance]) -> list[Trial]:
    """The trials that may replace stock, best first."""
    beats = beats_stock_in_a_graph if limits.replayed else beats_stock
    eligible = [
        trial
        for trial in (map(as_replayed, trials) if limits.replayed else trials)
        if beats(trial) and not trial.reason and limits.allows(trial.backend) and is_accurate(trial, tolerances)
    ]
    tie = max((trial.speedup or 0 for trial in eligible), default=0) / _TIE
    return sorted(eligible, key=lambda trial: (-min(trial.speedup or 0, tie), trial.identity))
