"""From a choice to a kernel that runs, and the way in which later calls reach it."""

import operator
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends import Kernel
from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.cache import Entry, Trial
from amdtune.choice import Choice, choose, growth
from amdtune.intercept.recognise import Recognised, bind_any
from amdtune.intercept.routes import Run
from amdtune.intercept.stay import outside_scopes
from amdtune.ops import Args, Call, autocast, stock_of
from amdtune.ops.base import result_like
from amdtune.ops.in_place import OnCopies
from amdtune.policy import Policy
from amdtune.tuning import memory
from amdtune.tuning.conform import WrongResult, completed, require_like
from amdtune.tuning.devices import is_capturing
from amdtune.tuning.entrants import candidate_of, why_outdated
from amdtune.tuning.glance import glance


class Served(NamedTuple):
    choice: Choice
    kernel: Kernel | None  # None if the call is to run as the user wrote it
    result: Any
    for_good: bool  # not if a better candidate only lacked memory
    outdated: bool  # a better candidate has a new version
    seconds_compiling: float


def run_best(
    call: Call, args: Args, policy: Policy, stored: Entry, absent: Iterable[Trial] = (), glances: bool = True
) -> Served:
    """Run the winner. One that is gone, refuses this exact call or fails is absent from the next choice."""
    assert stored.result is not None
    with _private.without_function_modes():
        device, absent = args[0].device, list(absent)
    expected = result_like(stored.result, call)
    for_good, outdated, compiling = True, False, 0.0
    while (choice := choose(call, policy, stored, absent)).winner and choice.replaces_stock:
        trial, began = choice.winner, time.perf_counter()
        try:
            with _private.unobserved():
                candidate = candidate_of(trial, call.op, args, policy)
                if isinstance(candidate, Trial):
                    absent.append(candidate)
                    outdated |= bool(why := why_outdated(trial, call.op, args, stored))
                    if why and not policy.tunes:
                        policy.results.warn_of_unused(why)
                    continue
                plain = completed(call, built := candidate.build(expected, *args), expected, trial.reuses_result)
            compiling += candidate.compiles * (time.perf_counter() - began)
            kernel, is_unproven = _for_device(plain, device), glances and (choice.borrowed or trial.blind)
            if isinstance(built, OnCopies):  # it is looked at first, as it may change the caller's tensors only once
                if is_unproven:
                    with _private.unobserved(), outside_scopes():
                        out = _for_device(built, device)(*args)
                        glance(call, args, out, kernel, trial, policy.tolerances_for(call, expected))
                in_place = built.op.as_stock(completed(call, built.kernel, expected, trial.reuses_result))
                kernel, is_unproven = _for_device(in_place, device), False
            if _is_hungry(choice, stored):
                kernel = partial(_run_if_memory_is_plenty, trial.workspace + expected.nbytes, device, kernel)
            result = kernel(*args)
            require_like(out := result[0] if call.statistics else result, expected, device)
            if is_unproven:
                with _private.unobserved(), outside_scopes():
                    glance(call, args, out, _for_device(plain, device), trial, policy.tolerances_for(call, expected))
            return Served(choice, kernel, result, for_good, outdated, compiling)
        except (Exception, SystemExit) as error:
            absent.append(
                Trial(*trial.identity, reason=str(error) if isinstance(error, WrongResult) else explain(error))
            )
            for_good, result, out = for_good and not is_out_of_memory(error), None, None
    stock, result = run_stock(call, args) if call.channels_last else (None, None)
    return Served(choice, stock, result, for_good, outdated, compiling)


def run_stock(call: Call, args: Args) -> tuple[Kernel, Tensor]:
    """As a kernel, in the layout that the call wants."""
    with _private.without_function_modes():
        kernel = _for_device(stock_of(call), args[0].device)
    return kernel, kernel(*args)


def _is_hungry(choice: Choice, stored: Entry) -> bool:
    """Whether the winner needs far more memory than stock, which could serve in its place."""
    if choice.avoids_stock or not (choice.winner and stored.stock and choice.winner.workspace):
        return False
    return choice.winner.workspace > 1.5 * stored.stock.workspace * growth(stored.call, choice.call) + memory.SMALL


def _run_if_memory_is_plenty(needed: int, device: torch.device, kernel: Kernel, *args: Any) -> Tensor:
    """On Windows, too large a request does not fail. It spills into the host's memory, and everything crawls."""
    if not is_capturing() and 1.5 * needed > memory.recently_free(device):
        raise torch.OutOfMemoryError(f"it needs {needed >> 20} MiB, far more than stock, and memory is short")
    return kernel(*args)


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
        return lambda _, args, kwargs: kernel(*autocast.cast(bind_any(spelling, args, kwargs).args, cast))
    scalars = tuple(None if isinstance(arg, Tensor) else arg for arg in met.args)
    order = [places.get(id(arg), len(places) + at) for at, arg in enumerate(met.args)]
    if order == list(range(len(places))):  # the op's arguments are the call's tensors
        return lambda tensors, _, __: kernel(*tensors)
    arrange = operator.itemgetter(*order)  # of two or more, or the order would be the call's
    return lambda tensors, _, __: kernel(*arrange(tensors + scalars))
