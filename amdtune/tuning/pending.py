"""The process's queue of calls that wait for a race."""

import contextlib
from collections.abc import Hashable
from functools import partial

from amdtune import _private
from amdtune.cache.families import families_of
from amdtune.choice import choose, is_miss
from amdtune.ops import OPS, stock_of
from amdtune.ops.base import switched, switches_of
from amdtune.ops.spec import DTYPES
from amdtune.tuning import memory, timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.devices import on_device
from amdtune.tuning.entrants import nothing_costly
from amdtune.tuning.queue import rough_cost
from amdtune.tuning.samples import random_args
from amdtune.tuning.stock import VERY_SLOW
from amdtune.tuning.tune import NO_ROOM, Terms, is_unfinished, tune
from amdtune.tuning.waiting import Waiting, are_host_bound

_MOST_WAITING = 4096

QUEUE: dict[Hashable, Waiting] = {}


def put(new: Waiting) -> Waiting:
    """Returns the one that stands for this call in the queue."""
    if len(QUEUE) >= _MOST_WAITING:
        finish(min(list(QUEUE.values()), key=_rough_stake))
    each = QUEUE.setdefault(_name(new), new)
    each.hot |= new.hot
    each.budget = new.budget
    return each


def work_through(budget: Budget) -> int:
    """On this thread. Returns how many calls are left."""
    for each in by_stake():
        if budget.remaining > 0:
            with memory.given_back(each.device):
                race(each, budget)
    for each in by_stake():
        if can_borrow(each):
            finish(each)
    return len(QUEUE)


def _name(each: Waiting) -> Hashable:
    return each.call, each.device, each.policy


def _rough_stake(each: Waiting) -> int:
    return each.hits * rough_cost(each.call)


def by_stake() -> list[Waiting]:
    waiting = list(QUEUE.copy().values())
    companies = {id(each.company): each.company for each in waiting}
    host_bound = {name: are_host_bound(company) for name, company in companies.items()}
    stakes = {each: (each.at_stake(host_bound.get(id(each.company), False)), _rough_stake(each)) for each in waiting}
    return sorted(waiting, key=stakes.__getitem__, reverse=True)


def finish(each: Waiting) -> None:
    stored = families_of(each.policy.results).find_on(each.call, each.device).entry
    each.time_saved = choose(each.call, each.policy, stored).time_saved
    each.done = True
    QUEUE.pop(_name(each), None)


def can_borrow(each: Waiting) -> bool:
    """From a race that has ended since it was queued."""
    found = families_of(each.policy.results).find_on(each.call, each.device)
    return each.was_a_miss and not each.hot and found.is_borrowed and not is_miss(found.entry, each.policy)


def _has_its_switches(each: Waiting) -> bool:
    """They are the whole process's, and not ours to flip."""
    call = each.call
    return switched(switches_of(OPS[call.op], each.device.type, DTYPES[call.tensors[0].dtype])) == call.switches


def time_stock(each: Waiting, budget: Budget) -> None:
    """Sizes do not tell where stock is slow, nor whether the GPU waits for launches."""
    call, device = each.call, each.device
    if not (_has_its_switches(each) and memory.has_room_to_race(call, device)):
        return
    # If stock fails, its race will say so.
    with contextlib.suppress(OutOfTime, RuntimeError), budget.turn(), _private.unobserved(), on_device(device):
        timer = timing.timer_for(device, 0)
        run = partial(stock_of(call), *random_args(OPS[call.op], call.args, device))
        first = timer(run)  # a library may be loading its kernel
        measured = first if first.cost > VERY_SLOW else timer(run)
        budget.require_quiet()
        each.stock = measured


def race(each: Waiting, budget: Budget) -> None:
    call, device = each.call, each.device
    if budget.remaining <= 0:
        return
    terms = Terms(each.hot, thrift=nothing_costly if not each.hot and are_host_bound(each.company) else None)
    if each.done or can_borrow(each):
        finish(each)
    elif not _has_its_switches(each) or NO_ROOM in (absent := tune(call, device, each.policy, budget, terms=terms)):
        each.passed_over = True
    elif budget.remaining > 0 or not (is_unfinished(absent) or _is_a_miss(each)):
        finish(each)


def _is_a_miss(each: Waiting) -> bool:
    found = families_of(each.policy.results).find_on(each.call, each.device)
    return found.is_borrowed or is_miss(found.entry, each.policy)
