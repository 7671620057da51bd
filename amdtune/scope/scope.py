"""`amdtune.tuned`, and the functions that go with it."""

import inspect
import math
import sys
from collections.abc import Hashable
from functools import partial
from types import FrameType
from typing import Any, TypeVar, cast, overload

from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from amdtune.forms import modules
from amdtune.forms.block import stay_for_block
from amdtune.forms.compiled.unit import Unit, compile_pending
from amdtune.forms.whole_calls import WholeCalls, running
from amdtune.intercept import routes, stack, switch
from amdtune.intercept.enter import enter, innermost_stay_in, leave, snapshot
from amdtune.intercept.stay import PROCESS_TALLY, outside_scopes
from amdtune.intercept.tally import Tally
from amdtune.policy import Policy
from amdtune.scope import decorate
from amdtune.scope.policy import Settings, parse_policy
from amdtune.scope.report import Report, report_of
from amdtune.scope.steps import in_event_loop
from amdtune.tuning import Budget, pending

Target = TypeVar("Target")

DEFAULT_BUDGET = 300.0  # seconds
_CAN_SUSPEND = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scope:
    """A policy, with its budget and its report. It is a context manager, re-entrant and reusable, and a decorator."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        default = math.inf if policy.on_miss == "later" else DEFAULT_BUDGET  # it bounds a wait, and there is none
        self.budget = Budget(default if policy.budget is None else policy.budget)
        self.tally = Tally()
        self.whole_calls = WholeCalls()
        self.units: dict[Hashable, Unit] = {}

    def __reduce__(self) -> tuple[type["Scope"], tuple[Policy]]:
        """A deep copy or a pickle has the policy, with a fresh budget and report."""
        return type(self), (self.policy,)

    def __setstate__(self, state: dict[str, "Scope"]) -> None:
        """From a pickle of 0.1.0."""
        vars(self).update(vars(state["_account"]))

    def __enter__(self) -> "Scope":
        if not is_dynamo_compiling():
            if self.policy.graph:
                raise ValueError(
                    "graph=True needs a whole call to replay: use it on a decorator, not in a `with` block"
                )
            if self.policy.compile:
                raise ValueError(
                    "compile=True needs a function to compile: use it on a decorator, not in a `with` block"
                )
            caller = sys._getframe(1)
            stay = stay_for_block(self, (caller.f_code, caller.f_lasti))
            modules.watch(enter(stay, alone=not _may_suspend(caller)), id(caller))
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        if not is_dynamo_compiling():
            leave(innermost_stay_in(self), failed=error is not None)

    def __call__(self, target: Target) -> Target:
        return decorate.decorate(target, self)

    def report(self) -> Report:
        """A snapshot over all entries so far, nested scopes included."""
        return report_of(snapshot(self.tally))


class _CompiledScope(Scope):
    """A scope made in code that torch.compile traces, where the compiler chooses the kernels."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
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
        on_miss: "tune", "stock", "later", "record" or "error", for a call that has no result yet.
        budget: seconds that this scope may spend tuning.
        intercept: "function", or "dispatch" to reach backward passes and ops inside other ops.
        keep_strides: False lets images stay in channels-last from op to op.
        graph: True lets a decorator replay the whole call as a HIP or CUDA graph.
        enabled: False makes this scope, and the scopes around it, do nothing here.
        skip_stock: op names for which stock is not run, not even in a race, as long as a candidate is right.
        compile: True lets a decorator race torch.compile too, with the winners inside it.
    """
    scope = _CompiledScope() if is_dynamo_compiling() else Scope(parse_policy(settings))
    return scope if target is None else scope(target)


def report(decorated: Any = None) -> Report:
    """The report of a decorated function, class or module; with no argument, of all scopes in this process."""
    if decorated is None:
        return report_of(snapshot(PROCESS_TALLY))
    if isinstance(scope := decorated if isinstance(decorated, Scope) else decorate.scope_of(decorated), Scope):
        return scope.report()
    name = getattr(decorated, "__qualname__", type(decorated).__qualname__)
    raise ValueError(f"{name} is not decorated with amdtune.tuned. For a `with` block, use its scope's report().")


def tune_pending(budget: float | None = None) -> int:
    """Tune now, in this process, the calls that `on_miss="later"` has queued. Returns how many are left.

    That includes the whole calls that wait to be compiled.

    Args:
        budget: seconds that this may take. None is no limit.
    """
    seconds = parse_policy({"budget": budget}).budget
    with outside_scopes():
        work = partial(_work_through, Budget(math.inf if seconds is None else seconds))
        return cast(int, work() if seconds == 0 else running(work))


def _work_through(budget: Budget) -> int:
    return pending.work_through(budget) + compile_pending(budget)


def disable() -> None:
    """Make every scope in the process do nothing, from now on."""
    switch.turn(on=False)
    routes.forget_all()
    stack.rearrange()


def enable() -> None:
    """Undo `disable()` or `AMDTUNE_DISABLE=1`."""
    switch.turn(on=True)
    stack.rearrange()
