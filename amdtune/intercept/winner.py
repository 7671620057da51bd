"""From a choice to a kernel that runs, and the way in which later calls reach it."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends import Kernel, explain
from amdtune.cache import Entry, Trial
from amdtune.choice import Choice, choose
from amdtune.intercept.recognise import Recognised, bind
from amdtune.intercept.routes import Run
from amdtune.ops import OPS, Args, Call, autocast, stock_of
from amdtune.policy import Policy
from amdtune.tuning.conform import completed, require_like
from amdtune.tuning.entrants import candidate_of, why_outdated
from amdtune.tuning.race import is_out_of_memory


class Served(NamedTuple):
    choice: Choice
    kernel: Kernel | None  # None if the call is to run as the user wrote it
    result: Any
    for_good: bool  # not if a better candidate only lacked memory


def run_best(call: Call, args: Args, policy: Policy, stored: Entry, absent: Iterable[Trial] = ()) -> Served:
    """Run the winner. One that is gone, refuses this exact call or fails is absent from the next choice."""
    assert stored.result is not None
    with _private.without_function_modes():
        device, absent, for_good = args[0].device, list(absent), True
    expected = stored.result.resized(OPS[call.op].result_shape(*call.args))
    while (choice := choose(call, policy, stored, absent)).winner and choice.replaces_stock:
        trial = choice.winner
        try:
            with _private.unobserved():
                candidate = candidate_of(trial, call.op, args, policy)
                if isinstance(candidate, Trial):
                    absent.append(candidate)
                    if not policy.tunes and (why := why_outdated(trial, call.op, args, stored)):
                        policy.results.warn_of_unused(why)
                    continue
                kernel = completed(call, candidate.build(expected, *args), expected, trial.reuses_result)
            kernel = _for_device(kernel, device)
            result = kernel(*args)
            require_like(result[0] if call.statistics else result, expected, device)
            return Served(choice, kernel, result, for_good)
        except (Exception, SystemExit) as error:
            absent.append(Trial(*trial.identity, reason=explain(error)))
            for_good = for_good and not is_out_of_memory(error)
    if not call.channels_last:
        return Served(choice, None, None, for_good)
    kernel = _for_device(stock_of(call), device)
    return Served(choice, kernel, kernel(*args), for_good)


def _for_device(kernel: Kernel, device: torch.device) -> Kernel:
    if torch.is_autocast_enabled(device.type):
        kernel = partial(_run_without_autocast, kernel)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        kernel = partial(_run_on_device, device.index, kernel)
    return kernel


def _run_without_autocast(kernel: Kernel, *args: Any) -> Tensor:
    with _private.without_autocast():
        return kernel(*args)


def _run_on_device(index: int, kernel: Kernel, *args: Any) -> Tensor:
    if torch.cuda.current_device() == index:
        return kernel(*args)
    with torch.cuda.device(index):
        return kernel(*args)


def caller(kernel: Kernel, met: Recognised) -> Run:
    """How later calls reach the kernel. It keeps no tensor."""
    spelling, cast = met.spelling, met.cast
    places = {id(tensor): place for place, tensor in enumerate(met.tensors)}
    if len(places) < len(met.tensors) or any(isinstance(arg, Tensor) and id(arg) not in places for arg in met.args):
        return lambda _, args, kwargs: kernel(*autocast.cast(bind(spelling, args, kwargs).args, cast))
    scalars = tuple(None if isinstance(arg, Tensor) else arg for arg in met.args)
    order = [places.get(id(arg), len(places) + at) for at, arg in enumerate(met.args)]
    if order == list(range(len(places))):  # the op's arguments are the call's tensors
        return lambda tensors, _, __: kernel(*tensors)
    arrange = operator.itemgetter(*order)  # of two or more, or the order would be the call's
    return lambda tensors, _, __: kernel(*arrange(tensors + scalars))
