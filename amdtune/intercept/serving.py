"""The first run of a recognised call: tune it if the policy says so, choose, run the choice, and fill in the route."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.cache import Entry, Place
from amdtune.cache.families import Found, families_of
from amdtune.choice import NOT_WORTH_IT, Choice, choose, is_miss
from amdtune.intercept import miss, winner
from amdtune.intercept.recognise import Recognised
from amdtune.intercept.routes import Route, at_once
from amdtune.intercept.stay import Stay
from amdtune.ops import OPS
from amdtune.tuning.rent import Rent
from amdtune.tuning.stock import result_if_valid
from amdtune.tuning.tune import Terms
from amdtune.tuning.waiting import Waiting

MET_IN_CAPTURE = "it was first met during graph capture: run it once before capturing"


class _StockFailed(Exception):
    """On a valid call, which a candidate may still serve."""


class Serving:
    def __init__(self, stay: Stay, route: Route, met: Recognised, place: Place, stock: "partial[Any]") -> None:
        self._stay, self._route, self._met, self._place, self._stock = stay, route, met, place, stock
        self._call, self._policy, self._results = met.call, stay.routes.policy, stay.routes.results
        self._capturing = route.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def run(self, terms: Terms) -> Any:
        """Returns the call's result."""
        with contextlib.suppress(_StockFailed):
            return self._serve(self._watched_stock, terms)
        # If no candidate serves, stock runs again, and the program gets its own exception.
        return self._serve(self._stock, Terms(hot=True, stock_failed=True))

    def _watched_stock(self) -> Any:
        try:
            return self._stock()
        except Exception as error:
            explain(error)
            with _private.unobserved():
                if self._capturing or not self._stay.policy.tunes or result_if_valid(self._call) is None:
                    raise
        raise _StockFailed

    def _serve(self, stock: Callable[[], Any], terms: Terms) -> Any:
        route, first = self._route, miss.FirstRun()
        found, plan = self._measure(stock, terms, first)
        choice = choose(self._call, self._policy, found.entry, plan.absent)
        result = None if OPS[self._call.op].stock_stands_in else first.result
        route.keys, route.expires = (self._place[1], found.own[1], found.source[1]), plan.expires

        # A winner's first run may compile or allocate, which capture forbids.
        is_new = choice.replaces_stock or choice.wants_tuning
        must_wait = self._capturing and is_new and not self._stay.routes.is_rehearsed(self._call, self._place[1])
        if found.entry is None or choice.wants_tuning:
            result = self._run_untuned(plan, result)
        elif reason := _why_stock_must_run(self._met):
            choice = choice.overruled(reason)
        else:
            served = self._run_winner(found.entry, plan, must_wait)
            self._charge_rent(found, plan, served, terms)
            if choice.replaces_stock and served.choice.winner == choice.winner and not self._capturing:
                # Capture may miss this route: compiled code makes its first call under other dispatch keys.
                self._stay.routes.rehearsed.setdefault(self._place[1], set()).add(self._call)
            choice, result = served.choice, served.result if served.kernel else result

        self._tell_of(choice, found)
        route.choice = self._explained(choice, plan, must_wait)
        if self._capturing and (self._policy.tunes or (must_wait and choice.winner)):
            route.expires = at_once
        return stock() if result is None else result

    def _measure(self, stock: Callable[[], Any], terms: Terms, first: miss.FirstRun) -> tuple[Found, miss.Plan]:
        """The call's trials, after any race that is to be now."""
        op, may_tune = OPS[self._call.op], self._policy.tunes and not self._capturing
        self._results.refresh()
        found = families_of(self._results).find(self._call, self._place)
        if is_miss(found.entry, self._policy) and not (terms.stock_failed or self._policy.skips_stock(op.name)):
            if not op.stock_stands_in:
                first.run(stock)  # it goes first, so that a call which it rejects raises its error and leaves no trace
            elif may_tune:
                with contextlib.suppress(Exception), _private.unobserved():  # the user's call runs once, last
                    first.run(partial(op.stock, *self._met.args))
        plan = miss.plan_for(self._stay, self._met, found, terms, first) if may_tune else miss.Plan()
        return families_of(self._results).find(self._call, self._place) if plan.raced else found, plan

    def _run_untuned(self, plan: miss.Plan, result: Any) -> Any:
        self._route.keys += (self._call.op,)  # any new entry of the op may be one to borrow from
        if not self._policy.tunes:
            miss.complain(self._stay, self._place)
        if self._call.channels_last and isinstance(plan.expires, Waiting):  # the next calls then get their later layout
            kernel, result = winner.run_stock(self._call, self._met.args)
            self._route.run = winner.caller(kernel, self._met)
        return result

    def _run_winner(self, entry: Entry, plan: miss.Plan, must_wait: bool) -> winner.Served:
        allowed = self._policy._replace(backends=frozenset()) if must_wait else self._policy
        served = winner.run_best(self._call, self._met.args, allowed, entry, plan.absent, glances=not self._capturing)
        self._stay.seconds_tuning += served.seconds_compiling
        self._route.expires = self._route.expires or (None if served.for_good else at_once)
        if served.kernel:
            self._route.run = winner.caller(served.kernel, self._met)
        return served

    def _charge_rent(self, found: Found, plan: miss.Plan, served: winner.Served, terms: Terms) -> None:
        """A call that makes do with another's trials, or with the cheap candidates, can earn a race of its own."""
        makes_do = found.is_borrowed or any(trial.reason == NOT_WORTH_IT for trial in plan.absent)
        if makes_do and self._policy.tunes and self._route.expires is None:
            best = served.choice.winner
            self._route.expires = rent = Rent(self._route.device, best.stock_time if best else None)
            if served.outdated and not terms.hot:
                rent.waive()

    def _tell_of(self, choice: Choice, found: Found) -> None:
        """Record the call or warn of it, where that is due."""
        call, func = self._call, self._stock.func
        if self._policy.on_miss == "record" and (choice.wants_tuning or found.is_borrowed):
            run = self._route.run or (lambda _, args, kwargs: func(*args, **kwargs))
            self._route.run = miss.recording(self._stay, call, self._place, run)
        if choice.avoids_stock and not self._policy.skips_stock(call.op):
            message = f"a candidate serves {self._place[1]}, and perhaps other calls of {call.op}, as {choice.reason}."
            self._results.warn_once(f"stock's {call.op}", message)

    def _explained(self, choice: Choice, plan: miss.Plan, must_wait: bool) -> Choice:
        """With the reason that a report gives."""
        if must_wait and (self._policy.tunes or choice.winner):
            return choice._replace(reason=MET_IN_CAPTURE)
        return choice._replace(reason=plan.reason) if plan.reason and not choice.avoids_stock else choice


def _why_stock_must_run(met: Recognised) -> str | None:
    if not all(isinstance(mode, _private.QuietDispatchMode) for mode in _private.dispatch_modes()):
        return "another dispatch mode is watching, and would not see a winner's work"
    return None if met.call.statistics else met.spelling.stock_only
