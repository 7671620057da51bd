"""Keeping a thread's mode stacks in step with the stays that it holds.

A policy belongs to a task, but the stacks belong to the thread, and tasks leave their scopes in any order. So each
stack has at most one mode of ours, which is there while a stay wants it and is removed by identity.
"""

import threading
from typing import Any, NamedTuple

from amdtune import _private
from amdtune.intercept import switch
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.stay import CURRENT, Stay


class _Modes(NamedTuple):
    function: FunctionMode | None
    dispatch: DispatchMode | None


_NONE = _Modes(None, None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stays: list[Stay] = []
        self.function, self.dispatch = FunctionMode(), DispatchMode()


_thread = _Thread()


def hold(stay: Stay) -> None:
    stay.modes_wanted_before, stay.modes_found = _wanted(), _found()
    _thread.stays.append(stay)
    _arrange(_wanted(), stay.modes_found)


def release(stay: Stay) -> None:
    stays = _thread.stays
    was_held = stay in stays
    stays[:] = [each for each in stays if each is not stay and not each.closed]
    if was_held:
        wanted = _wanted()
        _arrange(stay.modes_found if wanted == stay.modes_wanted_before else wanted)


def take_off() -> _Modes:
    found = _found()
    _arrange(_NONE, found)
    return found


def put_back(modes: _Modes) -> None:
    _arrange(modes)


def rearrange() -> None:
    """Apply a change of the off switch to this thread. Other threads' modes pass calls on until they next look."""
    if _thread.stays:
        _arrange(_wanted())


def own_modes() -> tuple[FunctionMode, DispatchMode]:
    """This thread's, whether or not they are on its stacks."""
    return _thread.function, _thread.dispatch


def inherited_stay() -> Stay | None:
    """On one of autograd's threads, the stay in which `backward` was called."""
    mode = _private.count_dispatch_modes() and _find(_private.dispatch_modes(), DispatchMode)
    return mode.current_stay() if mode else None


def _found() -> _Modes:
    function = _find(_private.function_modes(), FunctionMode) if _private.count_function_modes() else None
    return _Modes(function, _find(_private.dispatch_modes(), DispatchMode) if _private.count_dispatch_modes() else None)


def _wanted() -> _Modes:
    kinds = set()
    for each in reversed(_thread.stays):
        kinds.add(each.kind)
        if each.alone:
            break
    if not kinds or switch.is_off():
        return _NONE
    return _Modes(_thread.function if "function" in kinds else None, _thread.dispatch if "dispatch" in kinds else None)


def _find(stack: list[Any], kind: type) -> Any:
    for mode in stack:
        if type(mode) is kind:
            return mode
    return None


def _arrange(modes: _Modes, found: _Modes | None = None) -> None:
    """Ours go to the bottom: other modes see the user's own calls, and each pops itself when it exits."""
    found = found or _found()
    if found.function is not modes.function:
        if _private.count_function_modes() > (found.function is not None):
            _private.set_function_modes(_with(_private.function_modes(), FunctionMode, modes.function))
        else:  # as is usual, there is no other
            _private.set_function_modes([modes.function] if modes.function else [])
    if found.dispatch is not modes.dispatch:
        _private.let_higher_order_operators_through(DispatchMode)
        _private.set_dispatch_modes(_with(_private.dispatch_modes(), DispatchMode, modes.dispatch))
    _thread.dispatch.stay = CURRENT.get()


def _with(stack: list[Any], kind: type, ours: Any) -> list[Any]:
    others = [mode for mode in stack if type(mode) is not kind]
    if ours is not None:
        others.insert(int(bool(others) and _private.must_be_at_bottom(others[0])), ours)
    return others
