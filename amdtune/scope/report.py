"""Reports: what ran where, and why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tabulate import tabulate

from amdtune.cache import Trial
from amdtune.intercept.frame import MAX_DISTINCT_CALLS, Decision
from amdtune.ops import Call

_ROWS_SHOWN = 40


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

    @classmethod
    def of(cls, decision: Decision, calls: int, time_saved: float) -> "Row":
        call, winner = decision.call, decision.winner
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
            trials=decision.trials,
            note=decision.note,
        )


@dataclass(frozen=True)
class Report:
    rows: list[Row]  # by time saved, then by time spent
    unlisted_calls: int = 0  # calls beyond the bound on distinct ones

    @property
    def time_saved(self) -> float:
        """Seconds, by the trials' times."""
        return sum(row.time_saved for row in self.rows)

    def __str__(self) -> str:
        if not self.rows:
            return "amdtune saw no call that it could tune. A scope covers neither new threads nor compiled code."
        notes = list(dict.fromkeys(row.note for row in self.rows[:_ROWS_SHOWN] if row.note))
        headers = ["op", "shapes", "dtype", "calls", "winner", "time (us)", "speed-up", "saved (ms)"]
        cells = [_cells(row, notes) for row in self.rows[:_ROWS_SHOWN]]
        align = ["left"] * 3 + ["right", "left"] + ["right"] * 3
        lines = [tabulate(cells, headers, disable_numparse=True, colalign=align)]
        if hidden := self.rows[_ROWS_SHOWN:]:
            lines.append(f"... and {len(hidden)} more in `.rows`")
        if self.unlisted_calls:
            lines.append(f"... and {self.unlisted_calls} calls beyond the first {MAX_DISTINCT_CALLS} distinct ones")
        lines += [f"[{number}] {printable(note)}" for number, note in enumerate(notes, 1)]
        lines.append(f"Winners saved {self.time_saved * 1e3:.2f} ms in {sum(row.calls for row in self.rows)} calls.")
        return "\n".join(lines)


def printable(text: str) -> str:
    """Names come from files and plug-ins. A control character in one must not reach the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _cells(row: Row, notes: list[str]) -> list[str]:
    winner = "untuned" if row.backend is None else "/".join(dict.fromkeys([row.backend, row.candidate or ""]))
    return [
        printable(row.op),
        " ".join("x".join(map(str, shape)) or "()" for shape in row.shapes),
        printable(row.dtype),
        str(row.calls),
        printable(winner) + (f" [{notes.index(row.note) + 1}]" if row.note else ""),
        f"{row.time * 1e6:.1f}" if row.time else "",
        f"{row.speedup:.2f}" if row.speedup else "",
        f"{row.time_saved * 1e3:.2f}" if row.time_saved else "",
    ]


def sorted_rows(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row.time_saved, -(row.time or 0) * row.calls))


@dataclass(slots=True)
class _Line:
    decision: Decision  # the latest, unless that is untuned and an earlier one is not
    calls: int = 0
    time_saved: float = 0.0


class Tally:
    """The running totals behind a report."""

    def __init__(self) -> None:
        self._lines: dict[Call, _Line] = {}
        self._unlisted = 0

    def add(self, counts: Mapping[Decision | None, int]) -> None:
        for decision, calls in counts.items():
            if decision is None:
                continue
            line = self._lines.get(decision.call)
            if line is None:
                if len(self._lines) >= MAX_DISTINCT_CALLS:
                    self._unlisted += calls
                    continue
                line = self._lines[decision.call] = _Line(decision)
            elif decision is not line.decision:
                line.decision = max(decision, line.decision, key=lambda each: (each.winner is not None, each.serial))
            line.calls += calls
            if (winner := decision.winner) and winner.time and winner.stock_time:
                line.time_saved += calls * (winner.stock_time - winner.time)

    def report(self, still_open: Iterable[Mapping[Decision | None, int]]) -> Report:
        total = Tally()
        total._lines = {call: _Line(line.decision, line.calls, line.time_saved) for call, line in self._lines.items()}
        total._unlisted = self._unlisted
        for counts in still_open:
            total.add(counts)
        rows = (Row.of(line.decision, line.calls, line.time_saved) for line in total._lines.values())
        return Report(sorted_rows(rows), total._unlisted)
