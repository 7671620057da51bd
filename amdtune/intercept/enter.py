"""Entering and leaving a scope."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from amdtune import _private
from amdtune.cache.recorder import recorder_for
from amdtune.intercept import fast_paths, stack, switch
from amdtune.intercept.miss import catch_up
from amdtune.intercept.stay import CURRENT, Owner, Stay, first_open, tallying
from amdtune.intercept.tally import Tally
from amdtune.policy import Policy
from amdtune.tuning.idle import PROGRAM

_open: dict[Stay, None] = {}


def enclosing() -> Stay | None:
    """The stay in which a new one would nest."""
    return first_open(CURRENT.get()) or stack.inherited_stay()


def enter(stay: Stay, alone: bool = True) -> Stay:
    """`alone` says that no other task can run on this thread before `leave`."""
    if stay.kind and not switch.is_off():
        stay.routes.results.refresh()
    stay.alone, stay.outside, stay.modes = alone, CURRENT.get(), stack.own_modes()
    stay.meters_on_entering = stay.read_meters()
    if not PROGRAM.is_active:
        PROGRAM.returns()
    with tallying:
        if not _open:
            _private.divert_calls(fast_paths.MODULES, call_module)
        _open[stay] = None
    CURRENT.set(stay)
    stack.hold(stay)
    return stay


def leave(stay: Stay, failed: bool = False) -> None:
    try:
        if not failed:
            catch_up(stay)
    finally:
        _close(stay)


def _close(stay: Stay) -> None:
    for each in stay.put_off:
        each.done = True
    stay.close()
    if CURRENT.get() is stay:
        CURRENT.set(first_open(stay.outside))
    stack.release(stay)
    with tallying:
        _open.pop(stay, None)
        if not _open:
            _private.undivert_calls(fast_paths.MODULES, call_module)
        for tally in stay.tallies:
            stay.add_to(tally, timed=tally in stay.own_tallies)
    if stay.policy.on_miss == "record":
        recorder_for(stay.routes.results).save()
    for finish in stay.after_leaving:
        finish(stay)


@contextlib.contextmanager
def staying(stay: Stay) -> Iterator[Stay]:
    enter(stay)
    try:
        yield stay
    except BaseException:
        leave(stay, failed=True)
        raise
    leave(stay)


def step_aside(stay: Stay, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run with no mode, at a fraction of what entering costs. Scopes inside still nest in this stay."""
    aside = stay.without_a_mode()
    outside, modes = CURRENT.set(aside), stack.arrange(stack.NONE)
    try:
        return function(*args, **kwargs)
    finally:
        aside.closed = True
        CURRENT.reset(outside)
        stack.arrange(modes)


def call_as_stock_would(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a function that may be the `forward` of one of torch's transformer modules."""
    module = getattr(function, "__self__", args[0] if args else None)
    if not (fast_paths.would_be_missed(module, args, kwargs) and (around := enclosing())):
        return function(*args, **kwargs)
    with staying(Stay(around.guest(Policy(intercept="dispatch")), around)):
        return function(*args, **kwargs)


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _private.call_undiverted(module, *args, **kwargs)
    return call_as_stock_would(_private.call_undiverted, (module, *args), kwargs)


def innermost_stay_in(scope: Owner) -> Stay:
    """The running task's own; or any, if a scope is left from another context than it was entered in."""
    stay = CURRENT.get()
    for each in stay.chain() if stay else ():
        if each.tally is scope.tally and not each.closed:
            return each
    with tallying:
        for each in reversed(_open):
            if each.tally is scope.tally:
                return each
    raise RuntimeError("this amdtune scope was left more often than it was entered")


def snapshot(tally: Tally) -> Tally:
    """With what the stays that are still open have counted."""
    with tallying:
        total = tally.copy()
        for stay in _open:
            if tally in stay.tallies:
                stay.add_to(total, timed=tally in stay.own_tallies)
    return total
