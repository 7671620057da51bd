"""Counts of the calls that `on_miss="record"` leaves for offline tuning."""

import atexit
import functools
from collections import Counter
from collections.abc import Mapping

import msgspec

from amdtune.cache.records import Line
from amdtune.cache.results import Results

MAX_RECORDED_CALLS = 50_000


class Recorder:
    """Writes a call at first sight, and its count whenever that has grown by an eighth and when the process ends.

    A server that records for days thus writes a few dozen lines a call.
    """

    def __init__(self, results: Results) -> None:
        self._results = results
        self._seen: Counter[Line] = Counter()
        self._written: dict[Line, int] = {}
        atexit.register(self.flush)

    def note(self, line: Line) -> None:
        """`line` describes a call that is coming for the first time, or again."""
        with self._results.lock:
            if line in self._written:
                return
            if len(self._written) < MAX_RECORDED_CALLS:
                self._write({line: 1})
            else:
                self._results.warn_once("record", f"recorded {MAX_RECORDED_CALLS} distinct calls, and records no more.")

    def count(self, counts: Mapping[Line, int]) -> None:
        """Add the calls of one stay in a scope, first sights included."""
        with self._results.lock:
            counts = {line: count for line, count in counts.items() if line in self._written}
            self._seen.update(counts)
            self._write({line: self._seen[line] for line in counts if self._seen[line] * 8 >= self._written[line] * 9})

    def flush(self) -> None:
        with self._results.lock:
            self._write({line: total for line, total in self._seen.items() if total > self._written[line]})

    def _write(self, totals: Mapping[Line, int]) -> None:
        lines = [msgspec.structs.replace(line, count=n - self._written.get(line, 0)) for line, n in totals.items()]
        self._written.update(totals)
        if lines:
            self._results.add(lines)


@functools.cache
def recorder_for(results: Results) -> Recorder:
    return Recorder(results)
