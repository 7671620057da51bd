"""Training in a `with` block. A step runs from a module's call with gradients to the first such call after `backward`.

Both passes of a step run in one form, as a checkpoint must recompute exactly what the forward pass gave.
"""

from functools import partial
from typing import Any

from amdtune.forms import overhead
from amdtune.forms.form import Function
from amdtune.forms.intercepted import Intercepted
from amdtune.forms.race import BaseRace
from amdtune.forms.standings import Standings
from amdtune.forms.stock import Stock
from amdtune.forms.verdicts import device_of
from amdtune.forms.whole_calls import running
from amdtune.intercept.enter import step_aside
from amdtune.intercept.stay import Stay
from amdtune.intercept.tally import Tally
from amdtune.policy import Policy
from amdtune.tuning import timing
from amdtune.tuning.devices import is_capturing


class StepRace(BaseRace):
    """Of the steps that begin with one module and signature. Its verdict is not stored: a step may hold anything."""

    def begin(self, stay: Stay) -> "Step":
        if self.winner and self.lease.has_lapsed(stay.budget):
            self._start()
        if self.winner is None and self._forms and not is_capturing():
            return Step(self, stay, self._standings.next_form(), is_timed=True)
        return Step(self, stay, (self.winner or Intercepted()).name, is_timed=False)

    def end(self, step: "Step") -> None:
        stay = step.stay
        if self.winner or not step.had_a_backward or step.has_tuned:
            return
        self.lease.note(stay)
        if not self._forms:
            where = stay.guest(Policy()), stay, device_of((), stay)
            self._forms = {form.name: form for kind in (Stock, Intercepted) for form in kind.entrants(*where)}
            self._standings = Standings(list(self._forms.values()), self.notes)
        elif step.is_timed:
            self._standings.record(step.name, step.seconds, steady=not step.met_new_calls)
            if overhead.is_clearly_repaid(step.tally(), step.seconds):
                self._standings.withdraw(Stock.name, overhead.CLEARLY_REPAID)
        self.times, self.winner = self._standings.times, self._forms.get(self._standings.winner or "")


class Step:
    def __init__(self, race: StepRace, stay: Stay, name: str, is_timed: bool) -> None:
        """`name` is its form's."""
        self.race, self.stay, self.name, self.is_timed = race, stay, name, is_timed
        self.had_a_backward = self.is_in_a_pass = False
        self.seconds = 0.0
        self._spent, self._first_calls, self._meters = stay.budget.spent, stay.first_calls, stay.read_meters()
        self._counts = stay.counts.copy() if is_timed else {}

    @property
    def has_tuned(self) -> bool:
        return self.stay.budget.spent != self._spent

    @property
    def met_new_calls(self) -> bool:
        return self.stay.first_calls != self._first_calls

    def tally(self) -> Tally:
        tally, counts = Tally(), self.stay.counts.copy().items()
        tally.add_choices((route.choice, calls - self._counts.get(route, 0)) for route, calls in counts if route.choice)
        tally.dispatch_calls = self.stay.read_meters()[1] - self._meters[1]
        return tally

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of its passes."""
        self.is_in_a_pass = True
        try:
            if not self.is_timed or is_capturing():
                return self._run(function, args, kwargs)
            result, seconds = timing.time_whole_call(partial(self._run, function, args, kwargs))
            self.seconds += seconds
            return result
        finally:
            self.is_in_a_pass = False

    def _run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.name == Stock.name:
            return running(step_aside, self.stay, function, args, kwargs)
        return function(*args, **kwargs)
