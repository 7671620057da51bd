"""The compiled forms: when to compile, when to check, and when to run eagerly."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import nn

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.forms.arguments import Arguments
from amdtune.forms.compiled import blocks, check
from amdtune.forms.compiled.unit import Graph, Refusal, Stopped, Unit
from amdtune.forms.form import Form, Function, Invocation, Outcome, channels_last_may_flow, stock_must_not_run
from amdtune.intercept.enter import enclosing, step_aside
from amdtune.intercept.routes import Expiry
from amdtune.intercept.stay import Owner, Stay
from amdtune.ops import Tolerance
from amdtune.tuning.budget import OutOfTime
from amdtune.tuning.devices import is_capturing

_MOST_BLANK_CHECKS = 3
_WRONG = "its result is not stock's"


class Keeper(Protocol):
    """A scope. It keeps the units, as they serve every size and outlast every race."""

    units: dict[Hashable, Unit]


class Compiled(Form):
    rank, stem = 3, "compile"

    def __init__(self, first: Stay, device: torch.device, channels_last: bool = False) -> None:
        self.channels_last, self.name = channels_last, self.stem + "+channels_last" * channels_last
        self._device, self.avoids_stock = device, stock_must_not_run(first)
        self.intercepts = self.avoids_stock  # in the code that runs eagerly
        self.checked: set[Graph] = set()
        self.blank_checks: Counter[Graph] = Counter()

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form | str]:
        if scope.policy.compile and Tolerance() in (first.policy.tolerance or ()):
            yield f"no {cls.stem}: a tolerance of 0 means stock only"
        elif scope.policy.compile:
            yield cls(first, device)
            if channels_last_may_flow(first):
                yield cls(first, device, channels_last=True)

    @classmethod
    def foresee(cls, call: Invocation, first: Stay, device: torch.device) -> None:
        for form in cls.entrants(call.scope, first, device) if first.policy.on_miss == "later" else ():
            if type(form) is Compiled and not (unit := form.unit(call, first, call.function)).has_a_past:
                policy = first.policy.in_form(form.channels_last, graph=False)
                unit.sizes.add(call.arguments.signature())
                unit.compile_later(call.function, call.arguments.args, call.arguments.kwargs, policy)

    def unit(self, call: Invocation, stay: Stay, kind: Hashable) -> Unit:
        """Calls that differ only in their sizes share one."""
        units, arguments = cast(Keeper, call.scope).units, call.arguments
        key = kind, call.function, stay.policy, self.channels_last, self._device, *arguments.structure
        if key not in units:
            parts = (part for model in blocks.models_of(call) for part in model.modules())
            is_taken = any(_private.is_compiled(type(part)) for part in parts)
            units.setdefault(
                key, Unit(self._device, "a part of it is under torch.compile already" if is_taken else None)
            )
        return units[key]

    def run(self, call: Invocation) -> Outcome:
        from amdtune.inductor.sites import SERVER, server_for

        stay = Stay(call.scope, enclosing(), intercepts=self.intercepts, channels_last=self.channels_last)
        stay.is_in_whole_call = lambda: True
        attempt, outside = _Attempt(self, call, stay), SERVER.set(server_for(stay))
        try:
            result = self._run(call, attempt)
        finally:
            SERVER.reset(outside)
        refusal = attempt.refusal and f"no {self.stem}: {attempt.refusal}"
        return Outcome(result, stay, attempt.prepared, refusal, attempt.until)

    def _run(self, call: Invocation, attempt: "_Attempt") -> Any:
        whole = call._replace(function=partial(attempt.serve, call.function, call.function))
        return whole.run_in(attempt.stay, call.arguments.args, call.arguments.kwargs)


class CompiledBlocks(Compiled):
    stem = "compile_blocks"

    def __init__(self, first: Stay, device: torch.device, channels_last: bool = False) -> None:
        super().__init__(first, device, channels_last)
        self.intercepts |= channels_last or any(choice.replaces_stock for choice, _ in first.served())
        self._kinds: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._searched: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def _run(self, call: Invocation, attempt: "_Attempt") -> Any:
        if new := [model for model in blocks.models_of(call) if model not in self._searched]:
            self._kinds.update(blocks.repeated_blocks(new))
            self._searched.update(new)
        kinds = dict(self._kinds)

        def serve(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if block not in kinds:  # another thread's
                return _private.call_undiverted(block, *args, **kwargs)
            return attempt.serve(kinds[block], _private.call_undiverted, block, *args, **kwargs)

        with blocks.diverted(list(kinds), serve):
            result = call.run_in(attempt.stay, call.arguments.args, call.arguments.kwargs)
        if not attempt.calls:
            attempt.refusal = "it calls no block that is repeated"
        return result


class _Attempt:
    """One whole call in a compiled form."""

    def __init__(self, form: Compiled, call: Invocation, stay: Stay) -> None:
        self.form, self.call, self.stay = form, call, stay
        self.calls, self.prepared = 0, False
        self.refusal: str | None = None
        self.until: Expiry | None = None
        self._began = time.perf_counter()

    def serve(self, kind: Hashable, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function once: compiled if that is possible and has been checked, and else eagerly."""
        self.calls += 1
        unit, eagerly = self.form.unit(self.call, self.stay, kind), partial(function, *args, **kwargs)
        stopped, reason = None, None
        try:
            if found := self._aside(self._run_or_compile, unit, function, args, kwargs):
                return found[0]
        except Stopped as stop:
            stopped = stop.with_traceback(None)
        except Refusal as refusal:
            reason = str(refusal)
        self.prepared = True
        if stopped and not (stopped.failure or is_capturing()):
            result, reason = self._check(stopped, eagerly, Arguments(args, kwargs))
        else:
            result = eagerly()  # if this raises, the call was at fault, and not the compiler
        if stopped and stopped.failure:
            self.refusal = f"the code from the compiler failed with {stopped.failure}"
        elif reason:
            self.refusal, self.until, unit.refusal = reason, None, reason
        return result

    def _aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return step_aside(self.stay, function, args, {})

    def _run_or_compile(self, unit: Unit, function: Function, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        if unit.refusal:
            raise Refusal(unit.refusal)
        if (self.refusal and not self.until) or _is_observed():
            return None
        run = partial(unit.run, function, args, kwargs, self.form.checked)
        if (found := run()) or is_capturing() or not self._compile(unit, function, args, kwargs):
            return found
        return run()

    def _compile(self, unit: Unit, function: Function, args: Any, kwargs: Any) -> bool:
        """Returns whether that has been done now."""
        stay, size, began = self.stay, self.call.arguments.signature(), time.perf_counter()
        try:
            if stay.policy.on_miss == "later":
                unit.sizes.add(size)
                if not unit.pending:
                    unit.compile_later(function, args, kwargs, stay.routes.policy)
                self.refusal, self.until = "it waits for amdtune.tune_pending()", lambda _: not unit.pending
            elif unit.seconds and size not in unit.sizes:
                self.refusal = "this size needs other code, which waits until its calls have taken as long as compiling"
                self.until = self._rent(unit, size)
            else:
                unit.sizes.add(size)
                unit.compile(function, args, kwargs, stay.routes.policy, stay.budget)
                return True
        except OutOfTime:
            self.refusal, self.until = "the tuning budget ran out", stay.budget.is_replaced_by
        finally:
            stay.seconds_tuning += time.perf_counter() - began
        return False

    def _rent(self, unit: Unit, size: Hashable) -> Expiry:
        """It is asked once a call, and takes each to last as long as this one."""
        began, seconds, paid = self._began, 0.0, 0.0

        def note_the_time(_: Stay) -> None:
            nonlocal seconds
            seconds = time.perf_counter() - began

        def is_paid(_: object) -> bool:
            nonlocal paid
            if (paid := paid + seconds) >= unit.seconds:
                unit.sizes.add(size)
            return size in unit.sizes

        self.stay.after_leaving.append(note_the_time)
        return is_paid

    def _check(self, stopped: Stopped, eagerly: Callable[[], Any], given: Arguments) -> tuple[Any, str | None]:
        """Stock's result, and why the graph may not serve."""
        form, graph, inputs, policy = self.form, stopped.graph, stopped.inputs, self.stay.policy
        as_stock = (lambda function, *args: function(*args)) if form.avoids_stock else self._aside
        judge = check.Check(policy.tolerance or [graph.tolerance], keeps_strides=policy.keep_strides is not False)
        began, reason = time.perf_counter(), None
        try:
            is_blank = self._aside(check.is_blank, given)
            ours = self._aside(check.rehearse, graph.compiled, inputs, graph.writes_to)
            stock = as_stock(check.rehearse, graph.eager, inputs, graph.writes_to)
            reason = None if self._aside(judge.graphs_agree, ours, stock, inputs) else _WRONG
            del stock
        except Exception as error:
            reason = f"the code from the compiler could not be checked: {explain(error)}"
        self.stay.seconds_tuning += time.perf_counter() - began
        result = as_stock(eagerly)
        if reason:
            return result, reason
        try:
            if not self._aside(judge.result_agrees, ours, result, [*inputs, *given.tensors]):
                return result, _WRONG
        except Exception as error:
            return result, f"the code from the compiler could not be checked: {explain(error)}"
        graph.writes_to |= ours.written.keys()
        form.blank_checks[graph] += is_blank
        if not is_blank or form.blank_checks[graph] >= _MOST_BLANK_CHECKS:
            form.checked.add(graph)
        return result, None


def _is_observed() -> bool:
    """By someone else's mode, which would see little of compiled code."""
    return bool(_private.count_dispatch_modes()) or not all(map(_private.only_sets_device, _private.function_modes()))
