"""Trials in memory, kept in step with a results file that other processes write too."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from amdtune.cache.file import LOCK_TIMEOUT, BadLine, ResultsFile, decode
from amdtune.cache.machine import Machine
from amdtune.cache.records import STOCK, Identity, Line, Place, Trial, Verdict
from amdtune.folders import cache_folder
from amdtune.ops import Call, TensorSpec

# Seconds. A writer holds the file's lock for milliseconds, unless it has been suspended.
_CALL_PATIENCE, _EXIT_PATIENCE = 2.0, 5.0
_RETRY_PAUSE = 5.0


def default_path() -> Path:
    return _resolved(os.environ.get("AMDTUNE_PERSIST"), os.environ.get("XDG_CACHE_HOME"))


@functools.lru_cache(maxsize=16)  # every entry into a scope asks
def _resolved(chosen: str | None, _cache_home: str | None) -> Path:
    return Path(chosen or cache_folder() / "results.jsonl").expanduser().resolve()


@dataclass(frozen=True, slots=True)
class Entry:
    """All that is known of one key on one machine. Replaced and never changed, so reading needs no lock."""

    call: Call
    result: TensorSpec | None = None
    trials: dict[Identity, Trial] = field(default_factory=dict)

    @property
    def stock(self) -> Trial | None:
        return self.trials.get((STOCK, STOCK, "")) if self.result else None

    def updated(self, line: Line) -> "Entry":
        trials = dict(self.trials)
        for trial in line.trials:
            if not (trial.refused and trial.identity in trials):
                trials[trial.identity] = trial
        return Entry(self.call, line.result or self.result, trials)


@functools.lru_cache(maxsize=256)
def _entry_in(text: bytes) -> Entry:
    line = decode(text)
    assert line.call is not None
    return Entry(line.call).updated(line)


class Entries(Mapping[Place, Entry]):
    """Lines from the file stay text until they are asked for: most never are, and text takes a third of the memory."""

    def __init__(self) -> None:
        self._items: dict[Place, Entry | bytes] = {}

    def __getitem__(self, place: Place) -> Entry:
        item = self._items[place]
        if isinstance(item, Entry):
            return item
        return _entry_in(item)

    def __iter__(self) -> Iterator[Place]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, place: Place, line: Line, text: bytes | None) -> None:
        assert line.call is not None
        if text and place not in self._items:
            self._items[place] = text
        else:
            self._items[place] = (self.get(place) or Entry(line.call)).updated(line)


class Watcher(Protocol):
    def forget(self, key: str | None = None) -> None:
        """Drop what was concluded from this key's trials, or from all."""


class Results:
    """The results under one `persist` path. Trouble with the file is a warning, never the model's failure."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries = Entries()
        self.verdicts: dict[Place, Verdict] = {}
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._file = ResultsFile(path) if path else None
        self._machines: dict[Machine, Machine] = {}  # one object for all the lines of each
        self._unsaved: list[Line] = []
        self._retrying = False  # a thread is there to save them
        self._read_failed = False
        self._warned: set[str] = set()

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None and not self._file.is_foreign

    @property
    def has_unsaved_lines(self) -> bool:
        return bool(self._unsaved)

    def why_unused(self, machine: Machine, key: str) -> str | None:
        """How the machine that has results for this key differs from the one that has none."""
        others = [other.differences(machine) for other in list(self._machines) if (other, key) in self.entries]
        closest = min(filter(None, others), key=len, default=None)
        return f"they were measured with {'; '.join(closest)}" if closest else None

    def refresh(self) -> None:
        """Take in what others have written."""
        if self._file and self._file.has_changed():
            with self.lock:
                self._read(self._file)

    def add(self, lines: Iterable[Line]) -> None:
        """Keep these lines, and save them with any that could not be saved before."""
        with self.lock:
            self.refresh()
            patience = 0 if self._unsaved else _CALL_PATIENCE  # only the first call waits for a lock that is stuck
            for line in lines:
                self._apply(line)
                if self.is_on_disk:
                    self._unsaved.append(line)
            if not self.save(patience):
                self._keep_trying()

    def save(self, patience: float = LOCK_TIMEOUT) -> bool:
        """Write what is unsaved, waiting so many seconds for the file's lock. False if it is worth another try."""
        with self.lock:
            if not (self._file and self.is_on_disk and self._unsaved):
                return True
            try:
                with self._file.lock(patience):
                    if self._read(self._file) and self.is_on_disk:
                        self._file.append(self._unsaved)
                        self._unsaved.clear()
            except OSError as error:  # a lock's timeout is one too
                self.warn_once(
                    "write",
                    f"cannot write {self.path} ({error}). New results stay in memory until it can be written. "
                    "AMDTUNE_PERSIST can name another file.",
                )
            return not self._unsaved

    def after_fork(self) -> None:
        """In the child, which has none of the other threads. What is unsaved is the parent's to save."""
        if self._file and not self.lock.acquire(blocking=False):  # one of them may have been halfway through a line
            self._file.rewind()
        self.lock, self._unsaved, self._retrying = threading.RLock(), [], False

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"amdtune: {message}", stacklevel=2)

    def warn_of_unused(self, why: str) -> None:
        self.warn_once("unused", f"results in {self.path} go unused: {why}. `amdtune tune` measures them again.")

    def _keep_trying(self) -> None:
        """A server may have nothing but hits from now on, and be killed in the end."""

        def retry() -> None:
            while True:
                time.sleep(_RETRY_PAUSE)
                with self.lock:
                    if self.save(patience=0):
                        self._retrying = False
                        return

        if not self._retrying:
            with contextlib.suppress(RuntimeError):  # no thread starts at exit
                threading.Thread(target=retry, name="amdtune-save", daemon=True).start()
                self._retrying = True

    def _read(self, file: ResultsFile) -> bool:
        """Returns whether the file's content is known."""
        first_bad, bad_lines = None, 0
        try:
            if not (file.has_changed() or self._read_failed):
                return True
            if file.has_changed() and file.was_rewritten():
                self._start_over(file)
            for item in file.read() if file.path.exists() else ():
                if isinstance(item, BadLine):
                    first_bad, bad_lines = first_bad or item, bad_lines + 1
                else:
                    self._apply(item, file.text)
        except OSError as error:
            self.warn_once("read", f"cannot read {file.path} ({error}). Results stay in memory.")
            self._read_failed = True
            return False
        self._read_failed = False
        if file.is_foreign:
            self.warn_once("foreign", f"{file.path} is not a results file and is left alone. Results stay in memory.")
        elif first_bad:
            self.warn_once("lines", f"skipped {bad_lines} unreadable line(s) and used the rest. First: {first_bad}")
        return True

    def _start_over(self, file: ResultsFile) -> None:
        file.rewind()
        self.entries, self.verdicts = Entries(), {}
        for watcher in list(self.watchers):
            watcher.forget()
        for line in self._unsaved:
            self._apply(line)

    def _apply(self, line: Line, text: bytes | None = None) -> None:
        if line.verdict:
            self.verdicts[line.machine, line.key] = line.verdict
        if line.call and line.trials:
            self.entries.add((self._machines.setdefault(line.machine, line.machine), line.key), line, text)
            for watcher in list(self.watchers):
                watcher.forget(line.key)


_by_path: dict[Path | None, Results] = {}


def results_at(path: Path | None) -> Results:
    """The process's one object for a resolved path. None gives the results in memory."""
    return _by_path.get(path) or _by_path.setdefault(path, Results(path))


@atexit.register
def _save_all() -> None:
    for results in list(_by_path.values()):
        if results.has_unsaved_lines:
            results.save(_EXIT_PATIENCE)


def _after_fork() -> None:
    for results in _by_path.values():
        results.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
