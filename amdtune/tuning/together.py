"""Tuning all the new calls of a whole call together: knowing them all tells what to compile, and what not to."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from amdtune.backends import Candidate
from amdtune.cache import Entry, machine_of, place_of
from amdtune.cache.families import families_of
from amdtune.cache.records import Identity
from amdtune.choice import growth, is_miss
from amdtune.ops import Args, TensorSpec, family_of, stock_of
from amdtune.ops.base import result_like
from amdtune.ops.cases import in_channels_last
from amdtune.ops.family import nearest
from amdtune.tuning import later, memory, timing
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.building import side_by_side
from amdtune.tuning.devices import on_device
from amdtune.tuning.entrants import Thrift, entrants, nothing_costly, track_records
from amdtune.tuning.progress import progress
from amdtune.tuning.queue import rough_cost
from amdtune.tuning.samples import empty_args
from amdtune.tuning.timing import Timing
from amdtune.tuning.tune import NO_ROOM, Terms, tune
from amdtune.tuning.waiting import Waiting, are_host_bound

# Shares of the time at stake, from the costliest call down.
_HEAD = 0.5  # these try every candidate, and show which ones the rest need try
_TAIL = 0.98  # beyond this, no costly candidate could repay its trial
_PATIENCE = 10  # seconds. A whole call that goes on for longer does not wait for its end
_BYTES_A_SECOND = 5e11  # a guess, for a call that there is no memory to time
_NEVER_CLOSE = 1.15  # a track record


def learn(each: Waiting, args: Args, stored: Entry | None, out: Tensor | None) -> None:
    """While the caller's tensors are at hand: what stock takes, and what would have to be compiled."""
    call, policy, known = each.call, each.policy, stored.stock if stored else None
    each.deadline = time.monotonic() + _PATIENCE
    own = policy.results.entries.get(families_of(policy.results).find_on(call, each.device).home)
    field = entrants(call, args, policy, own)
    each.compiling = [candidate for candidate in field.candidates if candidate.compiles]
    each.awaits_a_self_test = bool(field.self_tests)
    for test in field.self_tests:
        test.start()
    if out is not None:
        each.result = in_channels_last(TensorSpec.of(out)) if call.channels_last else TensorSpec.of(out)
        each.stock = Timing(0, rough_cost(call) / _BYTES_A_SECOND)
        with memory.if_it_fits(), on_device(each.device):
            each.stock = timing.timer_for(each.device, 0)(partial(stock_of(call), *args))
    elif stored and stored.result and known:
        each.result = result_like(stored.result, call)
        each.stock = Timing(known.host_time or 0, (known.device_time or 0) * growth(stored.call, call))


def tune_together(waiting: Sequence[Waiting], budget: Budget, other_seconds: float, thrifty: bool) -> None:
    """`other_seconds` is stock's time for the whole call's other tunable calls."""
    try:
        stakes = _stakes(waiting, thrifty)
        total = other_seconds + sum(stakes.values())
        so_far, ops = other_seconds, set()
        heads: list[Waiting] = []
        middle: list[Waiting] = []
        tail: list[Waiting] = []
        for each in sorted(stakes, key=stakes.__getitem__, reverse=True):
            is_head = so_far - other_seconds < _HEAD * (total - other_seconds) or each.call.op not in ops
            (tail if thrifty and so_far >= _TAIL * total else heads if is_head else middle).append(each)
            so_far += stakes[each]
            ops.add(each.call.op)
        with contextlib.suppress(OutOfTime), memory.given_back(waiting[0].device):
            for late in (False, True):  # a self-test takes seconds, in which the other calls can race
                now = [[each for each in wave if each.awaits_a_self_test == late] for wave in (heads, middle, tail)]
                _tune_waves(budget, *now)
    finally:
        for each in waiting:
            each.done = not each.passed_over


def _stakes(waiting: Sequence[Waiting], thrifty: bool) -> dict[Waiting, float]:
    """Stock's seconds, by the calls that need a race. The others will borrow, and add to their lenders' stakes."""

    is_host_bound = are_host_bound(waiting)

    def seconds(each: Waiting) -> float:
        return each.at_stake(is_host_bound) if thrifty else each.hits * each.stock.device

    stakes: dict[Waiting, float] = defaultdict(float)
    lenders: defaultdict[tuple[str, torch.device], dict[Waiting, tuple[int, ...]]] = defaultdict(dict)
    for each in sorted(waiting, key=seconds, reverse=True):
        family, sizes = family_of(each.call)
        lender = nearest(sizes, lenders[family, each.device]) if _has_no_trials(each) else None
        if lender is None:
            lenders[family, each.device][each] = sizes
        stakes[lender or each] += seconds(each)
    return stakes


def _has_no_trials(each: Waiting) -> bool:
    return is_miss(each.policy.results.entries.get(place_of(each.call, each.device)), each.policy)


def _records_near(each: Waiting) -> dict[Identity, float]:
    return track_records(families_of(each.policy.results).neighbours(each.call, machine_of(each.device)))


def _has_always_lost(records: dict[Identity, float], _: str, candidate: Candidate | None) -> bool:
    return candidate is not None and candidate.compiles and records.get(candidate.identity, 1) > _NEVER_CLOSE


def _tune_waves(budget: Budget, heads: list[Waiting], middle: list[Waiting], tail: list[Waiting]) -> None:
    _tune_wave(dict.fromkeys(heads), budget)
    _tune_wave({each: partial(_has_always_lost, _records_near(each)) for each in middle}, budget)
    _tune_wave(dict.fromkeys(tail, nothing_costly), budget)


def _tune_wave(wave: dict[Waiting, Thrift | None], budget: Budget) -> None:
    """Kernels are compiled for stand-ins that have no memory. A race then finds them in the compilers' caches."""
    builds = [
        partial(candidate.build, each.result, *empty_args(each.call.args, torch.device("meta")))
        for each, thrift in wave.items()
        for candidate in each.compiling
        if not (thrift and thrift(candidate.backend, candidate))
    ]
    with budget.turn(), progress("compiling", len(builds), budget) as advance:
        side_by_side(builds, budget, advance)
    for each, thrift in wave.items():
        if NO_ROOM in tune(each.call, each.device, each.policy, budget, terms=Terms(each.hot, thrift=thrift)):
            each.passed_over = True
            later.add(each)
