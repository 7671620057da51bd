"""The way from a call that has no route to its winner: recognise it, tune it if the policy says so, choose, and run."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.cache import Place
from amdtune.cache.families import Found, families_of
from amdtune.choice import NOT_WORTH_IT, Choice, choose, is_miss
from amdtune.intercept import miss, switch, winner
from amdtune.intercept.lookup import flattened, misalignment
from amdtune.intercept.recognise import FORWARD_GRADIENTS, Recognised, can_be_guarded, recognise
from amdtune.intercept.routes import Route, at_once
from amdtune.intercept.stay import Stay
from amdtune.ops import OPS, Spelling
from amdtune.tuning.rent import Rent
from amdtune.tuning.stock import result_if_valid
from amdtune.tuning.tune import Terms
from amdtune.tuning.waiting import Waiting

MET_IN_CAPTURE = "it was first met during graph capture: run it once before capturing"

_MOST_DESCRIBED = 16  # new sizes of one layer, once the budget is spent. Describing one takes as long as a small op


class _StockFailed(Exception):
    """On a valid call, which a candidate may still serve."""


def resolve(
    stay: Stay, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any], expired: Route | None = None
) -> Any:
    """Run a call, and leave a route for the next one like it."""
    flat, why = flattened(spelling, args, kwargs), expired.expires if expired else None
    values = (*flat[0], *flat[1].values())
    tensors, stock = [value for value in values if isinstance(value, Tensor)], partial(func, *args, **kwargs)
    if expired and isinstance(why, Rent) and not why.is_paid and _private.forward_ad_level() < 0:
        result = _timed_hit(why, stock if expired.run is None else partial(expired.run, tuple(tensors), args, kwargs))
        if result is not None:
            stay.counts[expired] += 1
            return result
    if why in stay.put_off:  # its whole call goes on and on
        miss.catch_up(stay)

    began = time.perf_counter()
    with _private.without_function_modes():
        is_plain = can_be_guarded(values, tensors)
        route = Route(_private.tensor_guard(tensors), misalignment(tensors), tensors[0].device) if is_plain else None
    if route is None:
        return stock()
    outline = (spelling, *[tensor.shape for tensor in tensors[1:]]) if stay.budget.remaining <= 0 else None
    if len(passed_on := stay.routes.passed_on.get(outline, [])) >= _MOST_DESCRIBED:
        route.keys, route.expires = (passed_on[0],), stay.budget.is_replaced_by
        stay.counts[route] += 1
    met = None if route.keys else recognise(spelling, args, kwargs, tensors, stay.routes.policy, stay.kind)
    if met is None:
        stay.routes.add(spelling, *flat, route, expired, resolve)
        return stock()

    stay.is_in_whole_call()  # a new call is a good moment for a block to find a new module
    route.switches = {read: read() for read in met.switches}
    if isinstance(met.place, str):
        route.choice, result = Choice(met.call, met.place), stock()
        route.expires = at_once if met.place == FORWARD_GRADIENTS else None
    else:
        hot = why.is_paid if isinstance(why, Rent) else isinstance(why, Waiting) and why.hot and not why.done
        result = _serve_or_rescue(stay, route, met, met.place, stock, Terms(hot))
        if outline and route.choice and route.choice.reason == miss.OUT_OF_BUDGET:
            miss.note_if_hopeless(stay, outline, met.call, met.place)
    if not switch.is_off():
        stay.routes.add(spelling, *flat, route, expired, resolve)
    stay.count_first_call(route, time.perf_counter() - began)
    return result


def _timed_hit(rent: Rent, run: Callable[[], Any]) -> Any:
    """None if it failed. It is then tried again the long way, which knows what to do about that."""
    try:
        return rent.sample(run)
    except (Exception, SystemExit) as error:
        explain(error)
        return None


def _serve_or_rescue(
    stay: Stay, route: Route, met: Recognised, place: Place, stock: "partial[Any]", terms: Terms
) -> Any:
    capturing = route.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def watched_stock() -> Any:
        try:
            return stock()
        except Exception as error:
            explain(error)
            with _private.unobserved():
                if capturing or not stay.policy.tunes or result_if_valid(met.call) is None:
                    raise
        raise _StockFailed

    try:
        return _serve(stay, route, met, place, stock.func, watched_stock, terms, capturing)
    except _StockFailed:
        pass
    # If no candidate serves, stock runs again, and the program gets its own exception.
    return _serve(stay, route, met, place, stock.func, stock, Terms(hot=True, stock_failed=True), capturing)


def _serve(
    stay: Stay,
    route: Route,
    met: Recognised,
    place: Place,
    func: Any,
    stock: Callable[[], Any],
    terms: Terms,
    capturing: bool,
) -> Any:
    """Fill in the route, and return the call's result."""
    call, policy, results = met.call, stay.routes.policy, stay.routes.results
    results.refresh()
    found = families_of(results).find(call, place)
    first, stands_in = miss.FirstRun(), OPS[call.op].stock_stands_in
    if is_miss(found.entry, policy) and not (terms.stock_failed or policy.skips_stock(call.op)):
        if not stands_in:
            first.run(stock)  # it goes first, so that a call which it rejects raises its error and leaves no trace
        elif policy.tunes and not capturing:
            with contextlib.suppress(Exception), _private.unobserved():  # the user's call runs once, last
                first.run(partial(OPS[call.op].stock, *met.args))

    plan = miss.plan_for(stay, met, found, terms, first) if policy.tunes and not capturing else miss.Plan()
    if plan.raced:
        found = families_of(results).find(call, place)
    choice, result = choose(call, policy, found.entry, plan.absent), None if stands_in else first.result
    route.keys, route.expires = (place[1], found.own[1], found.source[1]), plan.expires

    # A winner's first run may compile or allocate, which capture forbids.
    is_new = choice.replaces_stock or choice.wants_tuning
    must_wait = capturing and is_new and not stay.routes.is_rehearsed(call, place[1])
    if found.entry is None or choice.wants_tuning:
        route.keys += (call.op,)  # any new entry of the op may be one to borrow from
        if not policy.tunes:
            miss.complain(stay, place)
        if call.channels_last and isinstance(plan.expires, Waiting):  # the next calls then get their later layout
            kernel, result = winner.run_stock(call, met.args)
            route.run = winner.caller(kernel, met)
    elif reason := _why_stock_must_run(met):
        choice = choice.overruled(reason)
    else:
        allowed = policy._replace(backends=frozenset()) if must_wait else policy
        served = winner.run_best(call, met.args, allowed, found.entry, plan.absent, glances=not capturing)
        choice, stay.seconds_tuning = served.choice, stay.seconds_tuning + served.seconds_compiling
        route.expires = route.expires or (None if served.for_good else at_once)
        if served.kernel:
            route.run, result = winner.caller(served.kernel, met), served.result
        if policy.tunes and route.expires is None and _makes_do(found, plan):
            route.expires = rent = Rent(route.device, choice.winner.stock_time if choice.winner else None)
            if served.outdated and not terms.hot:
                rent.waive()

    if policy.on_miss == "record" and (choice.wants_tuning or found.is_borrowed):
        route.run = miss.recording(stay, call, place, route.run or (lambda _, args, kwargs: func(*args, **kwargs)))
    if choice.avoids_stock and not policy.skips_stock(call.op):
        message = f"a candidate serves {place[1]}, and perhaps other calls of {call.op}, as {choice.reason}."
        results.warn_once(f"stock's {call.op}", message)

    if must_wait and (policy.tunes or choice.winner):
        choice, route.expires = choice._replace(reason=MET_IN_CAPTURE), at_once
    elif policy.tunes and capturing:
        route.expires = at_once
    elif plan.reason and not choice.avoids_stock:
        choice = choice._replace(reason=plan.reason)
    route.choice = choice
    return stock() if result is None else result


def _why_stock_must_run(met: Recognised) -> str | None:
    if not all(isinstance(mode, _private.QuietDispatchMode) for mode in _private.dispatch_modes()):
        return "another dispatch mode is watching, and would not see a winner's work"
    return None if met.call.statistics else met.spelling.stock_only


def _makes_do(found: Found, plan: miss.Plan) -> bool:
    return found.is_borrowed or any(trial.reason == NOT_WORTH_IT for trial in plan.absent)
