"""The race of forms for one function and signature. It never runs the function more often than the user calls it."""

import hashlib
import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch

from amdtune.cache import Place, Verdict, line_at, machine_of
from amdtune.forms import overhead
from amdtune.forms.arguments import Arguments, as_text
from amdtune.forms.form import FORMS, Form, Function, Invocation, Outcome, channels_last_may_flow
from amdtune.forms.intercepted import Intercepted
from amdtune.forms.standings import Standings
from amdtune.intercept.enter import enclosing
from amdtune.intercept.stay import Owner, Stay
from amdtune.ops import key_of
from amdtune.policy import Policy
from amdtune.tuning import timing


class FormRace:
    def __init__(self, function: Function, policy: Policy, signature: Hashable, first: Arguments) -> None:
        self.name = getattr(function, "__qualname__", type(function).__qualname__)
        shapes = ("nested" if t.is_nested else "x".join(map(str, t.shape)) or "()" for t in first.tensors)
        self.shapes = ", ".join(shapes) if signature else "..."
        self.winner: Form | None = None
        self.times: Mapping[str, float] = {}
        self.notes: list[str] = []
        self._policy, self._signature = policy, signature
        self._lock = threading.Lock()  # held by the one call that is being measured
        self._forms: dict[str, Form] = {}  # empty until the first call has ended
        self._standings = Standings([], self.notes)
        self._place: Place | None = None  # of the verdict

    def run(self, call: Invocation) -> Any:
        if form := self.winner:
            outcome = form.run(call)
            if outcome.refusal:  # from now on, the best of the other forms
                self.notes.append(outcome.refusal)
                others = [self._forms[name] for name in self._unlike(form) if name in self.times]
                self.winner = min(others, key=lambda other: self.times[other.name], default=Intercepted())
            return outcome.result
        if not timing.is_capturing() and self._lock.acquire(blocking=False):
            try:
                if self.winner is None:
                    return (self._measure if self._forms else self._first_call)(call)
            finally:
                self._lock.release()
        return call.run().result

    def _first_call(self, call: Invocation) -> Any:
        result, first, *_ = call.run()
        assert first is not None
        device = _device_of(call.arguments, first)
        entrants = [each for form in FORMS for each in form.entrants(call.scope, first, device)]
        self.notes += [each for each in entrants if isinstance(each, str)]
        self._forms = {each.name: each for each in entrants if isinstance(each, Form)}
        if len(self._forms) == 1:
            self.notes.append("no candidate beats stock here")
        self._place = machine_of(device), self._key(call.scope, first)
        stored = self._policy.results.verdicts.get(self._place)
        is_tuned = all(choice.winner for choice, _ in first.served())
        if stored and stored.form in self._forms:
            self.winner, self.times = self._forms[stored.form], dict(stored.times)
        elif not self._policy.tunes and (len(self._forms) > 1 or not is_tuned):
            self.winner = Intercepted(channels_last_may_flow(first))
            self.notes.append('there is no stored verdict, and only on_miss="tune" races whole calls')
        else:
            self._standings = Standings(list(self._forms), self.notes)
            self._settle_if_won()
        return result

    def _measure(self, call: Invocation) -> Any:
        standings, budget = self._standings, Stay(call.scope, enclosing()).budget
        form, spent = self._forms[standings.next_form()], budget.spent
        outcome: Outcome
        outcome, seconds = timing.time_whole_call(partial(form.run, call))
        if outcome.refusal:
            for name in self._forms.keys() - self._unlike(form):
                standings.withdraw(name, outcome.refusal)
        else:
            measured, stay = not outcome.prepared and budget.spent == spent, outcome.stay
            standings.record(form.name, seconds if measured else None, steady=not (stay and stay.first_calls))
            if standings.forms == ["stock", "intercept"] and stay and overhead.is_clearly_repaid(stay, seconds):
                standings.withdraw("stock", "its winners save far more than intercepting costs")
        self._settle_if_won()
        return outcome.result

    def _unlike(self, form: Form) -> list[str]:
        return [name for name, other in self._forms.items() if type(other) is not type(form)]

    def _settle_if_won(self) -> None:
        self.times = self._standings.times
        if self._standings.winner is None:
            return
        self.winner = self._forms[self._standings.winner]
        for form in self._forms.values():
            if form is not self.winner:
                form.release()
        if self.times and self._place:
            times = tuple((name, float(f"{seconds:.4g}")) for name, seconds in self.times.items())
            self._policy.results.add([line_at(self._place, None, verdict=Verdict(self.winner.name, times))])

    def _key(self, scope: Owner, first: Stay) -> str:
        """A verdict holds for the same code, signature, forms and winners."""
        choices = (choice for choice, _ in first.served() if choice.replaces_stock)
        winners = {(key_of(choice.call), choice.winner.identity) for choice in choices if choice.winner}
        forms = self._policy.kind, self._policy.keep_strides is False, bool(scope.policy.graph)
        digest = hashlib.sha256(repr((as_text(self._signature), forms, sorted(winners))).encode()).hexdigest()
        return f"{self.name} {digest[:16]}"


def _device_of(arguments: Arguments, first: Stay) -> torch.device:
    for tensor in arguments.tensors:
        if tensor.is_cuda:
            return tensor.device
    ran_on = {choice.call.device for choice, _ in first.served()} or {t.device.type for t in arguments.tensors}
    if "cuda" in ran_on or (not ran_on and torch.cuda.is_initialized()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
