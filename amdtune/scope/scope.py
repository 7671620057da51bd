"""`amdtune.tuned`, and the functions that go with it."""

import inspect
import sys
from types import FrameType
from typing import Any, TypeVar, overload

from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from amdtune.intercept import routes, stack, switch
from amdtune.scope import decorate
from amdtune.scope.entry import Entry, innermost_entry_of, report_of
from amdtune.scope.policy import Policy, Settings
from amdtune.scope.report import Report
from amdtune.scope.steps import in_event_loop
from amdtune.scope.whole_call import CallableAccount

Target = TypeVar("Target")

_CAN_SUSPEND = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scope:
    """A policy, with its budget and its report. It is a context manager, re-entrant and reusable, and a decorator."""

    def __init__(self, policy: Policy) -> None:
        self._account = CallableAccount(policy)

    def __enter__(self) -> "Scope":
        if not is_dynamo_compiling():
            if self._account.policy.graph:
                raise ValueError(
                    "graph=True needs a whole call to replay: use it on a decorator, not in a `with` block"
                )
            caller = sys._getframe(1)
            Entry(self._account, alone=not _may_suspend(caller), place=(caller.f_code, caller.f_lasti))
        return self

    def __exit__(self, *_: object) -> None:
        if not is_dynamo_compiling():
            innermost_entry_of(self._account).close()

    def __call__(self, target: Target) -> Target:
        return decorate.decorate(target, self._account)

    def report(self) -> Report:
        """A snapshot over all entries so far, nested scopes included."""
        return report_of(self._account)


class _CompiledScope(Scope):
    """A scope made in code that torch.compile traces, where the compiler chooses the kernels."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __call__(self, target: Target) -> Target:
        return target

    def report(self) -> Report:
        return Report([])


def _may_suspend(caller: FrameType) -> bool:
    """Whether other tasks may run on this thread before the `with` block in `caller` ends."""
    code = caller.f_code
    if code.co_flags & _CAN_SUSPEND:
        return True
    on_behalf = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__enter__", "enter_context")
    return bool(on_behalf) and in_event_loop()


@overload
def tuned(**settings: Unpack[Settings]) -> Scope: ...
@overload
def tuned(target: Target, /, **settings: Unpack[Settings]) -> Target: ...
def tuned(target: Any = None, /, **settings: Unpack[Settings]) -> Any:
    """Race the kernels for each op that runs inside, and dispatch to the winners.

    Use it in a `with` statement, or on a function, method, generator, coroutine, `nn.Module` class or instance.

    Args:
        backends: allowlist of backend names. "stock" is always allowed.
        ops: allowlist of op names.
        tolerance: a `Tolerance`, or a float for its `rtol`. 0 means stock only. The default goes by op and dtype.
        persist: path of the results file, or False for memory only.
        on_miss: "tune", "stock", "record" or "error", for a call that has no result yet.
        budget: seconds that this scope may spend tuning.
        intercept: "function", or "dispatch" to reach backward passes and ops inside other ops.
        keep_strides: False lets images stay in channels-last from op to op.
        graph: True lets a decorator replay the whole call as a HIP or CUDA graph.
        enabled: False makes this scope, and the scopes around it, do nothing here.
    """
    scope = _CompiledScope() if is_dynamo_compiling() else Scope(Policy.parse(settings))
    return scope if target is None else scope(target)


def report(decorated: Any = None) -> Report:
    """The report of a decorated function, class or module; with no argument, of all scopes in this process."""
    if isinstance(decorated, Scope):
        return decorated.report()
    return report_of(None if decorated is None else decorate.account_of(decorated))


def disable() -> None:
    """Make every scope in the process do nothing, from now on."""
    switch.turn(on=False)
    routes.forget_all()
    stack.rearrange()


def enable() -> None:
    """Undo `disable()` or `AMDTUNE_DISABLE=1`."""
    switch.turn(on=True)
    stack.rearrange()
