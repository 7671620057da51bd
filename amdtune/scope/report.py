"""Reports: what ran where, and why."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from amdtune.cache import STOCK, Trial
from amdtune.choice import FASTEST, NOT_WORTH_IT, UNBEATEN, Choice
from amdtune.forms import overhead
from amdtune.forms.race import BaseRace
from amdtune.intercept.tally import Tally
from amdtune.ops import Call
from amdtune.tuning.queue import rough_cost

TRIAL_HEADERS = ("candidate", "time (us)", "host", "device", "speed-up", "error", "reason")

BORROWED = "borrowed from a race at another size; its times are estimates"

_ROWS_SHOWN, _REASONS_SHOWN = 40, 5
_COSTLY_SHARE = 0.01  # of all the calls' rough cost
# The share of a scope's time that the GPU spends in tuned ops. Between these two, it may run other ops, or wait.
_WAITING_SHARE, _BUSY_SHARE = 0.4, 0.8


@dataclass(frozen=True)
class Row:
    """One distinct call."""

    op: str
    shapes: tuple[tuple[int, ...], ...]  # of the tensor arguments
    dtype: str
    calls: int
    backend: str | None  # the winner's; None if untuned
    candidate: str | None
    speedup: float | None
    time: float | None  # seconds for one call
    time_saved: float  # seconds, over all calls
    trials: tuple[Trial, ...]
    note: str | None  # why it is untuned, or why a winner did not run
    borrowed: bool = False  # its trials are of another size, and its times are scaled from those
    rough_cost: int = 0  # of one call, from its sizes. It ranks the calls that were never timed

    @classmethod
    def of(cls, choice: Choice, calls: int, time_saved: float) -> "Row":
        call, winner = choice.call, choice.winner
        return cls(
            op=call.op,
            shapes=tuple(spec.shape for spec in call.tensors),
            dtype=call.tensors[0].dtype,
            calls=calls,
            backend=winner.backend if winner else None,
            candidate=winner.name if winner else None,
            speedup=winner.speedup if winner else None,
            time=winner.time if winner else None,
            time_saved=time_saved,
            trials=choice.trials,
            note=(BORROWED if choice.borrowed else None) if choice.reason in (FASTEST, UNBEATEN) else choice.reason,
            borrowed=choice.borrowed,
            rough_cost=_rough_cost(call),
        )


def _rough_cost(call: Call) -> int:
    try:
        return rough_cost(call)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):  # it is of a form that we pass on
        return sum(spec.nbytes for spec in call.tensors)


def _why_not_raced(row: Row) -> str | None:
    if row.backend is None:
        return row.note
    rivals = [trial for trial in row.trials if trial.backend != STOCK]
    if any(trial.checks for trial in rivals):
        return None
    if any(trial.reason == NOT_WORTH_IT for trial in rivals):
        return NOT_WORTH_IT
    refusals = [f" ({trial.backend}: {trial.reason})" for trial in rivals if trial.refused]
    return "no candidate has run it" + "".join(refusals[:1])


@dataclass(frozen=True)
class PassedOn:
    """The calls of one op that were left to stock without a race, for one reason."""

    op: str
    reason: str
    calls: int
    share: float  # of the rough cost of all calls in the report
    costliest: Row

    def __str__(self) -> str:
        example = f"{self.costliest.dtype} {shapes_text(self.costliest)}"
        return printable(f"{self.share:4.0%} in {self.calls} of {self.op}, such as {example}: {self.reason}")


@dataclass(frozen=True)
class WholeCall:
    """How a decorated callable runs for one signature."""

    callable: str
    signature: str
    form: str | None  # "stock", "intercept", "graph" or a compiled one, perhaps "+channels_last". None if racing
    times: Mapping[str, float]  # seconds for a whole call, by form
    notes: tuple[str, ...]

    @classmethod
    def of(cls, race: BaseRace) -> "WholeCall":
        form = race.winner.name if race.winner else None
        return cls(race.name, race.shapes, form, race.times, tuple(dict.fromkeys(race.notes)))

    def __str__(self) -> str:
        verdict = {None: "still racing", "stock": "stepped aside and runs stock"}.get(self.form, f"runs as {self.form}")
        times = ", ".join(f"{form} {duration_text(seconds)}" for form, seconds in self.times.items())
        signature = self.signature if len(self.signature) < 80 else self.signature[:77] + "..."
        return printable("; ".join(filter(None, [f"{self.callable}({signature}): {verdict}", times, *self.notes])))


@dataclass(frozen=True)
class Report:
    rows: list[Row]  # by time saved, then by time spent
    unlisted_calls: int = 0  # calls beyond the bound on distinct ones
    whole_calls: Sequence[WholeCall] = ()
    time_intercepting: float = 0.0  # seconds of host time, estimated from counts
    host_bound: bool | None = None  # whether the GPU mostly waits for launches; None if no call ran on one
    may_be_host_bound: bool = False  # it is too close to tell, and the winners' gain is small
    time_tuning: float = 0.0  # seconds that calls waited for tuning and compiling
    runs: int = 0  # whole calls, or entries into a block, in which a winner saved time

    @property
    def time_saved(self) -> float:
        """Seconds, by the trials' times."""
        return sum(row.time_saved for row in self.rows)

    @property
    def net_time_saved(self) -> float:
        """Interception costs nothing while the GPU is the slower side."""
        return self.time_saved - (0 if self.host_bound is False else self.time_intercepting)

    @property
    def passed_on(self) -> list[PassedOn]:
        """The costliest first."""
        total, groups = sum(map(_cost_of_all_calls, self.rows)) or 1, defaultdict(list)
        for row in sorted(self.rows, key=_cost_of_all_calls, reverse=True):
            if reason := _why_not_raced(row):
                groups[row.op, reason].append(row)
        found = [
            PassedOn(*kind, sum(row.calls for row in rows), sum(map(_cost_of_all_calls, rows)) / total, rows[0])
            for kind, rows in groups.items()
        ]
        return sorted(found, key=lambda each: -each.share)

    def _costly_and_untuned(self) -> list[str]:
        costly = [f"  {each}" for each in self.passed_on[:_REASONS_SHOWN] if each.share >= _COSTLY_SHARE]
        return ["Costly calls that were not raced, with their share of the work by size:", *costly] if costly else []

    def __str__(self) -> str:
        return "\n".join([*self._table(), *self._costly_and_untuned(), *map(str, self.whole_calls), *self._balance()])

    def _balance(self) -> Iterator[str]:
        if not self.rows:
            return
        saved = f"Winners saved {self.time_saved * 1e3:.2f} ms in {sum(row.calls for row in self.rows)} calls"
        hidden = ", hidden behind the GPU's work" if self.host_bound is False and not self.may_be_host_bound else ""
        cost = f"; intercepting took about {self.time_intercepting * 1e3:.2f} ms{hidden}"
        yield saved + (cost if self.time_intercepting else "") + "."
        if self.time_tuning:
            yield f"Calls waited {duration_text(self.time_tuning)} for tuning. {self._repayment()}"
        if self.net_time_saved < 0 and not self.whole_calls:
            yield (
                "Intercepting is a net loss, and a `with` scope can step aside only from modules. Decorate the "
                "function with @amdtune.tuned, which stops intercepting where it does not pay."
            )
        if self.may_be_host_bound and not self.whole_calls:
            yield (
                "Intercepting may be a net loss: if the host is the slower side, faster kernels gain nothing. Decorate "
                "the function with @amdtune.tuned, which times whole calls and intercepts only if that pays."
            )
        if self.host_bound and not any("graph" in (call.form or "") for call in self.whole_calls):
            yield (
                "This code is host-bound: the GPU mostly waits for launches, so faster kernels gain little. "
                "@amdtune.tuned(graph=True) replays all of a call's launches at once."
            )

    def _repayment(self) -> str:
        if self.net_time_saved >= self.time_tuning:
            return "That is repaid."
        if self.net_time_saved <= 0:
            return "No run has repaid any of that yet."
        runs = math.ceil(self.time_tuning / self.net_time_saved * max(1, self.runs))
        return f"About {runs} runs repay that."

    def _table(self) -> list[str]:
        if not self.rows and self.whole_calls:  # they run as stock or as graphs, whose calls no mode sees
            return []
        if not self.rows:
            return [
                "amdtune saw no call that it could tune. Perhaps the model has not run yet, or is entered through a "
                "method that is not covered: decorate that method. A `with` block does not cover new threads, no scope "
                "covers compiled code, and AMDTUNE_DISABLE turns all off."
            ]
        lines = [table_of(self.rows[:_ROWS_SHOWN])]
        if hidden := self.rows[_ROWS_SHOWN:]:
            lines.append(f"... and {len(hidden)} more in `.rows`")
        if self.unlisted_calls:
            lines.append(f"... and {self.unlisted_calls} calls at sizes too many to list")
        return lines


def duration_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if round(seconds, 3) >= 1 else f"{seconds * 1e3:.3g} ms"


def printable(text: str) -> str:
    """Names come from files and plug-ins. A control character in one must not reach the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shapes_text(row: Row) -> str:
    return " ".join("x".join(map(str, shape)) or "()" for shape in row.shapes)


def winner_text(row: Row) -> str:
    return "untuned" if row.backend is None else "/".join(dict.fromkeys([row.backend, row.candidate or ""]))


def table_of(rows: Sequence[Row], first_columns: Mapping[str, list[str]] | None = None) -> str:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    marks = {note: f" [{number}]" for number, note in enumerate(notes, 1)}
    columns = {
        **(first_columns or {}),
        "op": [printable(row.op) for row in rows],
        "shapes": [shapes_text(row) for row in rows],
        "dtype": [printable(row.dtype) for row in rows],
        "calls": [str(row.calls) for row in rows],
        "winner": [printable(winner_text(row)) + marks.get(row.note or "", "") for row in rows],
        "time (us)": [_microseconds(row.time) for row in rows],
        "speed-up": [f"{row.speedup:.2f}" if row.speedup else "" for row in rows],
        "saved (ms)": [f"{row.time_saved * 1e3:.2f}" if row.time_saved else "" for row in rows],
    }
    align = ["left" if name in ("op", "shapes", "dtype", "winner") else "right" for name in columns]
    table = tabulate(columns, "keys", disable_numparse=True, colalign=align)
    return "\n".join([table, *(f"{mark.strip()} {printable(note)}" for note, mark in marks.items())])


def trial_cells(trial: Trial) -> list[str]:
    return [
        printable("/".join(dict.fromkeys(filter(None, [trial.backend, trial.name])))),
        *map(_microseconds, (trial.time, trial.host_time, trial.device_time)),
        f"{trial.speedup:.2f}" if trial.speedup else "",
        "" if trial.error is None else f"{trial.error:.1e}",
        printable(trial.reason or ""),
    ]


def _microseconds(seconds: float | None) -> str:
    return f"{seconds * 1e6:.1f}" if seconds else ""


def _cost_of_all_calls(row: Row) -> int:
    return row.rough_cost * row.calls


def importance(row: Row) -> tuple[float, float, int]:
    return -row.time_saved, -(row.time or 0) * row.calls, -_cost_of_all_calls(row)


def report_of(tally: Tally) -> Report:
    rows = sorted((Row.of(*count) for count in tally.counts.values()), key=importance)
    on_gpu = any(call.device != "cpu" and count.choice.winner for call, count in tally.counts.items())
    busy, seconds = tally.kernel_time(on_cpu_too=False), tally.seconds_when_warm
    host_bound = busy < _WAITING_SHARE * seconds if on_gpu else None
    intercepting = overhead.time_intercepting(tally)
    gains_little = tally.time_saved < overhead.CLEAR_GAIN * intercepting
    in_doubt = host_bound is False and busy < _BUSY_SHARE * seconds and gains_little
    whole_calls = list(map(WholeCall.of, tally.races))
    return Report(
        rows, tally.unlisted_calls, whole_calls, intercepting, host_bound, in_doubt, tally.seconds_tuning, tally.runs
    )
