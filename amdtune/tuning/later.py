"""The thread that works through the pending calls while the program is idle."""

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

import torch

from amdtune.backends.failures import explain
from amdtune.policy import Policy
from amdtune.tuning import memory, pending
from amdtune.tuning.budget import Budget
from amdtune.tuning.idle import PROGRAM, QUIET_SECONDS, TUNER, Pause
from amdtune.tuning.queue import Queue
from amdtune.tuning.tune import tune
from amdtune.tuning.waiting import UNTIMED, Waiting

logger = logging.getLogger("amdtune")

_CACHE_GROWTH = 0.5  # of the memory that torch holds, by one race, while there is plenty
_EXIT_PATIENCE = 10  # seconds

_tuner: threading.Thread | None = None
_starting = threading.Lock()
_exiting = False


def add(new: Waiting) -> Waiting:
    """Returns the one that stands for this call in the queue."""
    global _tuner
    each = pending.put(new)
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


def _tune_in_pauses() -> None:
    global _tuner
    while not _exiting:
        with _starting:
            if not _has_work():
                _tuner = None
                return
        if (pause := Pause.wait()) is None:
            continue
        for job, is_due in [(pending.time_stock, _is_worth_timing), (pending.race, _is_for_pauses)]:
            for each in filter(is_due, pending.by_stake()):
                if not (pause.is_over or _exiting):
                    _work_in(pause, job, each)
        while not pause.is_over and _has_work():  # what was passed over waits for a change
            time.sleep(QUIET_SECONDS)


def _is_for_pauses(each: Waiting) -> bool:
    return each.policy.on_miss == "later" and each.budget.remaining > 0


def _is_worth_timing(each: Waiting) -> bool:
    """It costs two runs of a stock that may be very slow, and one call alone has no order to decide."""
    is_new = each.stock is UNTIMED and len(each.company) > 1
    return is_new and _is_for_pauses(each) and not (each.policy.skips_stock(each.call.op) or pending.can_borrow(each))


def _has_work() -> bool:
    """It is asked while the program is busy, and must be quick."""
    return any(map(_is_for_pauses, pending.QUEUE.copy().values()))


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
        pending.finish(each)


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
    pending.QUEUE.clear()
    PROGRAM.memory, PROGRAM.threads = threading.Lock(), set()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
