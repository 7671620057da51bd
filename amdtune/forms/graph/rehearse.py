"""Models take other paths under capture. The calls met only there are tuned, and their winners run once, outside it."""

from collections.abc import Collection

import torch

from amdtune import _private
from amdtune.backends.failures import is_out_of_memory
from amdtune.cache import place_of
from amdtune.cache.families import families_of
from amdtune.choice import is_miss
from amdtune.intercept.stay import Stay, outside_scopes
from amdtune.intercept.winner import run_best
from amdtune.ops import OPS, Call
from amdtune.tuning import Queue, later
from amdtune.tuning.samples import random_args


def rehearse(calls: Collection[Call], device: torch.device, stay: Stay) -> bool:
    """Returns whether another capture would now hold a winner more."""
    routes, queue, gains = stay.routes, Queue(), False
    families = families_of(routes.results)
    for call in calls if routes.policy.tunes else ():
        if not families.find_on(call, device).is_borrowed:
            queue.add(call, device)
    with outside_scopes(), _private.unobserved():
        later.tune_when_allowed(queue, routes.policy, stay.budget)
        for call in calls:
            place = place_of(call, device)
            if (stored := families.find(call, place).entry) is None or is_miss(stored, routes.policy):
                continue
            try:
                served = run_best(call, random_args(OPS[call.op], call.args, device), routes.policy, stored)
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    continue
                raise
            if served.choice.replaces_stock:
                routes.rehearsed.setdefault(place[1], set()).add(call)
                gains = True
    return gains
