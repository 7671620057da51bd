"""How long a verdict holds. It rests on the choices of the calls inside, and some of those are not final."""

import math
from collections.abc import Mapping

import torch

from amdtune.backends import registry
from amdtune.intercept.routes import Expiry
from amdtune.intercept.stay import Stay
from amdtune.tuning import Budget
from amdtune.tuning.rent import Rent
from amdtune.tuning.selftest import gate
from amdtune.tuning.waiting import Waiting, are_host_bound

_FEWEST_CALLS = 16
_SMALLEST, _LARGEST = 0.25, 1.25  # times a lender's size. The larger a call, the better its kernels hide intercepting


class Lease:
    def __init__(self) -> None:
        self.expected: dict[Waiting, int] = {}  # races that will come by themselves, with their hits in a whole call
        self.enough = math.inf  # seconds. It ends early once the winners of those races would save a whole call so much
        self.too_little = 0.0  # seconds. It outlasts those races, if they save a host-bound call less than this
        self._doubts: set[Expiry] = set()  # races that need more budget or memory
        self._untested: set[tuple[str, torch.device]] = set()  # backends that join the races after their self-tests
        self._rents: dict[Rent, int] = {}  # with their hits in one whole call
        self._distinct_calls, self._registry_changes = 0, registry.changes
        self._calls_allowed = self.calls_left = math.inf

    @property
    def is_provisional(self) -> bool:
        return bool(self.expected or self._doubts)

    def note(self, stay: Stay) -> bool:
        """Returns whether the choices that ran in this stay are still those that would run."""
        are_current, self._distinct_calls = True, len(stay.counts) or self._distinct_calls  # stock's stay sees none
        for route, calls in stay.counts.items():
            untested = (trial for trial in route.choice.trials if trial.reason == gate.UNTESTED) if route.choice else ()
            self._untested.update((trial.backend, route.device) for trial in untested)
            if isinstance(expiry := route.expires, Rent):
                self._rents[expiry] = calls
                are_current &= not (expiry.is_paid and stay.budget.remaining > 0)
            elif isinstance(expiry, Waiting) and expiry.done:
                are_current = False
            elif isinstance(expiry, Waiting) and expiry.is_expected:
                self.expected[expiry] = calls
            elif expiry is not None:
                self._doubts.add(expiry)
        return are_current

    def end_at(self, expiry: Expiry | None) -> None:
        if expiry:
            self._doubts.add(expiry)

    def collect_rents(self) -> None:
        """For a form that intercepts nothing, so that no hit is counted. It ends when a call has earned its race."""
        calls = [(rent.hits_to_pay - rent.hits) / hits for rent, hits in self._rents.items()]
        self._calls_allowed = self.calls_left = max(_FEWEST_CALLS, min(calls, default=math.inf))

    def surely_holds(self) -> bool:
        """For a whole call that takes the shortest way. If not, `has_lapsed` is to be asked."""
        self.calls_left -= 1
        return self.calls_left >= 0 and not self.is_provisional and not self._has_new_candidates()

    def has_lapsed(self, budget: Budget) -> bool:
        self.calls_left -= 1
        if self.calls_left < 0 and budget.remaining > 0:
            for rent, hits in self._rents.items():
                rent.hits += math.ceil(hits * self._calls_allowed)
            return True
        return self._is_outdated(budget)

    def _is_outdated(self, budget: Budget) -> bool:
        if expected := self.expected:
            saved = sum(each.time_saved * hits for each, hits in expected.items())
            if saved > self.enough:
                return True
            if any(each.is_expected for each in expected):
                return False
            if saved >= self.too_little or not (all(each.done for each in expected) and are_host_bound(expected)):
                return True
            self.expected = {}  # they are over, and are not worth a look
        return self._has_new_candidates() or any(expires(budget) for expires in self._doubts)

    def _has_new_candidates(self) -> bool:
        has_joined = self._untested and not all(gate.untested(*each, named=True) for each in self._untested)
        return bool(has_joined) or self._registry_changes != registry.changes

    @classmethod
    def borrowed(cls, lenders: Mapping[int, "Lease"], size: int, budget: Budget) -> "Lease | None":
        """From a nearby size that steps aside. It lasts for as many whole calls as a look of its own would describe."""
        for theirs, lender in list(lenders.items()):
            is_near = _SMALLEST * theirs <= size <= _LARGEST * theirs
            if is_near and lender._distinct_calls >= _FEWEST_CALLS and not lender._is_outdated(budget):
                loan = cls()
                loan.expected, loan._doubts, loan._untested = lender.expected, set(lender._doubts), lender._untested
                loan.enough, loan.too_little = lender.enough, lender.too_little
                loan.calls_left = lender._distinct_calls
                return loan
        return None
