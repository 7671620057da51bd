"""What a self-test's trials say of each family of candidates. They are kept as any others, a line for each case."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from amdtune.backends.failures import blames_the_environment
from amdtune.backends.native import family_of
from amdtune.cache import STOCK, Line, Trial
from amdtune.cache.file import ResultsFile, encode
from amdtune.ops.cases import Case
from amdtune.tuning.pool import ended_a_worker

_BUILT = "built"  # in place of a backend, in a trial whose name is a file that the backend has built


class Finding(NamedTuple):
    """One family on one case. With no family, it speaks of the whole backend."""

    op: str
    family: str
    case: str
    dtype: str
    right: int  # candidates. A family passes if one is right: the race checks each for itself
    wrong: int
    crashed: bool
    detail: str  # of its first fault


def save(path: Path, line: Line) -> None:
    file = ResultsFile(path)
    with file.lock():
        file.append([line])


def forget_lacks(path: Path) -> None:
    """So that the cases which met a fault of the environment run again."""
    with ResultsFile(path).lock():
        if any(map(_lack_in, lines := _lines_in(path))):
            path.write_bytes(b"".join(encode(line) for line in lines if not _lack_in(line)))


def _lack_in(line: Line) -> str | None:
    """A fault of the environment."""
    return next((trial.reason for trial in line.trials if blames_the_environment(trial.reason)), None)


def _lines_in(path: Path) -> list[Line]:
    with contextlib.suppress(OSError, ValueError):
        return [line for line in ResultsFile(path).read() if isinstance(line, Line)]
    return []


class Findings:
    def __init__(self, lines: Sequence[Line]) -> None:
        self.lack = next(filter(None, map(_lack_in, lines)), None)  # with one, they hold only for this process
        self.done: set[str] = set()  # cases, as text
        self.built: set[Path] = set()
        families: defaultdict[tuple[str, ...], list[Trial]] = defaultdict(list)
        for line in lines:
            for trial in line.trials:
                if trial.backend == STOCK:
                    self.done.add(line.key)
                elif trial.backend == _BUILT:
                    self.built.add(Path(trial.name))
                else:
                    op, case, dtype = line.key.split("-")
                    families[op, family_of(trial.name), case, dtype].append(trial)
        self.all = [_finding(about, trials) for about, trials in families.items()]
        self.losses = [each for each in self.all if each.crashed or not each.right]
        self.failure = next((f"its self-test failed: {each.detail}" for each in self.losses if not each.family), None)

    @classmethod
    def read(cls, path: Path) -> "Findings":
        return cls(_lines_in(path))

    def new_builds(self, files: Iterable[Path]) -> list[Trial]:
        """What to save for those that are not on record yet."""
        return [Trial(_BUILT, str(path)) for path in files if path not in self.built]

    def cover(self, cases: Iterable[Case]) -> bool:
        return bool(self.failure) or self.done.issuperset(map(str, cases))

    @property
    def lost(self) -> str:
        return ", ".join(dict.fromkeys(f"{loss.family} for {loss.op}" for loss in self.losses))

    @property
    def crashes(self) -> str:
        crashed = (loss for loss in self.losses if loss.crashed)
        return "; ".join(f"{loss.family} crashed in its self-test of {loss.op}: {loss.detail}" for loss in crashed)

    def why_barred(self, op: str, family: str, dtype: str) -> str | None:
        for loss in self.losses:
            if (loss.op, loss.family) == (op, family) and (loss.crashed or loss.dtype == dtype):
                return f"it {'crashed' if loss.crashed else 'failed'} in its self-test: {loss.detail}"
        tested = any((each.op, each.family, each.dtype) == (op, family, dtype) for each in self.all)
        return None if tested else f"its self-test did not run it in {dtype}"


def _finding(about: tuple[str, ...], trials: list[Trial]) -> Finding:
    op, family, case, dtype = about
    crash = next((trial.reason for trial in trials if ended_a_worker(trial)), None)
    faults = [f"{t.name}: {t.reason}" if t.name else t.reason for t in trials if t.reason and not ended_a_worker(t)]
    right = sum(not trial.reason for trial in trials)
    return Finding(op, family, case, dtype, right, len(faults), bool(crash), crash or next(iter(faults), ""))
