"""Keeping a thread's mode stacks in step with the stays that it holds.

A policy belongs to a task, but the stacks belong to the thread, and tasks leave their scopes in any order. So each
stack has at most one mode of ours, which is there while a stay wants it and is removed by identity.
"""

import threading
from typing import Any, TypeAlias

from amdtune import _private
from amdtune.intercept import switch
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.stay import CURRENT, Stay

_Modes: TypeAlias = tuple[FunctionMode | None, DispatchMode | None]

NONE: _Modes = None, None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stays: list[Stay] = []
        self.function, self.dispatch = FunctionMode(), DispatchMode()


_thread = _Thread()


def hold(stay: Stay) -> None:
    stays = _thread.stays
    stay.modes_wanted_before = _wanted() if stays else NONE
    stays.append(stay)
    stay.modes_found = arrange(_wanted())


def release(stay: Stay) -> None:
    stays = _thread.stays
    was_held = stay in stays
    stays[:] = [each for each in stays if each is not stay and not each.closed]
    if was_held:
        wanted = _wanted() if stays else NONE
        arrange(stay.modes_found if wanted == stay.modes_wanted_before else wanted)


def rearrange() -> None:
    """Apply a change of the off switch to this thread. Other threads' modes pass calls on until they next look."""
    if _thread.stays:
        arrange(_wanted())


def own_modes() -> tuple[FunctionMode, DispatchMode]:
    """This thread's, whether or not they are on its stacks."""
    return _thread.function, _thread.dispatch


def inherited_stay() -> Stay | None:
    """On one of autograd's threads, the stay in which `backward` was called."""
    mode = _private.count_dispatch_modes() and _find(_private.dispatch_modes(), DispatchMode)
    return mode.current_stay() if mode else None


def _wanted() -> _Modes:
    kinds = set()
    for each in reversed(_thread.stays):
        kinds.add(each.kind)
        if each.alone:
            break
    if switch.is_off():
        return NONE
    return _thread.function if "function" in kinds else None, _thread.dispatch if "dispatch" in kinds else None


def _find(stack: list[Any], kind: type) -> Any:
    for mode in stack:
        if type(mode) is kind:
            return mode
    return None


def arrange(modes: _Modes) -> _Modes:
    """Returns those that these replace."""
    function, dispatch = modes
    count = _private.count_function_modes()
    if not count:  # as is usual, there is no other, and a block around a quick model comes here four times
        old_function = None
        if function:
            _private.push_function_mode(function)
    elif count == 1 and not function and type(_private.function_mode_at(0)) is FunctionMode:
        old_function = _private.pop_function_mode()
    elif (old_function := _find(stack := _private.function_modes(), FunctionMode)) is not function:
        _private.set_function_modes(_with(stack, FunctionMode, function))
    old_dispatch = _find(_private.dispatch_modes(), DispatchMode) if _private.count_dispatch_modes() else None
    if old_dispatch is not dispatch:
        _private.let_higher_order_operators_through(DispatchMode)
        _private.set_dispatch_modes(_with(_private.dispatch_modes(), DispatchMode, dispatch))
    _thread.dispatch.stay = CURRENT.get()
    return old_function, old_dispatch


def _with(stack: list[Any], kind: type, ours: Any) -> list[Any]:
    """Ours goes to the bottom: other modes see the user's own calls, and each pops itself when it exits."""
    others = [mode for mode in stack if type(mode) is not kind]
    if ours is not None:
        others.insert(int(bool(others) and _private.must_be_at_bottom(others[0])), ours)
    return others
