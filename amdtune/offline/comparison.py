"""Did it help? Running a job with tuning off and on, and putting the answer in words."""

import math
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from amdtune.offline.outputs import Outputs, difference
from amdtune.offline.privacy import without_paths
from amdtune.scope.report import duration_text

_MARGIN = 1.02  # a smaller gain is none
_CLEAR_SHARE = 0.9
_MOST_SETTLING_RUNS = 20
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_ENOUGH_SECONDS = 20  # of timed runs, after which the fewest rounds will do


class Run(NamedTuple):
    seconds: float
    seconds_tuning: float
    is_settled: bool  # nothing was tuned in it, and the next would run alike
    machine: str
    winners: Sequence[str] | None  # None if amdtune saw no call
    # Of a run that was watched, and is therefore not timed.
    outputs: Outputs
    peak_memory: int | None


Side = Callable[[bool], Run]  # runs the job once. The argument says whether to watch it


@dataclass(frozen=True)
class Comparison:
    """It prints with no path, and no name from the user's code, so that it can go into a bug report."""

    stock_times: tuple[float, ...]  # seconds, for each timed run
    times: tuple[float, ...]
    error: float | None  # relative to an output's largest element. None if the job has no outputs
    stock_error: float | None  # the same, between two of stock's runs
    time_tuning: float  # seconds. Results that were stored before cost none
    stock_peak_memory: int | None  # bytes that torch reserved on the GPU. None with no GPU
    peak_memory: int | None
    machine: str
    policy: str
    winners: tuple[str, ...]  # those that saved most
    notes: tuple[str, ...] = ()

    @property
    def stock_time(self) -> float:
        return statistics.median(self.stock_times)

    @property
    def time(self) -> float:
        return statistics.median(self.times)

    @property
    def speedup(self) -> float:
        return self.stock_time / self.time

    @property
    def runs_to_repay(self) -> int | None:
        """None if there is no gain that is clear of the noise."""
        if not _is_faster(self.times, self.stock_times):
            return None
        return math.ceil(self.time_tuning / (self.stock_time - self.time))

    def __str__(self) -> str:
        rows = [
            [f"time (median of {len(self.times)})", duration_text(self.stock_time), duration_text(self.time)],
            ["fastest, slowest", _range(self.stock_times), _range(self.times)],
            ["peak GPU memory", _size(self.stock_peak_memory), _size(self.peak_memory)],
        ]
        version = sys.modules["amdtune"].__version__
        lines = [self._verdict(), self._accuracy(), *self.notes, ""]
        lines += [tabulate(rows, ["", "stock", "tuned"], disable_numparse=True), ""]
        lines += ["Winners that saved most:", *(f"  {each}" for each in self.winners), ""] if self.winners else []
        lines += [f"amdtune {version} ({self.policy}), Python {platform.python_version()}, {platform.system()}"]
        return without_paths("\n".join([*lines, self.machine]))

    def _verdict(self) -> str:
        tuning = f"Tuning took {duration_text(self.time_tuning)}"
        if (runs := self.runs_to_repay) is not None:
            repaid = "1 run repays" if runs == 1 else f"{runs} runs repay"
            cost = f"{tuning}, which {repaid}." if runs else "Nothing needed tuning, so there is no wait to repay."
            return f"Speed-up: {self.speedup:.2f} times. {cost}"
        how = "tuned is slower" if _is_faster(self.stock_times, self.times) else "too close to tell from noise"
        cost = f" {tuning}, which no number of runs repays." if self.time_tuning else ""
        return f"No gain: the speed-up is {self.speedup:.2f}, {how}.{cost}"

    def _accuracy(self) -> str:
        if self.error is None:
            return "Error: not measured, as the job gave no tensor, array, image, number or text."
        if self.stock_error:
            return f"Error: {_error(self.error)}. But stock also differs from run to run: {_error(self.stock_error)}."
        return f"Error: {_error(self.error)}."


def alternate(stock: Side, tuned: Side, policy: Mapping[str, object], notes: Sequence[str] = ()) -> Comparison:
    """Stock is watched before any tuning, so that it has none of the tuned side's memory."""
    first, expected = stock(True), stock(True)
    untimed = [tuned(False)]
    while not untimed[-1].is_settled and len(untimed) < _MOST_SETTLING_RUNS:
        untimed.append(tuned(False))
    if not untimed[-1].is_settled:
        notes = [*notes, f"Tuning had not settled after {len(untimed)} runs, so the gain may yet grow."]
    watched = tuned(True)
    if watched.winners is None:
        notes = [*notes, "amdtune saw no call that it could tune. It does not look inside compiled code."]
    deadline = time.monotonic() + _ENOUGH_SECONDS
    stock_runs: list[Run] = []
    runs: list[Run] = []
    while len(runs) < _MOST_ROUNDS:
        for side, record in [(stock, stock_runs), (tuned, runs)][:: -1 if len(runs) % 2 else 1]:
            record.append(side(False))
        if len(runs) >= _FEWEST_ROUNDS and time.monotonic() >= deadline:
            break
    return Comparison(
        stock_times=tuple(run.seconds for run in stock_runs),
        times=tuple(run.seconds for run in runs),
        error=difference(watched.outputs, expected.outputs),
        stock_error=difference(first.outputs, expected.outputs),
        time_tuning=sum(run.seconds_tuning for run in [*untimed, watched, *runs]),
        stock_peak_memory=expected.peak_memory,
        peak_memory=watched.peak_memory,
        machine=watched.machine,
        policy=_in_words(policy),
        winners=tuple(watched.winners or ()),
        notes=tuple(notes),
    )


def _is_faster(these: Sequence[float], those: Sequence[float]) -> bool:
    """By the margin, and in nearly all pairs of runs."""
    wins = statistics.mean(this < that for this in these for that in those)
    return wins >= _CLEAR_SHARE and statistics.median(these) * _MARGIN < statistics.median(those)


def _in_words(policy: Mapping[str, object]) -> str:
    shown = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in policy.items()}
    settings = [f"{name}={value!r}" for name, value in shown.items() if value is not None and name != "persist"]
    return ", ".join(settings) or "default policy"


def _error(error: float) -> str:
    if error == math.inf:
        return "the outputs differ in text, in shape, or in what is finite"
    return f"up to {error:.1e} of an output's largest element" if error else "none, the outputs are identical"


def _range(times: Sequence[float]) -> str:
    return f"{duration_text(min(times))}, {duration_text(max(times))}"


def _size(size: int | None) -> str:
    return "no GPU" if size is None else f"{size / 2**20:.0f} MiB"
