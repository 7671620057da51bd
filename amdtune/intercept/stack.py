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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stays: list[Stay] = []
        self.function, self.dispatch = FunctionMode(), DispatchMode()


_thread = _Thread()


def hold(stay: Stay) -> None:
    stay.modes_wanted_before, stay.modes_found = _wanted(), _found()
    _thread.stays.append(stay)
    _arrange(_wanted())


def release(stay: Stay) -> None:
    stays = _thread.stays
    was_held = stay in stays
    stays[:] = [each for each in stays if each is not stay and not each.closed]
    if was_held:
        wanted = _wanted()
        _arrange(stay.modes_found if wanted == stay.modes_wanted_before else wanted)


def take_off() -> _Modes:
    found = _found()
    _arrange(_Modes(None, None))
    return found


def put_back(modes: _Modes) -> None:
    _arrange(_Modes(None, None) if switch.is_off() else modes)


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
    return _Modes(_find(_private.function_modes(), FunctionMode), _find(_private.dispatch_modes(), DispatchMode))


def _wanted() -> _Modes:
    kinds = set()
    for each in reversed(_thread.stays):
        kinds.add(each.kind)
        if each.alone:
            break
    if kinds and switch.is_off():
        kinds.clear()
    function, dispatch = own_modes()
    return _Modes(function if "function" in kinds else None, dispatch if "dispatch" in kinds else None)


def _find(stack: list[Any], kind: type) -> Any:
    return next((mode for mode in stack if type(mode) is kind), None) if stack else None


def _arrange(modes: _Modes) -> None:
    """Ours go to the bottom: other modes see the user's own calls, and each pops itself when it exits."""
    stack = _private.function_modes()
    if _find(stack, FunctionMode) is not modes.function:
        _private.set_function_modes(_with(stack, FunctionMode, modes.function))
    stack = _private.dispatch_modes()
    if _find(stack, DispatchMode) is not modes.dispatch:
        _private.let_higher_order_operators_through(DispatchMode)
        _private.set_dispatch_modes(_with(stack, DispatchMode, modes.dispatch))
    _thread.dispatch.stay = CURRENT.get()


def _with(stack: list[Any], kind: type, ours: Any) -> list[Any]:
    others = [mode for mode in stack if type(mode) is not kind]
    if ours is not None:
        others.insert(int(bool(others) and _private.must_be_at_bottom(others[0])), ours)
    return others
