"""Following the Python code of one call with a profile function, which sees each frame and each call into C."""

import contextlib
import enum
import gc
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from amdtune import _private
from amdtune.backends import explain
from amdtune.forms.graph import natives
from amdtune.forms.graph.code import Usage, is_library, usage_of
from amdtune.forms.graph.state import State

_LOGGING = ("logging.", "warnings.", "_py_warnings.")
_UNFOLLOWED = ("amdtune.", "importlib.", "triton.", *_LOGGING)
_PASSES_CALLS_ON = ("amdtune.forms.", "amdtune.scope.", "amdtune.intercept.enter.", "amdtune._private.")
_GENERATED = "<amdtune"  # the file name of code that we write at run time
_HANDLERS = ("__torch_function__", "__torch_dispatch__")
_LIBRARIES_WITH_SETTINGS = ("os.", "torch.nn.modules.")  # the environment, and global hooks
# Names that count only in the program's own code, as every function, tensor or module has them.
_BOOKKEEPING = {"__wrapped__", _private.VERSION, *_private.MODULE_BOOKKEEPING}
_TAKE_A_NAME = (getattr, hasattr, setattr, delattr, vars)


class _Role(enum.Enum):
    OURS = enum.auto()  # it reads nothing of the program's, but may call the program
    APART = enum.auto()  # neither it nor what it calls is the program: a race, a compiler, a logger


def can_trace() -> bool:
    return sys.getprofile() is None


class Trace:
    """Tells the state what code runs. Calls `stop` with a reason, just before code does what no replay could."""

    def __init__(self, state: State, stop: Callable[[str], None]) -> None:
        self._ran_hooks = self._logged = self._was_collecting = False
        self._state, self._stop = state, stop
        self._roles: dict[int, _Role | Usage] = {}  # by id of the code
        self._codes: list[CodeType] = []  # so that no id is reused
        self._nested: set[int] = set()  # the code of functions that the call itself may make
        self._apart: FrameType | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """The garbage collector waits meanwhile: the finalizers and callbacks that it runs are no part of the call."""
        on_event = self._on_event  # held here, as Python 3.11 may still call it once it has been unset
        self._was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            self._let_go()
            self._apart = None

    def _let_go(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if self._was_collecting:
            self._was_collecting = False
            gc.enable()

    def change(self) -> str | None:
        """Once the call has ended: what it did in Python. It may keep a log, unless that could be a hook's job."""
        self._state.finish(allow_logs=not self._ran_hooks)
        if changed := self._state.first_change():
            return f"it changes {changed} in Python, which a replay would leave undone"
        return "it prints or logs, and has hooks" if self._ran_hooks and self._logged else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._apart is not None:
            if frame is self._apart and event == "return":
                self._apart = None
            if id(frame.f_code) not in self._nested:  # such as the function that gives a Triton kernel's grid
                return
        if event not in ("call", "c_call"):
            return
        role = self._roles.get(id(frame.f_code))
        if role is _Role.OURS:
            return
        try:
            reason = self._on_call(frame, role) if event == "call" else self._on_builtin(frame, role, argument)
        except Exception as error:  # it would be raised in the user's code
            reason = f"its Python state cannot be followed ({explain(error)})"
        if reason := reason or self._state.obstacle:
            self._let_go()
            self._stop(reason)

    def _on_call(self, frame: FrameType, role: _Role | Usage | None) -> str | None:
        if role is None:
            if _private.runs_compiled_code(frame):
                return "it runs compiled code, which hides what it reads"
            role = self._roles[id(frame.f_code)] = self._first_sight(frame)
        if role is _Role.APART:
            self._apart = self._apart or frame
        elif isinstance(role, Usage) and role.reflects_on:
            self._reflect(frame, role)
        return None

    def _first_sight(self, frame: FrameType) -> _Role | Usage:
        code, module = frame.f_code, f"{frame.f_globals.get('__name__')}."
        self._codes.append(code)
        if module.startswith(_PASSES_CALLS_ON) or (module.startswith("amdtune.") and code.co_name in _HANDLERS):
            return _Role.OURS
        if module.startswith(_UNFOLLOWED) or code.co_filename.startswith(_GENERATED) or _private.joins_streams(frame):
            self._logged |= module.startswith(_LOGGING)
            return _Role.APART
        self._ran_hooks |= _private.runs_hooks(frame)
        usage, state = usage_of(code), self._state
        if _private.finds_module_members(frame):
            usage = usage._replace(reflects_on=None)
        if is_program := not is_library(module):
            self._nested.update(id(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        else:
            usage = usage._replace(attributes=usage.attributes - _BOOKKEEPING)
        if is_program and code.co_freevars and id(code) not in self._nested:
            state.names_are_used([code.co_name])
            if not state.awaits(code):  # C code called it, as torch calls a custom operator
                for function in gc.get_referrers(code):
                    if type(function) is FunctionType:
                        state.add(function)
        has_globals = is_program or module.startswith(_LIBRARIES_WITH_SETTINGS)
        state.code_runs(code, usage, frame.f_globals if has_globals else None)
        return usage

    def _on_builtin(self, frame: FrameType, role: _Role | Usage | None, function: Any) -> str | None:
        if not isinstance(role, Usage):
            return None
        if function in _TAKE_A_NAME:
            if role.name_variables:
                self._state.names_are_used(map(frame.f_locals.get, role.name_variables))
            if role.reflects_on:
                self._reflect(frame, role)
        self._logged |= function is print
        return natives.why_no_replay(function)

    def _reflect(self, frame: FrameType, usage: Usage) -> None:
        subjects, variables = usage.reflects_on or frozenset(), frame.f_globals
        named = {name: variables.get(name) for name in usage.globals}
        values = [value for name, value in named.items() if name in subjects or type(value) is not ModuleType]
        if subjects & {"globals", "eval", "exec"}:
            values.append(variables)
        self._state.anything_is_read_of([*frame.f_locals.values(), *values])
