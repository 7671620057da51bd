"""Which candidates a race of a call would try, in which order, and why the others are absent."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from amdtune.backends import Candidate, backend_names, registry
from amdtune.backends.failures import blames_the_environment
from amdtune.cache import Entry, Trial
from amdtune.cache.records import Identity
from amdtune.choice import NOT_WORTH_IT, is_measured, is_miss
from amdtune.ops import Args, Call
from amdtune.policy import Policy
from amdtune.tuning.selftest import gate
from amdtune.tuning.selftest.gate import Gate

TOO_ROUGH = "it gives up accuracy for speed, so it races only where `tolerance` is set"

# Whether a backend's costly candidate is left out. It gets None for those that wait for the backend's self-test.
Thrift: TypeAlias = Callable[[str, Candidate | None], bool]

_BAD_CLOCK = 1e-9  # the seconds that 0.1.0 stored for a device time of 0 or less


class Entrants(NamedTuple):
    candidates: list[Candidate]  # they take the call, and have no trial
    absent: list[Trial]
    self_tests: list[Gate]  # worth starting, for more

    @property
    def are_costly(self) -> bool:
        return bool(self.self_tests) or any(map(is_costly, self.candidates))


def is_costly(candidate: Candidate) -> bool:
    """To try: it takes a compiler, or a search among hundreds, however small the call is."""
    return candidate.compiles or candidate.one_of_many


def nothing_costly(*_: object) -> bool:
    return True


def as_before(stored: Entry | None) -> Thrift:
    """Leaves out what an earlier race has."""
    marked = {trial.backend for trial in stored.trials.values() if trial.reason == NOT_WORTH_IT} if stored else ()
    return lambda backend, _: backend in marked


def entrants(
    call: Call, args: Args, policy: Policy, stored: Entry | None, thrift: Thrift | None = None, borrowed: bool = False
) -> Entrants:
    """If `stored` is `borrowed`, only newcomers count: registered candidates, and backends that it lacks."""
    field, named, left_out = Entrants([], [], []), policy.backends is not None, {}
    measured = {backend for backend, _, _ in stored.trials} if stored else set()
    for backend in filter(policy.allows, backend_names()):
        if borrowed and backend in measured:
            candidates, unusable = registry.registered(backend, call.op), None
        elif test := gate.untested(backend, args[0].device, named):
            if call.op in test.ops and thrift and thrift(backend, None):
                left_out[backend] = True
            elif call.op in test.ops and backend not in measured:
                field.self_tests.extend([] if borrowed or test.is_overdue() else [test])
                field.absent.append(Trial(backend, "", reason=gate.UNTESTED))
            elif is_miss(stored, policy):
                test.start()
            continue
        else:
            candidates, unusable = gate.offers(backend, call.op, args, named)
        if unusable:
            field.absent.append(Trial(backend, "", reason=unusable))
        for candidate in _unsearched(candidates, stored):
            if reason := candidate.refusal(args):
                field.absent.extend(
                    [Trial(*candidate.identity, reason=reason, refused=True)] * (not candidate.one_of_many)
                )
            elif _has_its_verdict(call, policy, stored, candidate.identity):
                continue
            elif candidate.rough_rtol and not policy.tolerance:
                field.absent.append(Trial(*candidate.identity, reason=TOO_ROUGH, refused=True))
            elif thrift and is_costly(candidate) and thrift(backend, candidate):
                left_out[backend] = True
            else:
                field.candidates.append(candidate)
    field.absent.extend(Trial(backend, "", reason=NOT_WORTH_IT, refused=True) for backend in left_out)
    return field


def unmeasured(call: Call, policy: Policy, stored: Entry | None, candidates: Iterable[Candidate]) -> list[Candidate]:
    return [
        each for each in _unsearched(candidates, stored) if not _has_its_verdict(call, policy, stored, each.identity)
    ]


def _has_its_verdict(call: Call, policy: Policy, stored: Entry | None, candidate: Identity) -> bool:
    return is_measured(call, policy, stored, candidate) and not _is_spoilt(stored, candidate)


def _is_spoilt(stored: Entry | None, candidate: Identity) -> bool:
    """Files of 0.1.0 hold faults of the environment as if they were verdicts."""
    if stored is None or (trial := stored.trials.get(candidate)) is None:
        return False
    return blames_the_environment(trial.reason) or _BAD_CLOCK in (trial.device_time, trial.stock_device_time)


def _unsearched(candidates: Iterable[Candidate], stored: Entry | None) -> list[Candidate]:
    """Without the solutions of a library that has been searched: only those that qualified have a trial."""
    searched = {(trial.backend, trial.version) for trial in stored.trials.values() if trial.checks} if stored else ()

    def is_passed_over(each: Candidate) -> bool:
        return each.one_of_many and (each.backend, each.version) in searched and not _is_spoilt(stored, each.identity)

    return [each for each in candidates if each.raced and not is_passed_over(each)]


def track_records(neighbours: Iterable[Entry]) -> dict[Identity, float]:
    """How close each candidate has come to the fastest, as a ratio of times. 1 is a win."""
    records: dict[Identity, float] = {}
    for entry in neighbours:
        times = {who: trial.time for who, trial in entry.trials.items() if trial.time}
        for who, seconds in times.items():
            records[who] = min(records.get(who, math.inf), seconds / min(times.values()))
    return records


def candidate_of(trial: Trial, op: str, args: Args, policy: Policy) -> Candidate | Trial:
    """The candidate behind a stored trial; or the trial, with the reason why it cannot run this exact call."""
    candidates, unusable = gate.offers(trial.backend, op, args, policy.backends is not None)
    found = next((candidate for candidate in candidates if candidate.identity == trial.identity), None)
    reason = found.refusal(args) if found else unusable or "it is no longer offered"
    return found if found and not reason else replace(trial, reason=reason, refused=True)


def why_outdated(trial: Trial, op: str, args: Args, stored: Entry) -> str | None:
    """Why a stored winner is not among today's candidates, unless it only refuses this exact call."""
    candidates, unusable = gate.offers(trial.backend, op, args, True)
    measured = {version for backend, _, version in stored.trials if backend == trial.backend}
    unmeasured = {candidate.version for candidate in candidates} - measured  # each kernel has its own version
    if unmeasured and not any(candidate.identity == trial.identity for candidate in candidates):
        return f"they were measured with {trial.backend} version {trial.version!r}, not {min(unmeasured)!r}"
    if candidates:
        return None
    return f"their winner's backend {trial.backend} is not usable here: {unusable or 'it is not registered'}"
