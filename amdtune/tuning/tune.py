"""The one way into measuring: race what the results lack of a call, and store the trials."""

import contextlib
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from tqdm import tqdm

from amdtune import _private
from amdtune.backends import Candidate, explain
from amdtune.cache import STOCK, Results, Trial, line_at, place_of
from amdtune.cache.attempts import Announce, Attempts, collect_epitaphs
from amdtune.choice import is_miss
from amdtune.ops import OPS, Args, Call
from amdtune.policy import Policy
from amdtune.tuning import timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.entrants import Entrants, entrants, unmeasured
from amdtune.tuning.queue import Queue
from amdtune.tuning.race import Race, is_out_of_memory
from amdtune.tuning.samples import random_args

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


def tune(
    call: Call,
    device: torch.device,
    policy: Policy,
    budget: Budget,
    args: Args | None = None,
    announce: Announce | None = None,
) -> list[Trial]:
    """Returns who is absent from the results, each with its reason. Whatever goes wrong in a race is such a reason.

    With no `args`, random ones stand in. With no `announce`, the candidate that runs is noted beside the results file.
    """
    results, place = policy.results, place_of(call, device)
    with _private.unobserved():
        try:
            args = args or random_args(OPS[call.op], call.args, device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return [_failure(error)]
        stored, setbacks = results.entries.get(place), []
        field = entrants(call, args, policy, stored)
        if is_miss(stored) or field.self_tests or unmeasured(call, policy, stored, field.candidates):
            with contextlib.suppress(OutOfTime), _turn(budget):
                for test in field.self_tests:  # they run while this race compiles
                    test.start()
                setbacks = _race(call, args, policy, budget, field, announce)
                if sum(test.wait(budget.remaining / 2) for test in field.self_tests if call.op in test.ops):
                    field = entrants(call, args, policy, results.entries.get(place))
                    setbacks = _race(call, args, policy, budget, field, announce)
    left = unmeasured(call, policy, results.entries.get(place), field.candidates)
    return [*field.absent, *(Trial(*each.identity, reason="it was not reached") for each in left), *setbacks]


def tune_all(queue: Queue, policy: Policy, budget: Budget) -> None:
    """Here and now. A `Pool` does it in other processes."""
    for calls, device in queue.batches():
        for call in calls:
            tune(call, device, policy, budget)


def is_unfinished(absent: list[Trial]) -> bool:
    """Whether more time or memory would bring one of these into the race."""
    return any(trial.name and not trial.refused for trial in absent)


@contextlib.contextmanager
def _turn(budget: Budget) -> Iterator[None]:
    lock = _lock
    if not (budget.remaining > 0 and lock.acquire(timeout=min(max(budget.remaining, 0), threading.TIMEOUT_MAX))):
        raise OutOfTime
    try:
        with budget.spending():
            yield
    finally:
        lock.release()


def _race(
    call: Call, args: Args, policy: Policy, budget: Budget, field: Entrants, announce: Announce | None
) -> list[Trial]:
    """Stores the trials, and returns the setbacks."""
    device = args[0].device
    results, place = policy.results, place_of(call, device)
    results.refresh()  # another thread or process may have run this race meanwhile
    collect_epitaphs(results)
    stored, key = results.entries.get(place), place[1]
    candidates = unmeasured(call, policy, stored, field.candidates)
    if not (candidates or is_miss(stored)) or _setbacks[results, key] >= _MAX_SETBACKS:
        return []
    with Attempts(results) as attempts, _progress(key, len(candidates), budget) as advance:

        def on_attempt(candidate: Candidate | None) -> None:
            epitaph = None
            if candidate:
                advance()
                epitaph = line_at(place, call, Trial(*candidate.identity, reason="the process died while it ran"))
            (announce or attempts.announce)(epitaph)

        race = Race(call, args, policy, budget, on_attempt)
        try:
            with timing.on_device(device):
                race.run(candidates, timing.timer_for(device, sum(spec.nbytes for spec in call.tensors)))
        except OutOfTime:
            pass
        except Exception as error:
            race.setbacks.append(_failure(error))
            logger.warning("could not tune %s: %s", key, explain(error))
        finally:
            _setbacks.update([(results, key)] * bool(race.setbacks))
            if race.trials:
                refusals = [t for t in field.absent if t.refused and not (stored and t.identity in stored.trials)]
                results.add([line_at(place, call, *race.trials, *refusals, result=race.result)])
                logger.info("tuned %s: %s", key, ", ".join(map(_in_brief, race.trials)))
    return race.setbacks


def _failure(error: BaseException) -> Trial:
    return Trial(STOCK, STOCK, reason=f"the race failed: {explain(error)}")


def _in_brief(trial: Trial) -> str:
    return f"{trial.backend}/{trial.name} {f'{trial.time * 1e6:.1f} us' if trial.time else 'set aside'}"


@contextlib.contextmanager
def _progress(key: str, candidates: int, budget: Budget) -> Iterator[Callable[[], object]]:
    """Yields what to call for each candidate. Off a terminal, progress goes to the log."""
    if not (candidates and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    title = f"amdtune: tuning for {budget.spent:.0f} s, now {key[:60]}"
    delay = max(0, _QUIET_SECONDS - budget.spent)
    with tqdm(desc=title, total=candidates, leave=False, delay=delay, bar_format="{desc} {n}/{total}") as bar:
        yield lambda: bar.update(bar.n < candidates)
