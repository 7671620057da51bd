"""The way from a call that has no route to a route: recognise it, have it served, and remember how."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.choice import Choice
from amdtune.intercept import miss, subclasses, switch
from amdtune.intercept.lookup import flattened, misalignment
from amdtune.intercept.recognise import FORWARD_GRADIENTS, can_be_guarded, recognise
from amdtune.intercept.routes import Route, at_once
from amdtune.intercept.serving import Serving
from amdtune.intercept.stay import Stay
from amdtune.ops import Spelling
from amdtune.tuning.rent import Rent
from amdtune.tuning.tune import Terms
from amdtune.tuning.waiting import Waiting

_MOST_DESCRIBED = 16  # new sizes of one layer, once the budget is spent. Describing one takes as long as a small op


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
        return subclasses.run(stay, spelling, func, args, kwargs, resolve)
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
        result = Serving(stay, route, met, met.place, stock).run(Terms(hot))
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
