"""The race of forms for one function and signature. It never runs the function more often than the user calls it."""

import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from amdtune.cache import Place, Verdict, line_at
from amdtune.forms import overhead
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import (
    FORMS,
    Form,
    Function,
    Invocation,
    Outcome,
    Refusal,
    channels_last_may_flow,
    stock_must_not_run,
)
from amdtune.forms.intercepted import Intercepted
from amdtune.forms.lease import Lease
from amdtune.forms.standings import Standings
from amdtune.forms.stock import Stock
from amdtune.forms.verdicts import device_of, places_of
from amdtune.intercept.stay import Stay
from amdtune.intercept.tally import Tally
from amdtune.policy import Policy
from amdtune.tuning import timing
from amdtune.tuning.devices import is_capturing


class BaseRace:
    """How a race of forms stands, which is what a report shows of it."""

    def __init__(self, name: str, shapes: str) -> None:
        self.name, self.shapes = name, shapes
        self._start()

    def _start(self) -> None:
        self.winner: Form | None = None
        self.times: Mapping[str, float] = {}
        self.notes: list[str] = []
        self.lease = Lease()
        self._forms: dict[str, Form] = {}  # empty until a call has run with the choices that will stay
        self._standings = Standings([], self.notes)


class FormRace(BaseRace):
    def __init__(
        self, function: Function, policy: Policy, signature: Hashable, first: Arguments, aside: dict[int, Lease]
    ) -> None:
        """`aside` is shared by all sizes of this call. It has the leases of those that step aside, by size."""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        super().__init__(name, first.shapes() if signature else "...")
        self._policy, self._signature = policy, signature
        self._aside, self._size = aside, sum(tensor.numel() for tensor in first.tensors)
        self._may_borrow = True
        self._lock = threading.Lock()  # held by the one call that is being measured

    def _start(self) -> None:
        super()._start()
        self._out: set[str] = set()  # the forms that were refused
        self._place: Place | None = None  # of the verdict

    def run(self, call: Invocation) -> Any:
        if self.winner and self.lease.has_lapsed(call.budget):
            self.winner.release()
            self._may_borrow = self.lease.calls_left >= 0
            if self._aside.get(self._size) is self.lease:
                self._aside.pop(self._size, None)
            self._start()
        if form := self.winner:
            outcome = form.run(call)
            if outcome.refusal:  # from now on, the best of the other forms
                self._rule_out(form, outcome.refusal)
                others = [other for name, other in self._forms.items() if name in self.times and name not in self._out]
                self.winner = min(others, key=lambda other: self.times[other.name], default=Intercepted())
            return outcome.result
        if not is_capturing() and self._lock.acquire(blocking=False):
            try:
                if self.winner is None:
                    return (self._measure if self._forms else self._first_call)(call)
            finally:
                self._lock.release()
        return call.run().result

    def _first_call(self, call: Invocation) -> Any:
        if self._may_borrow and (loan := Lease.borrowed(self._aside, self._size, call.budget)):
            self.winner, self.lease = Stock(call.scope), loan
            self.notes.append("it steps aside as a nearby size does, and gets a race of its own if it comes often")
            return self.winner.run(call).result
        lease = Lease()  # before the call, in which a backend may join
        result, first, *_ = call.run()
        assert first is not None
        if not lease.note(first):
            return result
        self.lease, device = lease, device_of(call.arguments.tensors, first)
        entrants = [each for form in FORMS for each in form.entrants(call.scope, first, device)]
        if lease.expected:
            self._wait_for_races(call, first, entrants)
            for form in FORMS:
                form.foresee(call, first, device)
            return result
        self.notes += [each for each in entrants if isinstance(each, str)]
        self._forms = {each.name: each for each in entrants if isinstance(each, Form)}
        if list(self._forms) == [Stock.name]:
            self.notes.append("no candidate beats stock here")
        self._place, former_place = places_of(self.name, self._signature, call, first)
        stored = self._policy.results.verdicts.get(self._place) or self._policy.results.verdicts.get(former_place)
        is_tuned = all(choice.winner for choice, _ in first.served())
        if stored and stored.form in self._forms:
            self.times = dict(stored.times)
            self._crown(stored.form)
        elif not self._policy.tunes and (len(self._forms) > 1 or not is_tuned):
            self.winner = Intercepted(channels_last_may_flow(first))
            self.notes.append("there is no stored verdict, and whole calls are raced only where misses are")
        else:
            self._standings = Standings(list(self._forms.values()), self.notes)
            for form in FORMS:
                form.foresee(call, first, device)
            self._settle_if_won()
        return result

    def _wait_for_races(self, call: Invocation, first: Stay, entrants: list[Form | str]) -> None:
        tally, lease = first.add_to(Tally()), self.lease
        if stock_must_not_run(first) or (shortfall := overhead.shortfall(tally)) < 0:
            self.winner = Intercepted()
            self.notes.append("its forms race once its calls are tuned")
            return
        self.winner, lease.enough, self._aside[self._size] = Stock(call.scope), shortfall, lease
        self.notes.append("its forms race once its calls are tuned, if that can gain")
        if {each.name for each in entrants if isinstance(each, Form)} <= {Stock.name, Intercepted().name}:
            lease.too_little = overhead.time_intercepting(tally) - tally.time_saved

    def _measure(self, call: Invocation) -> Any:
        if self.lease.expected and self.lease.has_lapsed(call.budget):  # so would the verdict, as soon as it was made
            for each in self._forms.values():
                each.release()
            self._start()
            return self._first_call(call)
        standings, budget = self._standings, call.budget
        form, spent = self._forms[standings.next_form()], budget.spent
        outcome: Outcome
        outcome, seconds = timing.time_whole_call(partial(form.run, call))
        if outcome.refusal:
            for name in self._rule_out(form, outcome.refusal):
                standings.withdraw(name)
        else:
            measured, stay = not outcome.prepared and budget.spent == spent, outcome.stay
            if stay:
                self.lease.note(stay)
            standings.record(form.name, seconds if measured else None, steady=not (stay and stay.first_calls))
            may_end_early = Stock.name in standings.forms and form.name == "intercept"
            if may_end_early and stay and overhead.is_clearly_repaid(stay.add_to(Tally()), seconds):
                standings.withdraw(Stock.name, overhead.CLEARLY_REPAID)
        for name in self._forms.keys() - standings.forms:  # its memory may make room for a rival
            self._forms[name].release()
        self._settle_if_won()
        return outcome.result

    def _rule_out(self, form: Form, refusal: Refusal) -> set[str]:
        if str(refusal) not in self.notes:
            self.notes.append(str(refusal))
        self.lease.end_at(refusal.until)
        if refusal.is_circumstantial:
            self._place = None
        names = {form.name, *filter(refusal.spreads_to, self._forms)}
        self._out |= names
        for name in names & self._forms.keys():
            self._forms[name].release()
        return names

    def _settle_if_won(self) -> None:
        self.times = self._standings.times
        if self._standings.winner is None:
            return
        self._crown(name := self._standings.winner)
        if self.times and self._place and not self.lease.is_provisional:
            times = tuple((name, float(f"{seconds:.4g}")) for name, seconds in self.times.items())
            self._policy.results.add([line_at(self._place, None, verdict=Verdict(name, times))])

    def _crown(self, name: str) -> None:
        self.winner = self._forms[name]
        for form in self._forms.values():
            if form is not self.winner:
                form.release()
        if name == Stock.name:
            self.lease.collect_rents()
            self._aside[self._size] = self.lease
