"""The way from a call that has no route to its winner: recognise it, tune it if the policy says so, choose, and run."""

import time
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.cache import Line, Place, Trial, line_at
from amdtune.cache.recorder import Recorder, recorder_for
from amdtune.choice import Choice, choose, is_miss
from amdtune.intercept import switch, winner
from amdtune.intercept.lookup import flattened, misalignment
from amdtune.intercept.recognise import FORWARD_GRADIENTS, Recognised, can_be_guarded, recognise
from amdtune.intercept.routes import Route
from amdtune.intercept.stay import Stay, outside_scopes
from amdtune.ops import Spelling
from amdtune.tuning import Budget
from amdtune.tuning.tune import is_unfinished, tune

MET_IN_CAPTURE = "it was first met during graph capture: run it once before capturing"


class UntunedError(RuntimeError):
    """A call has no stored result, and the policy is `on_miss="error"`."""


def resolve(
    stay: Stay, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any], expired: Route | None = None
) -> Any:
    """Run a call, and leave a route for the next one like it."""
    began, flat = time.perf_counter(), flattened(spelling, args, kwargs)
    values = (*flat[0], *flat[1].values())
    tensors = [value for value in values if isinstance(value, Tensor)]
    with _private.without_function_modes():
        is_plain = can_be_guarded(values, tensors)
        route = Route(_private.tensor_guard(tensors), misalignment(tensors), tensors[0].device) if is_plain else None
    if route is None:
        return func(*args, **kwargs)
    met = recognise(spelling, args, kwargs, tensors, stay.routes.policy, stay.kind)
    if met is None:
        stay.routes.add(spelling, *flat, route, expired, resolve)
        return func(*args, **kwargs)

    route.switches = {read: read() for read in met.switches}
    if isinstance(met.place, str):
        route.choice, result = Choice(met.call, met.place), func(*args, **kwargs)
        route.expires = _at_once if met.place == FORWARD_GRADIENTS else None
    else:
        route.key = met.place[1]
        result = _serve(stay, route, met, met.place, partial(func, *args, **kwargs))
    if not switch.is_off():
        stay.routes.add(spelling, *flat, route, expired, resolve)
    stay.count_first_call(route, time.perf_counter() - began)
    return result


def _serve(stay: Stay, route: Route, met: Recognised, place: Place, stock: "partial[Any]") -> Any:
    """Fill in the route, and return the call's result."""
    call, key, policy, results = met.call, place[1], stay.routes.policy, stay.routes.results
    capturing = route.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    results.refresh()
    # Stock goes first, so that a call which it rejects raises its error and leaves no trace.
    result = stock() if is_miss(results.entries.get(place)) else None

    absent: list[Trial] = []
    if policy.tunes and not capturing:
        with outside_scopes():
            absent = tune(call, route.device, policy, stay.budget, met.args)
    stored = results.entries.get(place)
    choice = choose(call, policy, stored, absent)

    # A winner's first run may compile or allocate, which capture forbids.
    must_wait = capturing and not stay.routes.is_rehearsed(call, key) and (choice.replaces_stock or choice.wants_tuning)
    if stored is None or choice.wants_tuning:
        _pass_on(stay, route, choice, place, stock.func)
    elif reason := _why_stock_must_run(met):
        choice = choice.overruled(reason)
    else:
        allowed = policy._replace(backends=frozenset()) if must_wait else policy
        choice, kernel, ours, for_good = winner.run_best(call, met.args, allowed, stored, absent)
        route.expires = None if for_good else _at_once
        if kernel:
            route.run, result = winner.caller(kernel, met), ours

    if must_wait and (policy.tunes or choice.winner):
        choice, route.expires = choice._replace(reason=MET_IN_CAPTURE), _at_once
    elif policy.tunes and capturing:
        route.expires = _at_once
    elif policy.tunes and (choice.wants_tuning or is_unfinished(absent)):
        route.expires = route.expires or partial(_has_time_of_its_own, weakref.ref(stay.budget))
        if stay.budget.remaining <= 0:
            choice = choice._replace(reason="the tuning budget ran out")
            _warn_of_budget(stay.budget, key)
    route.choice = choice
    return stock() if result is None else result


def _why_stock_must_run(met: Recognised) -> str | None:
    if not all(isinstance(mode, _private.QuietDispatchMode) for mode in _private.dispatch_modes()):
        return "another dispatch mode is watching, and would not see a winner's work"
    return None if met.call.statistics else met.spelling.stock_only


def _pass_on(stay: Stay, route: Route, choice: Choice, place: Place, func: Any) -> None:
    """What the policy wants for a miss, beside running stock."""
    results, (machine, key) = stay.routes.results, place
    if not stay.policy.tunes and (why := results.why_unused(machine, key)):
        results.warn_of_unused(why)
    if stay.policy.on_miss == "error":
        raise UntunedError(
            f"{key} has no result for {machine.device} in {results.path or 'memory'}. "
            'Tune it first, or choose another `on_miss`, such as "stock".'
        )
    if stay.policy.on_miss == "record":
        recorder, line = recorder_for(results), line_at(place, choice.call)
        recorder.count(line)
        route.run = partial(_run_and_record, func, recorder, line)


def _run_and_record(func: Any, recorder: Recorder, line: Line, _: object, args: Any, kwargs: dict[str, Any]) -> Any:
    result = func(*args, **kwargs)
    recorder.count(line)
    return result


def _at_once(_: Budget) -> bool:
    return True


def _has_time_of_its_own(tried: Callable[[], Budget | None], budget: Budget) -> bool:
    return budget is not tried() and budget.remaining > 0


def _warn_of_budget(budget: Budget, key: str) -> None:
    if not budget.warned:
        budget.warned = True
        warnings.warn(
            f"amdtune: the tuning budget of {budget.seconds:g} s ran out at {key}. Calls without a result now run "
            "stock. Raise `budget`, or run again: results so far are kept.",
            stacklevel=2,
        )
