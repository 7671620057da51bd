"""What a policy does about a call that lacks trials: race it now, put that off, record it, or raise."""

import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from amdtune import _private
from amdtune.cache import Line, Place, Trial, line_at
from amdtune.cache.families import Found, families_of
from amdtune.cache.recorder import Recorder, recorder_for
from amdtune.choice import choose, is_miss
from amdtune.intercept.recognise import Recognised
from amdtune.intercept.routes import Expiry, Run
from amdtune.intercept.stay import Stay, outside_scopes, tallying
from amdtune.ops import Call
from amdtune.tuning import later, memory, together
from amdtune.tuning.devices import is_capturing, synchronize
from amdtune.tuning.entrants import as_before, entrants
from amdtune.tuning.glance import looks_broken
from amdtune.tuning.stock import VERY_SLOW
from amdtune.tuning.tune import NO_ROOM, Terms, is_due, is_unfinished, tune
from amdtune.tuning.waiting import Waiting

QUEUED = "it waits for the program to be idle, or for amdtune.tune_pending()"
OUT_OF_BUDGET = "the tuning budget ran out"


class UntunedError(RuntimeError):
    """A call has no stored result, and the policy is `on_miss="error"`."""


class FirstRun:
    """Stock's run of the user's own call."""

    result: Any = None
    began = 0.0

    def run(self, stock: Callable[[], Any]) -> None:
        self.began = time.perf_counter()
        self.result = stock()

    @property
    def out(self) -> Tensor | None:
        return self.result[0] if isinstance(self.result, tuple) else self.result  # type: ignore[no-any-return]


class Plan(NamedTuple):
    absent: Sequence[Trial] = ()
    expires: Expiry | None = None  # when to think again
    reason: str | None = None  # why the call has not had its race
    raced: bool = False


def plan_for(stay: Stay, met: Recognised, found: Found, terms: Terms, first: FirstRun) -> Plan:
    """Under a policy that tunes. If the race is to be now, this runs it."""
    call, policy, budget = met.call, stay.routes.policy, stay.budget
    missing = is_miss(found.entry, policy)
    is_urgent = terms.stock_failed or (missing and policy.skips_stock(call.op))  # stock cannot stand in meanwhile
    is_later = policy.on_miss == "later" and not is_urgent
    if budget.remaining <= 0 and not is_later and (missing or found.is_borrowed):
        return _unfinished(stay, found, (), raced=False) if missing else Plan()
    with _private.without_function_modes():
        waiting = Waiting(call, met.args[0].device, policy, budget, terms.hot, missing)
    if is_later and (missing or terms.hot):
        return Plan((), _queue(stay, waiting), QUEUED if missing else None)

    began = time.perf_counter()
    with outside_scopes(), _private.unobserved():
        if not (terms.hot or policy.graph):
            terms = terms._replace(thrift=as_before(None if found.is_borrowed else found.entry))
        field = entrants(call, met.args, policy, found.entry, terms.thrift, found.is_borrowed and not missing)
        if not (terms.hot or is_due(field, policy, found.source)):
            return _unfinished(stay, found, field.absent, raced=False) if missing else Plan(field.absent)
        if is_later:
            return Plan(field.absent, later.add(waiting))
        has_room = memory.has_room_to_race(call, waiting.device)
        may_wait = (field.are_costly or not has_room) and not (is_urgent or terms.hot) and budget.remaining > 0
        if may_wait and stay.is_in_whole_call() and _stock_will_do(met, waiting, first):
            together.learn(waiting, met.args, found.entry, first.out)
            stay.put_off.append(waiting)
            stay.seconds_tuning += time.perf_counter() - began
            return Plan(field.absent, waiting, "it was tuned when its whole call had ended" if missing else None)
        if first.out is not None and first.out.nbytes > memory.SMALL and has_room:
            first.result = None  # it is quicker to run again than to race without that memory
        with memory.given_back(waiting.device):
            absent = tune(call, waiting.device, policy, budget, met.args, terms=terms)
    stay.seconds_tuning += time.perf_counter() - began
    if NO_ROOM in absent:
        waiting.passed_over = True
        return Plan((), later.add(waiting), NO_ROOM.reason if missing else None)
    still_missing = is_miss(policy.results.entries.get(found.own if terms.hot else found.home), policy)
    return (
        _unfinished(stay, found, absent, raced=True)
        if still_missing or is_unfinished(absent)
        else Plan(absent, raced=True)
    )


def _queue(stay: Stay, waiting: Waiting) -> Waiting:
    queued = later.add(waiting)
    if queued is waiting and not stay.policy.graph and stay.is_in_whole_call():
        waiting.company = stay.queued
        stay.queued.append(waiting)
    return queued


def _stock_will_do(met: Recognised, waiting: Waiting, first: FirstRun) -> bool:
    """For the rest of the whole call."""
    if first.out is None:
        return True
    synchronize(waiting.device)
    if time.perf_counter() - first.began >= VERY_SLOW:
        return False
    with memory.if_it_fits():
        return not looks_broken(met.call, met.args, first.out)
    return True


def _unfinished(stay: Stay, found: Found, absent: Sequence[Trial], raced: bool) -> Plan:
    budget = stay.budget
    if budget.remaining <= 0 and not budget.warned:
        budget.warned = True
        warnings.warn(
            f"amdtune: the tuning budget of {budget.seconds:g} s ran out at {found.home[1]}. Calls without a result "
            "now run stock. Raise `budget`, or run again: results so far are kept.",
            stacklevel=2,
        )
    return Plan(absent, budget.is_replaced_by, OUT_OF_BUDGET if budget.remaining <= 0 else None, raced)


def note_if_hopeless(stay: Stay, outline: Hashable, call: Call, place: Place) -> None:
    """It is, if no call with these weights has been raced: no size could then borrow, in any layout or dtype."""
    weights = [spec.shape for spec in call.tensors[1:]]
    entries = families_of(stay.routes.results).entries(call.op, place[0])
    if not any([spec.shape for spec in entry.call.tensors[1:]] == weights for entry in entries):
        stay.routes.passed_on.setdefault(outline, []).append(call.op)


def catch_up(stay: Stay) -> None:
    """Tune the calls that this stay has put off. A whole call has ended."""
    if stay.queued:
        stay.queued = []
    if not stay.put_off or is_capturing():
        return
    began, waiting, stay.put_off = time.perf_counter(), stay.put_off, []
    others = sum(calls * (choice.winner.stock_device_time or 0) for choice, calls in stay.served() if choice.winner)
    try:
        with outside_scopes(), _private.unobserved():
            together.tune_together(waiting, stay.budget, others, thrifty=not stay.policy.graph)
    finally:
        stay.seconds_tuning += (seconds := time.perf_counter() - began)
        stay.first_calls_seconds += seconds
    families = families_of(stay.routes.results)
    entries = ((each, families.find_on(each.call, each.device).entry) for each in waiting)
    choices = [(choose(each.call, each.policy, entry), 0) for each, entry in entries]
    with tallying:
        for tally in stay.tallies:
            tally.add_choices(choices)


def complain(stay: Stay, place: Place) -> None:
    """Of a miss, if the policy does not tune."""
    results, (machine, key) = stay.routes.results, place
    if why := results.why_unused(machine, key):
        results.warn_of_unused(why)
    # The key may have been raced on a slice, which says nothing of this call, but was recorded as the same.
    if stay.policy.on_miss == "error" and is_miss(results.entries.get(place), stay.policy):
        raise UntunedError(
            f"{key} has no result for {machine.device} in {results.path or 'memory'}. "
            'Tune it first, or choose another `on_miss`, such as "stock".'
        )


def recording(stay: Stay, call: Call, place: Place, run: Run) -> Run:
    """Counts this call, and returns what counts and runs the later ones."""
    recorder, line = recorder_for(stay.routes.results), line_at(place, call)
    recorder.count(line)
    return partial(_run_and_record, run, recorder, line)


def _run_and_record(run: Run, recorder: Recorder, line: Line, *arguments: Any) -> Any:
    result = run(*arguments)
    recorder.count(line)
    return result
