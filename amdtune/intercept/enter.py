"""Entering and leaving a scope."""

import contextlib
from collections.abc import Iterator

from amdtune.cache.recorder import recorder_for
from amdtune.intercept import stack, switch
from amdtune.intercept.stay import CURRENT, Owner, Stay, first_open, tallying
from amdtune.intercept.tally import Tally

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
    with tallying:
        _open[stay] = None
    CURRENT.set(stay)
    stack.hold(stay)
    return stay


def leave(stay: Stay) -> None:
    stay.close()
    if CURRENT.get() is stay:
        CURRENT.set(first_open(stay.outside))
    stack.release(stay)
    with tallying:
        _open.pop(stay, None)
        for tally in stay.tallies:
            stay.add_to(tally, timed=tally in stay.own_tallies)
    if stay.policy.on_miss == "record":
        recorder_for(stay.routes.results).save()
    if stay.after_leaving:
        stay.after_leaving(stay)


@contextlib.contextmanager
def staying(stay: Stay) -> Iterator[Stay]:
    enter(stay)
    try:
        yield stay
    finally:
        leave(stay)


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
