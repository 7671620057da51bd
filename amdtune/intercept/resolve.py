"""The first sight of an exact call: recognise it, tune it if the policy says so, and make its route."""

import numbers
import operator
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends import Kernel, explain
from amdtune.cache import Trial
from amdtune.cache.recorder import recorder_for
from amdtune.intercept import switch
from amdtune.intercept.frame import CURRENT, MAX_DISTINCT_CALLS, Decision, Frame, UntunedError
from amdtune.intercept.lookup import flattened, misalignment
from amdtune.intercept.routes import Route
from amdtune.ops import Args, Bound, Spelling, autocast, describe, obstacle_to, stock_of
from amdtune.ops.base import switches_of
from amdtune.tuning import Budget, Job
from amdtune.tuning.choose import explained, winners
from amdtune.tuning.conform import require_like
from amdtune.tuning.described import contiguous_time
from amdtune.tuning.race import is_out_of_memory

_PLAIN = (Tensor, torch.nn.Parameter)
_COMPARABLE = (type(None), numbers.Number, str, torch.dtype)
_UNSET: Any = object()
_CALLS_BETWEEN_SAVES = 1024
_MET_IN_CAPTURE = "it was first met during graph capture: run it once before capturing"


def resolve(
    frame: Frame, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any], stale: Route | None = None
) -> Any:
    """Run a call that has no route, or a stale one."""
    flat = flattened(spelling, args, kwargs)
    values = (*flat[0], *flat[1].values())
    tensors = [value for value in values if isinstance(value, Tensor)]
    with _private.without_function_modes():
        route = _blank_route(values, tensors)
        bound = _recognise(spelling, args, kwargs) if route else None
    if route is None:
        return func(*args, **kwargs)
    allowed = frame.routes.rules.ops
    if bound is None or (allowed is not None and bound.op.name not in allowed):
        frame.routes.add(spelling, *flat, route, stale, resolve)
        return func(*args, **kwargs)
    sight = _Sight(frame, route, spelling, bound, tensors, partial(func, *args, **kwargs))
    began = time.perf_counter()
    result = sight.run()
    frame.resolving += time.perf_counter() - began
    frame.sights += 1
    if sight.is_final and not switch.is_off():
        frame.routes.add(spelling, *flat, route, stale, resolve)
    frame.counts[route.decision] += 1
    if len(frame.counts) > MAX_DISTINCT_CALLS:
        frame.spill()
    return result


def _blank_route(values: Sequence[Any], tensors: Sequence[Tensor]) -> Route | None:
    """A route to stock for calls like this one; None if nothing about it can be relied on."""
    if switch.is_off() or _private.is_being_traced() or not tensors:
        return None
    if not all(type(t) in _PLAIN and _private.has_plain_memory(t) and t.device == tensors[0].device for t in tensors):
        return None
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else [value]))
    others = [item for item in items if not isinstance(item, _COMPARABLE)]
    if list(map(id, others)) != list(map(id, tensors)):  # such as a symbolic size, or a tensor inside a tuple
        return None
    return Route(_private.tensor_guard(tensors), misalignment(tensors))


def _recognise(spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> Bound | None:
    try:
        bound = spelling.bind(*args, **_without_empty_out(kwargs))
    except (AttributeError, TypeError, ValueError):
        return None
    plain = all(arg is None or isinstance(arg, (Tensor, int, float, str, tuple, torch.dtype)) for arg in bound.args)
    return bound if plain and isinstance(bound.args[0], Tensor) else None


def _without_empty_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "out" or value is not None}


class _Sight:
    """Fills in a route, and runs the call that met it."""

    def __init__(
        self,
        frame: Frame,
        route: Route,
        spelling: Spelling,
        bound: Bound,
        tensors: list[Tensor],
        stock: Callable[[], Any],
    ) -> None:
        self.frame, self.route, self.spelling, self.bound, self.tensors = frame, route, spelling, bound, tensors
        self.rules, self.device = frame.routes.rules, tensors[0].device
        self.dtype = autocast.autocast_dtype(bound.op, self.device.type)
        self.needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        needs_more = spelling.inside is not None and (self.needs_gradient or spelling.stock_only is not None)
        self.wants_statistics = needs_more and bound.op.statistics is not None
        self.is_final = True  # whether the route may serve later calls
        self._stock, self._result = stock, _UNSET

    def stock_result(self) -> Any:
        if self._result is _UNSET:
            self._result = self._stock()
        return self._result

    def run(self) -> Any:
        op, route = self.bound.op, self.route
        with _private.unobserved():
            args = autocast.cast(self.bound.args, self.dtype)
            call = describe(op, args, self.rules.keep_strides, self.wants_statistics)
            readers = [each.peek for each in switches_of(op, args[0]) if each.peek]
        if self.dtype is not None:
            readers.append(_autocast_reader(self.device.type))
        if any(tensor.requires_grad for tensor in self.tensors):
            readers.append(torch.is_grad_enabled)
        readers.append(_private.count_dispatch_modes)
        route.switches = {read: read() for read in readers}
        route.decision = decision = Decision(call)
        try:
            decision.note = self._gradient_obstacle() or self.bound.obstacle or obstacle_to(call)
            if op.autocast == "varies" and torch.is_autocast_enabled(self.device.type):
                decision.note = "autocast is on, and its rule for this op varies"
            with _private.without_function_modes():
                job = None if decision.note else Job(call, args, self.frame.routes.table, self.rules.limits)
        except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            job, decision.note = None, "stock is likely to reject these arguments"
        if job is None:
            return self.stock_result()
        route.key = job.key
        self._consult(job, decision)
        return self.stock_result() if job.is_miss else self._run_best(job, decision)

    def _gradient_obstacle(self) -> str | None:
        if _private.forward_ad_level() >= 0:
            self.is_final = False
            return "forward-mode gradients are on"
        if not self.needs_gradient or self.wants_statistics:
            return None
        if self.frame.kind == "function":
            return 'it needs a gradient: use torch.inference_mode(), or intercept="dispatch" for training'
        return "backward needs more than its result" if self.spelling.inside else None

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _consult(self, job: Job, decision: Decision) -> None:
        """Bring the table up to date for this call, as far as the policy allows."""
        on_miss = self.rules.on_miss
        job.table.refresh()
        if job.is_miss:
            self.stock_result()  # first, so that a call which stock rejects raises stock's error and leaves no trace
        if on_miss == "tune" and not self._is_capturing():
            self._tune(job, decision)
        elif job.is_miss:
            decision.note = "it has no stored result"
            if why := job.table.why_unused(job.machine, job.key):
                _warn_of_unused_results(job, why)
            if on_miss == "error":
                raise UntunedError(
                    f"{job.key} has no result for {job.machine.device} in {job.table.path or 'memory'}. "
                    'Tune it first, or choose another `on_miss`, such as "stock".'
                )
            if on_miss == "record":
                decision.to_record = job.line()
                recorder_for(job.table).note(decision.to_record)
                self.route.is_stale_in = partial(_save_counts_now_and_then, decision)
        if self._is_capturing() and on_miss == "tune":  # what the table lacks can be tuned at a later sight
            self.is_final, decision.awaits_tuning = False, job.is_miss
            decision.note = _MET_IN_CAPTURE if job.is_miss else None

    def _tune(self, job: Job, decision: Decision) -> None:
        budget = self.frame.budget
        outside = CURRENT.set(None)  # a candidate may itself be decorated
        try:
            job.tune(budget)
        finally:
            CURRENT.reset(outside)
        if not job.unfinished:
            return
        tried = weakref.ref(budget)
        self.route.is_stale_in = lambda frame: frame.budget is not tried() and frame.budget.remaining > 0
        if budget.remaining <= 0:
            decision.note = "the tuning budget ran out"
            _warn_of_budget(budget, job)

    def _run_best(self, job: Job, decision: Decision) -> Any:
        entry = job.entry
        assert entry is not None
        assert entry.result is not None
        tolerances = job.limits.tolerances_for(job.call, entry.result)
        trials = {trial.identity: trial for trial in entry.trials.values() if job.limits.allows(trial.backend)}
        result, decision.winner = _UNSET, entry.stock
        if held_back := self._why_stock_must_run():
            decision.note = decision.note or held_back
        for trial in [] if held_back else winners(trials.values(), job.limits, tolerances):
            if self._is_capturing() and (job.call, trial.identity) not in self.frame.routes.rehearsed:
                # A first run may compile or allocate, which capture forbids.
                self.is_final, decision.awaits_tuning, decision.note = False, True, _MET_IN_CAPTURE
                break
            result = self._try(job, trial)
            if result is not _UNSET:
                decision.winner = trial
                break
        listed = {trial.identity: trial for trial in (*explained(trials.values(), tolerances), *job.absent.values())}
        decision.trials = tuple(listed.values())
        if job.call.channels_last and not held_back:
            if result is _UNSET:
                result = self._adopt(stock_of(job.call), job.args)
            if self.rules.weighs_layouts:
                budget = self.frame.budget if self.rules.on_miss == "tune" else None
                decision.contiguous_time = contiguous_time(job, budget)
        return self.stock_result() if result is _UNSET else result

    def _why_stock_must_run(self) -> str | None:
        if not all(isinstance(mode, _private.QuietDispatchMode) for mode in _private.dispatch_modes()):
            return "another dispatch mode is watching, and would not see a winner's work"
        return None if self.wants_statistics else self.spelling.stock_only

    def _try(self, job: Job, trial: Trial) -> Any:
        """Run a stored winner on this exact call. If that works, it is the route."""
        try:
            if (kernel := job.kernel_of(trial)) is None:
                if self.rules.on_miss != "tune" and (why := job.why_outdated(trial)):
                    _warn_of_unused_results(job, why)
                return _UNSET
            result = self._adopt(kernel, job.args)
            require_like(result[0] if self.wants_statistics else result, job.expected, self.device)
        except (Exception, SystemExit) as error:
            job.absent[trial.backend, trial.name] = Trial(*trial.identity, reason=explain(error))
            self.route.run, self.is_final = None, self.is_final and not is_out_of_memory(error)
            return _UNSET
        return result

    def _adopt(self, kernel: Kernel, args: Args) -> Tensor:
        """Make the kernel the route, and run it."""
        if torch.is_autocast_enabled(self.device.type):
            kernel = partial(_run_without_autocast, kernel)
        if self.device.type == "cuda" and torch.cuda.device_count() > 1:
            kernel = partial(_run_on_device, self.device.index, kernel)
        self.route.run = self._caller(kernel, args)
        return kernel(*args)

    def _caller(self, kernel: Kernel, op_args: Args) -> Callable[[tuple[Tensor, ...], Any, Any], Any]:
        """How later calls reach the kernel. It keeps no tensor."""
        places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        if len(places) < len(self.tensors) or any(isinstance(a, Tensor) and id(a) not in places for a in op_args):
            bind, dtype = self.spelling.bind, self.dtype
            return lambda _, args, kwargs: kernel(*autocast.cast(bind(*args, **_without_empty_out(kwargs)).args, dtype))
        scalars = tuple(None if isinstance(arg, Tensor) else arg for arg in op_args)
        order = [places.get(id(arg), len(places) + at) for at, arg in enumerate(op_args)]
        if order == list(range(len(places))):  # the op's arguments are the call's tensors
            return lambda tensors, _, __: kernel(*tensors)
        arrange = operator.itemgetter(*order)  # of two or more, or the order would be the call's
        return lambda tensors, _, __: kernel(*arrange(tensors + scalars))


@cache
def _autocast_reader(device_type: str) -> Callable[[], torch.dtype]:
    """The same object each time, so that its routes share a pattern."""
    return partial(torch.get_autocast_dtype, device_type)


def _run_without_autocast(kernel: Kernel, *args: Any) -> Tensor:
    with _private.without_autocast():
        return kernel(*args)


def _run_on_device(index: int, kernel: Kernel, *args: Any) -> Tensor:
    if torch.cuda.current_device() == index:
        return kernel(*args)
    with torch.cuda.device(index):
        return kernel(*args)


def _save_counts_now_and_then(decision: Decision, frame: Frame) -> bool:
    """A server may never leave its scope, and be killed in the end."""
    if frame.counts[decision] >= _CALLS_BETWEEN_SAVES:
        frame.spill()
    return False


def _warn_of_unused_results(job: Job, why: str) -> None:
    job.table.warn_once("unused", f"results in {job.table.path} go unused: {why}. `amdtune tune` measures them again.")


def _warn_of_budget(budget: Budget, job: Job) -> None:
    if not budget.warned:
        budget.warned = True
        warnings.warn(
            f"amdtune: the tuning budget of {budget.seconds:g} s ran out at {job.key}. Calls without a result now run "
            "stock. Raise `budget`, or run again: results so far are kept.",
            stacklevel=2,
        )
