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
from amdtune.forms.compiled.unit import Graph, Stopped, Uncompilable, Unit, Why
from amdtune.forms.form import Form, Function, Invocation, Outcome, Refusal, channels_last_may_flow, stock_must_not_run
from amdtune.intercept.enter import enclosing, step_aside
from amdtune.intercept.routes import Expiry
from amdtune.intercept.stay import Owner, Stay
from amdtune.ops import Tolerance
from amdtune.tuning.budget import OutOfTime
from amdtune.tuning.devices import is_capturing

_MOST_BLANK_CHECKS = 3
_HOPED_GAIN = 0.25  # the share of a call's time that more code may save
_WRONG = Why("its result is not stock's")


class Keeper(Protocol):
    """A scope. It keeps the units, as they serve every size and outlast every race."""

    units: dict[Any, Unit]  # by function, and more


class Compiled(Form):
    rank, stem, compiles = 3, "compile", True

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
                unit.sizes.add(call.size)
                unit.compile_later(call.function, call.arguments.args, call.arguments.kwargs, policy)

    def unit(self, call: Invocation, stay: Stay, kind: Hashable) -> Unit:
        """Calls that differ only in their sizes share one."""
        units, arguments = cast(Keeper, call.scope).units, call.arguments
        key = call.function, kind, stay.policy, self.channels_last, self._device, *arguments.structure
        if key not in units:
            models = blocks.models_of(call)
            is_taken = any(_private.is_compiled(type(part)) for model in models for part in model.modules())
            refusal = Why("a part of it is under torch.compile already") if is_taken else None
            # Code for exact sizes is quicker to build and to run. Where there are blocks, theirs serves new sizes.
            any_size = call.sizes_vary or kind is not call.function or not blocks.repeated_blocks(models)
            units.setdefault(key, Unit(self._device, any_size, refusal))
        return units[key]

    def run(self, call: Invocation, graph: bool = False) -> Outcome:
        """`graph` is for the graph form, which has its own winners, and has seen that no other mode is watching."""
        from amdtune.inductor.sites import SERVER, server_for

        stay = Stay(call.scope, enclosing(), self.intercepts, self.channels_last, graph)
        if not graph:
            stay.is_in_whole_call = lambda: True
        attempt, outside = _Attempt(self, call, stay), SERVER.set(server_for(stay))
        try:
            result = self._run(call, attempt)
        finally:
            SERVER.reset(outside)
        return Outcome(result, stay, attempt.prepared, attempt.refusal)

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
            attempt.refuse("it calls no block that is repeated")
        return result


class _Attempt:
    """One whole call in a compiled form."""

    def __init__(self, form: Compiled, call: Invocation, stay: Stay) -> None:
        self.form, self.call, self.stay = form, call, stay
        self.calls, self.prepared = 0, False
        self.refusal: Refusal | None = None
        self._began = time.perf_counter()

    def refuse(self, reason: str, is_circumstantial: bool = False, until: Expiry | None = None) -> None:
        self.refusal = Refusal(self.form.stem, reason, is_circumstantial, until)

    def serve(self, kind: Hashable, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function once: compiled if that is possible and has been checked, and else eagerly."""
        self.calls += 1
        unit, eagerly = self.form.unit(self.call, self.stay, kind), partial(function, *args, **kwargs)
        stopped, why = None, None
        try:
            if found := self._aside(self._run_or_compile, unit, function, args, kwargs):
                return found[0]
        except Stopped as stop:
            stopped = stop.with_traceback(None)
        except Uncompilable as error:
            why = unit.refusal = error.why
        self.prepared = True
        if stopped and not (stopped.failure or is_capturing()):
            result, why = self._check(stopped, eagerly, Arguments(args, kwargs))
            if why and not why.is_circumstantial:  # another size may find memory for its check
                unit.refusal = why
        else:
            result = eagerly()  # if this raises, the call was at fault, and not the compiler
        if stopped and stopped.failure:
            self.refuse(f"the code from the compiler failed with {stopped.failure}", is_circumstantial=True)
        elif why:
            self.refuse(*why)
        return result

    def _aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return step_aside(self.stay, function, args, {})

    def _run_or_compile(self, unit: Unit, function: Function, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        if unit.refusal:
            raise Uncompilable(*unit.refusal)
        if (self.refusal and not self.refusal.until) or (not self.stay.routes.policy.graph and _is_observed()):
            return None
        run = partial(unit.run, function, args, kwargs, self.form.checked)
        if (found := run()) or is_capturing() or not self._compile(unit, function, args, kwargs):
            return found
        return run()

    def _compile(self, unit: Unit, function: Function, args: Any, kwargs: Any) -> bool:
        """Returns whether that has been done now."""
        stay, size, began = self.stay, self.call.size, time.perf_counter()
        kin = [each for key, each in list(cast(Keeper, self.call.scope).units.items()) if key[0] is self.call.function]
        try:
            if stay.policy.on_miss == "later":
                unit.sizes.add(size)
                if not unit.pending:
                    unit.compile_later(function, args, kwargs, stay.routes.policy)
                self.refuse("it waits for amdtune.tune_pending()", until=lambda _: not unit.pending)
            elif any(each.seconds for each in kin) and not any(size in each.sizes for each in kin):
                reason = "this size needs other code, which waits until its calls could have repaid compiling"
                self.refuse(reason, until=self._rent(unit, kin, size))
            else:
                unit.sizes.add(size)
                unit.compile(function, args, kwargs, stay.routes.policy, stay.budget)
                return True
        except OutOfTime:
            self.refuse("the tuning budget ran out", until=stay.budget.is_replaced_by)
        finally:
            stay.seconds_tuning += time.perf_counter() - began
        return False

    def _rent(self, unit: Unit, kin: list[Unit], size: Hashable) -> Expiry:
        """It is asked once a call, and takes each to last as long as this one."""
        began, seconds, paid = self._began, 0.0, 0.0

        def note_the_time(_: Stay) -> None:
            nonlocal seconds
            seconds = time.perf_counter() - began

        def is_paid(_: object) -> bool:
            nonlocal paid
            if (paid := paid + _HOPED_GAIN * seconds) >= sum(each.seconds for each in kin):
                unit.sizes.add(size)
            return size in unit.sizes

        self.stay.after_leaving.append(note_the_time)
        return is_paid

    def _check(self, stopped: Stopped, eagerly: Callable[[], Any], given: Arguments) -> tuple[Any, Why | None]:
        """Stock's result, and why the graph may not serve."""
        form, graph, inputs, policy = self.form, stopped.graph, stopped.inputs, self.stay.policy
        as_stock = (lambda function, *args: function(*args)) if form.avoids_stock else self._aside
        judge = check.Check(policy.tolerance, graph.tolerance, keeps_strides=policy.keep_strides is not False)
        began, reason = time.perf_counter(), None
        try:
            is_blank = self._aside(check.is_blank, given)
            ours = self._aside(check.rehearse, graph.compiled, inputs, graph.writes_to)
            stock = as_stock(check.rehearse, graph.eager, inputs, graph.writes_to)
            reason = None if self._aside(judge.graphs_agree, ours, stock, inputs) else _WRONG
            del stock
        except Exception as error:
            reason = _why_unchecked(error)
        self.stay.seconds_tuning += time.perf_counter() - began
        result = as_stock(eagerly)
        if reason:
            return result, reason
        try:
            if not self._aside(judge.result_agrees, ours, result, [*inputs, *given.tensors]):
                return result, _WRONG
        except Exception as error:
            return result, _why_unchecked(error)
        graph.writes_to |= ours.written.keys()
        form.blank_checks[graph] += is_blank
        if not is_blank or form.blank_checks[graph] >= _MOST_BLANK_CHECKS:
            form.checked.add(graph)
        return result, None


def _why_unchecked(error: Exception) -> Why:
    return Why(f"the code from the compiler could not be checked: {explain(error)}", is_circumstantial=True)


def _is_observed() -> bool:
    """By someone else's mode, which would see little of compiled code."""
    return bool(_private.count_dispatch_modes()) or not all(map(_private.only_sets_device, _private.function_modes()))
