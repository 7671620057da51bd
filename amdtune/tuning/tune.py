"""The one way into measuring: race what the results lack of a call, and store the trials."""

import contextlib
import dataclasses
import logging
from collections import Counter
from typing import NamedTuple

import torch

from amdtune import _private
from amdtune.backends import Candidate
from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.cache import STOCK, Entry, Place, Results, Trial, line_at
from amdtune.cache.attempts import Announce, Attempts, collect_epitaphs
from amdtune.cache.families import families_of
from amdtune.choice import by_time, is_miss, judged
from amdtune.ops import OPS, Args, Call
from amdtune.policy import Policy
from amdtune.tuning import memory, timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.devices import on_device
from amdtune.tuning.entrants import Entrants, Thrift, entrants, track_records, unmeasured
from amdtune.tuning.progress import progress
from amdtune.tuning.race import Race
from amdtune.tuning.samples import random_args
from amdtune.tuning.stock import Stock

logger = logging.getLogger("amdtune")

NO_ROOM = Trial(STOCK, STOCK, reason="its race does not fit in the memory that is free")

_DIED = "the process died while it ran"
_MAX_SETBACKS = 3  # races of one key that a process may lose to its environment, or every call would race again
_UNPROVEN = 1.1  # the track record of a candidate that has none

_setbacks: Counter[tuple[Results, str]] = Counter()


class Terms(NamedTuple):
    """What sets a race apart from the usual one."""

    hot: bool = False  # the call has earned a race for its size alone
    stock_failed: bool = False  # on the user's own call
    thrift: Thrift | None = None


def tune(
    call: Call,
    device: torch.device,
    policy: Policy,
    budget: Budget,
    args: Args | None = None,
    announce: Announce | None = None,
    terms: Terms = Terms(),  # noqa: B008
) -> list[Trial]:
    """Returns who is absent from the results, each with its reason. Whatever goes wrong in a race is such a reason.

    With no `args`, random ones stand in. With no `announce`, the candidate that runs is noted beside the results file.
    """
    results, blind = policy.results, args is None
    found = families_of(results).find_on(call, device)
    place = found.own if terms.hot else found.home
    with _private.unobserved():
        if not memory.has_room_to_race(call, device):
            return [NO_ROOM]
        try:
            args = args or random_args(OPS[call.op], call.args, device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return [_failure(error)]
        setbacks, field = [], entrants(call, args, policy, _known(results, place, announce), terms.thrift)
        if terms.stock_failed or is_due(field, policy, place):
            with contextlib.suppress(OutOfTime), budget.turn():
                for test in field.self_tests:  # they run while this race compiles
                    test.start()
                setbacks = _race(call, args, blind, policy, budget, field, place, terms, announce)
                if sum(test.wait(budget.remaining / 2) for test in field.self_tests if budget.is_waited_for):
                    field = entrants(call, args, policy, _known(results, place, announce), terms.thrift)
                    setbacks = _race(call, args, blind, policy, budget, field, place, terms, announce)
    left = unmeasured(call, policy, results.entries.get(place), field.candidates)
    return [*field.absent, *(Trial(*each.identity, reason="it was not reached") for each in left), *setbacks]


def is_due(field: Entrants, policy: Policy, place: Place) -> bool:
    results = policy.results
    is_wanted = field.candidates or field.self_tests or is_miss(results.entries.get(place), policy)
    return bool(is_wanted) and _setbacks[results, place[1]] < _MAX_SETBACKS


def is_unfinished(absent: list[Trial]) -> bool:
    """Whether more time or memory would bring one of these into the race."""
    return any(trial.name and not trial.refused for trial in absent)


def _known(results: Results, place: Place, announce: Announce | None) -> Entry | None:
    """A program that died in a trial may have been killed from outside. A worker, which announces, can find out."""
    stored = results.entries.get(place)
    if stored is None or announce is None:
        return stored
    return dataclasses.replace(stored, trials={who: t for who, t in stored.trials.items() if t.reason != _DIED})


def _race(
    call: Call,
    args: Args,
    blind: bool,
    policy: Policy,
    budget: Budget,
    field: Entrants,
    place: Place,
    terms: Terms,
    announce: Announce | None,
) -> list[Trial]:
    """Stores the trials, and returns the setbacks."""
    device, results, (machine, key) = args[0].device, policy.results, place
    results.refresh()  # another thread or process may have run this race meanwhile
    collect_epitaphs(results)
    stored = _known(results, place, announce)
    candidates = unmeasured(call, policy, stored, field.candidates)
    if not (candidates or is_miss(stored, policy) or terms.stock_failed) or _setbacks[results, key] >= _MAX_SETBACKS:
        return []
    records = track_records(families_of(results).neighbours(call, machine))
    candidates.sort(key=lambda each: 0 if each.one_of_many else records.get(each.identity, _UNPROVEN))
    with Attempts(results) as attempts, progress(key, len(candidates), budget) as advance:

        def on_attempt(candidate: Candidate | None) -> None:
            epitaph = None
            if candidate:
                advance()
                epitaph = line_at(place, call, Trial(*candidate.identity, reason=_DIED))
            (announce or attempts.announce)(epitaph)

        race = Race(call, args, policy, budget, on_attempt, Stock(call, policy, stored, terms.stock_failed))
        try:
            with on_device(device):
                race.run(candidates, timing.timer_for(device, sum(spec.nbytes for spec in call.tensors)), blind)
        except Exception as error:
            race.setbacks.append(_failure(error))
            logger.log(
                logging.DEBUG if is_out_of_memory(error) else logging.WARNING,
                "could not tune %s: %s",
                key,
                explain(error),
            )
        finally:
            _store(race, stored, field, place)
    if budget.remaining > 0 and (race.setbacks or unmeasured(call, policy, results.entries.get(place), candidates)):
        _setbacks[results, key] += 1
    return race.setbacks


def _store(race: Race, stored: Entry | None, field: Entrants, place: Place) -> None:
    stock, trials = race.stock, race.trials
    if trials and stock.trial.reason and not stock.trial.refused and not _has_a_rescuer(race, stored):
        logger.warning("stock's %s is at fault, and no candidate is right: %s", race.call.op, stock.trial.reason)
        if not race.pacer.timings:  # it may run next time
            race.setbacks.append(stock.trial)
            trials = [trial for trial in trials if trial.backend != STOCK]
    if trials:
        refusals = [t for t in field.absent if t.refused and not (stored and t.identity in stored.trials)]
        race.policy.results.add([line_at(place, race.call, *trials, *refusals, result=stock.result)])
        logger.debug("tuned %s: %s", place[1], ", ".join(map(_in_brief, trials)))


def _has_a_rescuer(race: Race, stored: Entry | None) -> bool:
    assert race.stock.result is not None
    tolerances = race.policy.tolerances_for(race.call, race.stock.result)
    return bool(
        by_time(judged(trial, tolerances) for trial in (*race.trials, *(stored.trials.values() if stored else ())))
    )


def _failure(error: BaseException) -> Trial:
    return Trial(STOCK, STOCK, reason=f"the race failed: {explain(error)}")


def _in_brief(trial: Trial) -> str:
    return f"{trial.backend}/{trial.name} {f'{trial.time * 1e6:.1f} us' if trial.time else 'set aside'}"
