"""The process's queue of calls that wait for a race, and the thread that works through it while the program is idle."""

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial

import torch

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.cache.families import families_of
from amdtune.choice import choose, is_miss
from amdtune.ops import OPS, stock_of
from amdtune.ops.base import switched, switches_of
from amdtune.ops.spec import DTYPES
from amdtune.policy import Policy
from amdtune.tuning import memory, timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.devices import on_device
from amdtune.tuning.entrants import nothing_costly
from amdtune.tuning.idle import PROGRAM, QUIET_SECONDS, TUNER, Pause
from amdtune.tuning.queue import Queue, rough_cost
from amdtune.tuning.samples import random_args
from amdtune.tuning.stock import VERY_SLOW
from amdtune.tuning.tune import NO_ROOM, Terms, is_unfinished, tune
from amdtune.tuning.waiting import UNTIMED, Waiting, are_host_bound

logger = logging.getLogger("amdtune")

_MOST_WAITING = 4096
_CACHE_GROWTH = 0.5  # of the memory that torch holds, by one race, while there is plenty
_EXIT_PATIENCE = 10  # seconds

_queue: dict[Hashable, Waiting] = {}
_tuner: threading.Thread | None = None
_starting = threading.Lock()
_exiting = False


def add(new: Waiting) -> Waiting:
    """Returns the one that stands for this call in the queue."""
    global _tuner
    if len(_queue) >= _MOST_WAITING:
        _finish(min(list(_queue.values()), key=_rough_stake))
    each = _queue.setdefault(_name(new), new)
    each.hot |= new.hot
    each.budget = new.budget
    if new.policy.on_miss == "later":
        PROGRAM.threads.add(threading.get_ident())
        with _starting, contextlib.suppress(RuntimeError):  # no thread starts at exit
            if _tuner is None:
                (thread := threading.Thread(target=_tune_in_pauses, name=TUNER, daemon=True)).start()
                _tuner = thread
    return each


def tune_when_allowed(queue: Queue, policy: Policy, budget: Budget) -> None:
    """Here and now, unless the policy is that no call waits."""
    for calls, device in queue.batches():
        for call in calls:
            if policy.on_miss == "later":
                add(Waiting(call, device, policy, budget))
            else:
                with memory.given_back(device):
                    tune(call, device, policy, budget)


def work_through(budget: Budget) -> int:
    """On this thread. Returns how many calls are left."""
    for each in _by_stake():
        if budget.remaining > 0:
            with memory.given_back(each.device):
                _tune(each, budget)
    for each in _by_stake():
        if _can_borrow(each):
            _finish(each)
    return len(_queue)


def _name(each: Waiting) -> Hashable:
    return each.call, each.device, each.policy


def _rough_stake(each: Waiting) -> int:
    return each.hits * rough_cost(each.call)


def _by_stake() -> list[Waiting]:
    waiting = list(_queue.copy().values())
    companies = {id(each.company): each.company for each in waiting}
    host_bound = {name: are_host_bound(company) for name, company in companies.items()}
    stakes = {each: (each.at_stake(host_bound.get(id(each.company), False)), _rough_stake(each)) for each in waiting}
    return sorted(waiting, key=stakes.__getitem__, reverse=True)


def _finish(each: Waiting) -> None:
    stored = families_of(each.policy.results).find_on(each.call, each.device).entry
    each.time_saved, each.done = choose(each.call, each.policy, stored).time_saved, True
    _queue.pop(_name(each), None)


def _can_borrow(each: Waiting) -> bool:
    """From a race that has ended since it was queued."""
    found = families_of(each.policy.results).find_on(each.call, each.device)
    return each.was_a_miss and not each.hot and found.is_borrowed and not is_miss(found.entry, each.policy)


def _has_its_switches(each: Waiting) -> bool:
    """They are the whole process's, and not ours to flip."""
    call = each.call
    return switched(switches_of(OPS[call.op], each.device.type, DTYPES[call.tensors[0].dtype])) == call.switches


def _time_stock(each: Waiting, budget: Budget) -> None:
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


def _tune(each: Waiting, budget: Budget) -> None:
    call, device = each.call, each.device
    if budget.remaining <= 0:
        return
    terms = Terms(each.hot, thrift=nothing_costly if not each.hot and are_host_bound(each.company) else None)
    if each.done or _can_borrow(each):
        _finish(each)
    elif not _has_its_switches(each) or NO_ROOM in (absent := tune(call, device, each.policy, budget, terms=terms)):
        each.passed_over = True
    elif budget.remaining > 0 or not (is_unfinished(absent) or _is_a_miss(each)):
        _finish(each)


def _is_a_miss(each: Waiting) -> bool:
    found = families_of(each.policy.results).find_on(each.call, each.device)
    return found.is_borrowed or is_miss(found.entry, each.policy)


def _tune_in_pauses() -> None:
    global _tuner
    while not _exiting:
        with _starting:
            if not _has_work():
                _tuner = None
                return
        if (pause := Pause.wait()) is None:
            continue
        for job, is_due in [(_time_stock, _is_worth_timing), (_tune, _is_for_pauses)]:
            for each in filter(is_due, _by_stake()):
                if not (pause.is_over or _exiting):
                    _work_in(pause, job, each)
        while not pause.is_over and _has_work():  # what was passed over waits for a change
            time.sleep(QUIET_SECONDS)


def _is_for_pauses(each: Waiting) -> bool:
    return each.policy.on_miss == "later" and each.budget.remaining > 0


def _is_worth_timing(each: Waiting) -> bool:
    """It costs two runs of a stock that may be very slow, and one call alone has no order to decide."""
    is_new = each.stock is UNTIMED and len(each.company) > 1
    return is_new and _is_for_pauses(each) and not (each.policy.skips_stock(each.call.op) or _can_borrow(each))


def _has_work() -> bool:
    """It is asked while the program is busy, and must be quick."""
    return any(map(_is_for_pauses, _queue.copy().values()))


def _work_in(pause: Pause, job: Callable[[Waiting, Budget], None], each: Waiting) -> None:
    device = each.device
    try:
        if device.type == "cuda":
            torch.cuda.default_stream(device).synchronize()  # the program may have left work behind
        is_tight = memory.could_starve_the_program(memory.needed_to_race(each.call, device), device)
        held = PROGRAM.memory if is_tight else contextlib.nullcontext()
        # Emptying the cache makes the next job allocate afresh, which takes time.
        with held, memory.given_back(device, 0 if is_tight else _CACHE_GROWTH), pause.drawing_on(each.budget):
            job(each, pause)
    except Exception as error:
        logger.warning("could not tune %s: %s", each.call.op, explain(error))
        _finish(each)


@atexit.register
def _stop() -> None:
    """A thread that is killed in a kernel can take the process with it, and its candidate would get the blame."""
    global _exiting
    _exiting = PROGRAM.is_active = True
    if tuner := _tuner:
        tuner.join(_EXIT_PATIENCE)


def _after_fork() -> None:
    global _tuner, _starting
    _tuner, _starting = None, threading.Lock()
    _queue.clear()
    PROGRAM.memory, PROGRAM.threads = threading.Lock(), set()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
