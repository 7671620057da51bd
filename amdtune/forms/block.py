"""Code whose forms cannot be raced, such as a `with` block. It is intercepted, in the faster layout."""

import sys
from collections.abc import Hashable
from functools import partial

from msgspec.structs import replace

from amdtune.cache.families import families_of
from amdtune.choice import choose
from amdtune.intercept.enter import enclosing
from amdtune.intercept.stay import Owner, Stay, outside_scopes
from amdtune.ops import Call, TensorSpec
from amdtune.tuning import Queue, later
from amdtune.tuning.devices import is_capturing

_channels_last_pays: dict[Hashable, bool] = {}  # by place in the code, and policy


def stay_for_block(scope: Owner, place: Hashable) -> Stay:
    """Channels-last flows if the policy lets it, unless it has not paid at this `place` in the code."""
    parent = enclosing()
    stay = Stay(scope, parent)
    if stay.policy.keep_strides is False and _channels_last_pays.get((place, stay.policy), True):
        stay = Stay(scope, parent, channels_last=True)
        stay.after_leaving.append(partial(_weigh_layouts, (place, stay.policy)))
    return stay


def _weigh_layouts(where: Hashable, stay: Stay) -> None:
    """Its channels-last calls, all together, against their contiguous twins."""
    if (where in _channels_last_pays and not stay.first_calls) or sys.exc_info()[0] or is_capturing():
        return
    policy, families = stay.routes.policy, families_of(stay.routes.results)
    flowed = [
        (_twin_of(route.choice.call), route.device, calls, route.choice.winner.time)
        for route, calls in stay.counts.items()
        if route.choice and route.choice.call.channels_last and route.choice.winner and route.choice.winner.time
    ]
    queue = Queue()
    for twin, device, calls, _ in flowed:
        if policy.tunes and families.find_on(twin, device).entry is None:
            queue.add(twin, device, calls)
    with outside_scopes():
        later.tune_when_allowed(queue, policy, stay.budget)
    gains = []
    for twin, device, calls, seconds in flowed:
        best = choose(twin, policy, families.find_on(twin, device).entry).winner
        if best and best.time:
            gains.append(calls * (best.time - seconds))
    if gains:
        _channels_last_pays[where] = sum(gains) > 0


def _twin_of(call: Call) -> Call:
    first = call.tensors[0]
    return replace(call, args=(TensorSpec.contiguous(first.shape, first.dtype), *call.args[1:]), channels_last=False)
