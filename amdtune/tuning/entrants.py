"""Which candidates may run a call, and why the others are absent."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from amdtune.backends import Candidate, backend_names
from amdtune.cache import Entry, Trial
from amdtune.choice import is_measured, is_miss
from amdtune.ops import Args, Call
from amdtune.policy import Policy
from amdtune.tuning.selftest import gate
from amdtune.tuning.selftest.gate import Gate


class Entrants(NamedTuple):
    candidates: list[Candidate]  # they take the call
    absent: list[Trial]
    self_tests: list[Gate]  # worth starting, for more


def entrants(call: Call, args: Args, policy: Policy, stored: Entry | None) -> Entrants:
    field, named = Entrants([], [], []), policy.backends is not None
    measured = {backend for backend, _, _ in stored.trials} if stored else set()
    for backend in filter(policy.allows, backend_names()):
        if test := gate.untested(backend, args[0].device, named):
            if call.op in test.ops and backend not in measured:
                field.self_tests.append(test)
                field.absent.append(Trial(backend, "", reason=gate.UNTESTED))
            elif is_miss(stored):
                field.self_tests.append(test)
            continue
        candidates, unusable = gate.offers(backend, call.op, args, named)
        if unusable:
            field.absent.append(Trial(backend, "", reason=unusable))
        for candidate in _unsearched(candidates, stored):
            if not (reason := candidate.refusal(args)):
                field.candidates.append(candidate)
            elif not candidate.one_of_many:
                field.absent.append(Trial(*candidate.identity, reason=reason, refused=True))
    return field


def unmeasured(call: Call, policy: Policy, stored: Entry | None, candidates: Iterable[Candidate]) -> list[Candidate]:
    return [each for each in _unsearched(candidates, stored) if not is_measured(call, policy, stored, each.identity)]


def _unsearched(candidates: Iterable[Candidate], stored: Entry | None) -> list[Candidate]:
    """Without the solutions of a library that has been searched: only those that qualified have a trial."""
    searched = {(trial.backend, trial.version) for trial in stored.trials.values() if trial.checks} if stored else ()
    return [each for each in candidates if not (each.one_of_many and (each.backend, each.version) in searched)]


def candidate_of(trial: Trial, op: str, args: Args, policy: Policy) -> Candidate | Trial:
    """The candidate behind a stored trial; or the trial, with the reason why it cannot run this exact call."""
    candidates, unusable = gate.offers(trial.backend, op, args, policy.backends is not None)
    found = next((candidate for candidate in candidates if candidate.identity == trial.identity), None)
    reason = found.refusal(args) if found else unusable or "it is no longer offered"
    return found if found and not reason else replace(trial, reason=reason, refused=True)


def why_outdated(trial: Trial, op: str, args: Args, stored: Entry) -> str | None:
    """Why a stored winner is not among today's candidates, unless it only refuses this exact call."""
    candidates, unusable = gate.offers(trial.backend, op, args, True)
    versions = {candidate.version for candidate in candidates}
    if versions & {version for backend, _, version in stored.trials if backend == trial.backend}:
        return None
    if versions:
        return f"they were measured with {trial.backend} version {trial.version!r}, not {min(versions)!r}"
    return f"their winner's backend {trial.backend} is not usable here: {unusable or 'it is not registered'}"
