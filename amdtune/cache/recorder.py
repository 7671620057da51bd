"""Counts of the calls that `on_miss="record"` leaves for offline tuning."""

import atexit
import functools
import os
import sys
from collections import Counter
from collections.abc import Mapping

import msgspec

from amdtune.cache.records import Line
from amdtune.cache.results import Results

MAX_RECORDED_CALLS = 50_000
_CALLS_BETWEEN_SAVES = 1024  # a server may never leave its scope, and be killed in the end


class Recorder:
    """Writes a call at first sight, and its count whenever that has grown by an eighth and when the process ends.

    A server that records for days thus writes a few dozen lines a call.
    """

    def __init__(self, results: Results) -> None:
        self._results = results
        self._seen: Counter[Line] = Counter()
        self._written: dict[Line, int] = {}
        self._changed: dict[Line, None] = {}
        atexit.register(self.flush)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_counts_to_parent)

    def count(self, line: Line) -> None:
        """The call that `line` describes has come once more."""
        with self._results.lock:
            if line not in self._written and len(self._written) >= MAX_RECORDED_CALLS:
                self._results.warn_once("record", f"recorded {MAX_RECORDED_CALLS} distinct calls, and records no more.")
                return
            self._seen[line] += 1
            self._changed[line] = None
            if line not in self._written:
                self._write({line: 1})
            elif not self._seen[line] % _CALLS_BETWEEN_SAVES:
                self.save()

    def save(self) -> None:
        with self._results.lock:
            changed, self._changed = self._changed, {}
            self._write({line: self._seen[line] for line in changed if self._seen[line] * 8 >= self._written[line] * 9})

    def flush(self) -> None:
        with self._results.lock:
            self._write({line: total for line, total in self._seen.items() if total > self._written[line]})

    def _leave_counts_to_parent(self) -> None:
        self._written, self._changed = dict(self._seen), {}

    def _write(self, totals: Mapping[Line, int]) -> None:
        lines = [msgspec.structs.replace(line, count=n - self._written.get(line, 0)) for line, n in totals.items()]
        self._written.update(totals)
        if lines:
            self._results.add(lines)


@functools.cache
def recorder_for(results: Results) -> Recorder:
    return Recorder(results)
