"""Tuning a call into a table: what is left to measure, one race at a time, and storing its trials."""

import contextlib
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from tqdm import tqdm

from amdtune import _private
from amdtune.backends import Candidate, Kernel, backend_names, explain, offers, registry
from amdtune.backends.selftest.gate import Gate
from amdtune.cache import FORMAT, STOCK, Entry, Line, Results, Trial, machine_of
from amdtune.cache.attempts import Attempts, collect_epitaphs
from amdtune.ops import OPS, Args, Call, TensorSpec, key_of
from amdtune.tuning import timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.choose import Limits, is_accurate
from amdtune.tuning.conform import completed
from amdtune.tuning.race import Race

Noting: TypeAlias = Callable[[Line], contextlib.AbstractContextManager[None]]

logger = logging.getLogger("amdtune")

_QUIET_SECONDS = 2  # of tuning, before a terminal gets a progress line
_MAX_SETBACKS = 3  # races of one key that a process may lose to a lack of memory, or every call would race again

# One race at a time in the process, on whichever device: two would compete for the interpreter and skew host times.
_lock = threading.RLock()
_setbacks: Counter[tuple[Results, str]] = Counter()


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_after_fork)


class Job:
    """One exact call, to be tuned into a table under a policy's limits."""

    def __init__(self, call: Call, args: Args, table: Results, limits: Limits, noting: Noting | None = None) -> None:
        """`noting` is entered around each run of a candidate, with the line to store should the process die there.
        By default that line is left beside the results file."""
        self._noting = noting
        self.call, self.args, self.table, self.limits = call, args, table, limits
        self.key, self.machine = key_of(call), machine_of(args[0].device)
        self.absent: dict[tuple[str, str], Trial] = {}  # who did not run this time, and why
        self.unfinished = False  # more time or memory could change the outcome

    @property
    def entry(self) -> Entry | None:
        return self.table.entries.get((self.machine, self.key))

    @property
    def is_miss(self) -> bool:
        entry = self.entry
        return entry is None or entry.stock is None

    def line(self, *trials: Trial, **fields: Any) -> Line:
        return Line(FORMAT, self.key, self.machine, self.call, trials=trials, **fields)

    def accepting(self, backend: str, stored: Trial | None = None) -> list[Candidate]:
        """The backend's candidates that take this call. Given a stored trial, only its candidate is asked."""
        candidates, unusable = offers(backend, self.call.op, self.args, self.limits.backends is not None)
        if unusable:
            self._note(Trial(backend, "", reason=unusable))
        accepting = []
        for candidate in [c for c in candidates if c.identity == stored.identity] if stored else self._open(candidates):
            if not (reason := candidate.refusal(self.args)):
                accepting.append(candidate)
            elif stored or not candidate.one_of_many:
                self._note(Trial(*candidate.identity, reason=reason, refused=True))
        return accepting

    @property
    def expected(self) -> TensorSpec:
        """Stock's result for this exact call, known without running stock. The call must be no miss."""
        entry = self.entry
        assert entry is not None
        assert entry.result is not None
        return entry.result.resized(OPS[self.call.op].result_shape(*self.call.args))

    def kernel_of(self, trial: Trial) -> Kernel | None:
        """What a hit runs for a stored trial; None if that candidate is gone, or refuses this exact call."""
        with _private.unobserved():
            candidate = next(iter(self.accepting(trial.backend, trial)), None)
            if candidate is None:
                return None
            return completed(self.call, candidate.build(self.expected, *self.args), self.expected, trial.reuses_result)

    def why_outdated(self, trial: Trial) -> str | None:
        """Why a stored winner is not among today's candidates, unless it only refuses this exact call."""
        candidates, unusable = offers(trial.backend, self.call.op, self.args, True)
        versions = {candidate.version for candidate in candidates}
        measured = {
            version for backend, _, version in (self.entry.trials if self.entry else ()) if backend == trial.backend
        }
        if versions & measured:
            return None
        if versions:
            return f"they were measured with {trial.backend} version {trial.version!r}, not {min(versions)!r}"
        return f"their winner's backend {trial.backend} is not usable here: {unusable or 'it is not registered'}"

    def tune(self, budget: Budget) -> None:
        """Measure what the table lacks. Whatever goes wrong in there is a reason in `absent`, not an exception."""
        with _private.unobserved():
            candidates, untested = self._entrants()
            if not (self.is_miss or self._unmeasured(candidates) or untested):
                return
            lock = _lock
            if budget.remaining > 0 and lock.acquire(timeout=min(max(budget.remaining, 0), threading.TIMEOUT_MAX)):
                try:
                    with budget.spending():
                        for gate in untested:  # they run while this race compiles
                            gate.start()
                        self._race(candidates, budget)
                        if sum(gate.wait(budget.remaining / 2) for gate in untested if self.call.op in gate.ops):
                            candidates, _ = self._entrants()
                            self._race(candidates, budget)
                finally:
                    lock.release()
        left = self._unmeasured(candidates)
        self.unfinished = self.is_miss or bool(left)
        for candidate in left:
            self.absent.setdefault(candidate.identity[:2], Trial(*candidate.identity, reason="it was not reached"))

    def _entrants(self) -> tuple[list[Candidate], list[Gate]]:
        """The candidates that may race, and the self-tests that are worth starting for more."""
        candidates, untested = [], []
        measured = {backend for backend, _, _ in self.entry.trials} if self.entry else set()
        for name in filter(self.limits.allows, backend_names()):
            self.absent.pop((name, ""), None)
            gate = registry.untested(name, self.args[0].device, self.limits.backends is not None)
            if gate is None:
                candidates += self.accepting(name)
            elif self.call.op in gate.ops and name not in measured:
                untested.append(gate)
                self._note(Trial(name, "", reason=registry.UNTESTED))
            elif self.is_miss:
                untested.append(gate)
        return candidates, untested

    def _note(self, trial: Trial) -> None:
        self.absent[trial.backend, trial.name] = trial

    def _unmeasured(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        entry = self.entry
        if entry is None:
            return list(candidates)
        tolerances = self.limits.tolerances_for(self.call, entry.result) if entry.result else ()

        def is_measured(trial: Trial | None) -> bool:
            if trial is None or trial.refused:
                return False
            return bool(trial.time or trial.reason or not is_accurate(trial, tolerances))

        return [c for c in self._open(candidates) if not is_measured(entry.trials.get(c.identity))]

    def _open(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Without the solutions of a library that has been searched: only those that qualified have a trial."""
        trials = self.entry.trials.values() if self.entry else ()
        searched = {(trial.backend, trial.version) for trial in trials if trial.checks}
        return [c for c in candidates if not (c.one_of_many and (c.backend, c.version) in searched)]

    def _race(self, candidates: Sequence[Candidate], budget: Budget) -> None:
        self.table.refresh()  # another thread or process may have run this race meanwhile
        collect_epitaphs(self.table)
        candidates = self._unmeasured(candidates)
        if not (candidates or self.is_miss) or _setbacks[self.table, self.key] >= _MAX_SETBACKS:
            return
        device = self.args[0].device
        with Attempts(self.table) as attempts, _progress(self.key, candidates, budget) as bar, _on(device):

            def running(candidate: Candidate) -> contextlib.AbstractContextManager[None]:
                bar.update(bar.n < len(candidates))
                return (self._noting or attempts.noting)(
                    self.line(Trial(*candidate.identity, reason="the process died while it ran"))
                )

            race = Race(self.call, self.limits, budget, running)
            try:
                race.run(self.args, candidates, timing.timer_for(device, sum(t.nbytes for t in self.call.tensors)))
            except OutOfTime:
                pass
            except Exception as error:
                race.setbacks.append(Trial(STOCK, STOCK, reason=f"the race failed: {explain(error)}"))
                logger.warning("could not tune %s: %s", self.key, explain(error))
            finally:
                self._store(race)

    def _store(self, race: Race) -> None:
        if race.setbacks:
            _setbacks[self.table, self.key] += 1
        for trial in race.setbacks:
            self._note(trial)
        if race.verdicts:
            known = self.entry.trials if self.entry else {}
            refusals = [trial for trial in self.absent.values() if trial.refused and trial.identity not in known]
            self.table.add([self.line(*race.verdicts, *refusals, result=race.result)])
            times = (
                f"{t.backend}/{t.name} {f'{t.time * 1e6:.1f} us' if t.time else 'set aside'}" for t in race.verdicts
            )
            logger.info("tuned %s: %s", self.key, ", ".join(times))


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class _NoBar:
    n = 0

    def update(self, steps: int) -> None:
        """Off a terminal, progress goes to the log."""


@contextlib.contextmanager
def _progress(key: str, candidates: Sequence[Candidate], budget: Budget) -> Iterator[Any]:
    if not (candidates and sys.stderr and sys.stderr.isatty()):
        yield _NoBar()
        return
    title = f"amdtune: tuning for {budget.spent:.0f} s, now {key[:60]}"
    delay = max(0, _QUIET_SECONDS - budget.spent)
    with tqdm(desc=title, total=len(candidates), leave=False, delay=delay, bar_format="{desc} {n}/{total}") as bar:
        yield bar
