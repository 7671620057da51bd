"""A call whose race is put off: until the end of a whole call, until the program is idle, or until there is memory."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from amdtune.backends import Candidate
from amdtune.ops import Call, TensorSpec
from amdtune.policy import Policy
from amdtune.tuning import memory
from amdtune.tuning.budget import Budget
from amdtune.tuning.timing import Timing

UNTIMED = Timing(0, 0)

_SLOWEST_LAUNCH = 2e-4  # seconds. A stock that keeps the host for longer is doing something that a rival may not
_HOST_WORK = 3  # an intercepted model's host time is at least so many times that of its tunable calls


@dataclass(eq=False)
class Waiting:
    """Called on each hit, it tells whether the call is to be resolved anew."""

    call: Call
    device: torch.device
    policy: Policy
    budget: Budget
    hot: bool = False
    was_a_miss: bool = True  # and did not only lack some candidates' trials
    hits: int = 1
    done: bool = False
    passed_over: bool = False  # its turn came, and it could not be raced
    deadline: float = math.inf
    time_saved: float = 0.0  # by its winner on each hit, once the queue is done with it
    # What a whole call has learnt of it.
    stock: Timing = UNTIMED
    company: Sequence["Waiting"] = ()  # all that the same eager whole call has queued
    result: TensorSpec | None = None
    compiling: list[Candidate] = field(default_factory=list)
    awaits_a_self_test: bool = False

    def __call__(self, budget: Budget) -> bool:
        self.hits += 1
        if self.done or self.policy.on_miss == "later":
            return self.done
        if self.passed_over:
            return memory.needed_to_race(self.call, self.device) <= memory.recently_free(self.device)
        return time.monotonic() > self.deadline

    @property
    def is_expected(self) -> bool:
        """Whether its race will come without any change in memory or budget."""
        return not (self.done or self.passed_over) and self.budget.remaining > 0

    @property
    def launch_seconds(self) -> float:
        return 0 if self.device.type == "cpu" else min(self.stock.host, _SLOWEST_LAUNCH)

    def at_stake(self, is_host_bound: bool) -> float:
        """Seconds of stock's that a faster kernel could shorten, outside a graph."""
        return 0 if is_host_bound or self.stock.device <= self.launch_seconds else self.hits * self.stock.device


def are_host_bound(calls: Iterable[Waiting]) -> bool:
    """Whether the GPU waits for these calls to be launched, so that faster kernels would gain nothing."""
    return sum(each.hits * (_HOST_WORK * each.launch_seconds - each.stock.device) for each in calls) > 0
