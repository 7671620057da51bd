"""A unit: a function, or a kind of block, with the code that has been compiled for it.

Dynamo must capture all of it as one graph. Its code for a call then runs that graph, and only afterwards makes the
function's changes to Python objects. So a graph that raises `Stopped` leaves the call undone, and free to run eagerly.
"""

import contextlib
import random
import time
import weakref
from collections.abc import Callable, Container, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amdtune import _private
from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.forms.compiled.check import tolerance_for
from amdtune.forms.form import Function
from amdtune.forms.graph.tensors import is_plain, storage_of
from amdtune.policy import Policy
from amdtune.tuning import Budget
from amdtune.tuning.budget import OutOfTime

_MOST_GRAPHS = 8  # Dynamo's own limit
_MOST_WASTED = 3  # graphs in a row, with no call served in between

_allowed: ContextVar[Container["Graph"]] = ContextVar("amdtune_allowed", default=())
_terms: ContextVar[tuple[Policy, Budget]] = ContextVar("amdtune_terms")  # Dynamo keeps a backend for good
_queue: weakref.WeakKeyDictionary["Unit", None] = weakref.WeakKeyDictionary()


class Why(NamedTuple):
    reason: str
    is_circumstantial: bool = False


class Uncompilable(Exception):
    """Why code is not compiled."""

    def __init__(self, reason: str, is_circumstantial: bool = False) -> None:
        super().__init__(reason)
        self.why = Why(reason, is_circumstantial)


class Stopped(Exception):
    """A call has reached its graph, which was not allowed to run, or which failed and has changed nothing."""

    def __init__(self, graph: "Graph", inputs: Sequence[Any], failure: str | None = None) -> None:
        self.graph, self.inputs, self.failure = graph, inputs, failure


class Graph:
    """One compilation, for the calls that pass its guards."""

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], policy: Policy, budget: Budget) -> None:
        from amdtune.inductor import rewrite, worth

        if _private.needs_gradients(traced):
            raise Uncompilable('it needs gradients: use torch.inference_mode(), or backend="amdtune" of torch.compile')
        if any("c10d" in str(node.target) for node in traced.graph.nodes):
            raise Uncompilable("it communicates with other processes, which a check would disturb")
        tensors = [each for each in map(_private.value_of, traced.graph.nodes) if isinstance(each, Tensor)]
        device = next((each.device for each in tensors if each.device.type != "cpu"), torch.device("cpu"))
        self.tolerance = tolerance_for({tensor.dtype for tensor in tensors}, device)
        self.writes_to = _private.written_inputs(traced)
        self.eager = _private.copy_of_graph(traced)
        rewrite.add_sites(traced, worth.Judge(policy, budget))
        budget.require_time()
        settings = {"fallback_random": True, "force_layout_optimization": policy.keep_strides is False}
        self.compiled = _private.compile_with_inductor(traced, inputs, settings)
        self._overlaps: list[tuple[int, int, int]] | None = None  # in the call that it was compiled for

    def run(self, *inputs: Any) -> Any:
        if self._overlaps is None:
            self._overlaps = _overlaps(inputs)
        if self not in _allowed.get():
            raise Stopped(self, inputs)
        if self.writes_to and _overlaps(inputs) != self._overlaps:  # the code would miss writes, and has no guard
            return self.eager(*inputs)
        try:
            return self.compiled(*inputs)
        except Exception as error:
            failure = explain(error)
            if self.writes_to:
                raise
        raise Stopped(self, (), failure)


def _overlaps(inputs: Sequence[Any]) -> list[tuple[int, int, int]]:
    """The places of two tensors that share memory, and the bytes between them. Weights are taken to share none."""
    first: dict[int, int] = {}
    tensors = ((place, each) for place, each in enumerate(inputs) if type(each) is Tensor and is_plain(each))
    pairs = ((first.setdefault(storage_of(tensor), place), place) for place, tensor in tensors if tensor.numel())
    return [(a, b, inputs[b].data_ptr() - inputs[a].data_ptr()) for a, b in pairs if a != b]


class Unit:
    def __init__(self, device: torch.device, any_size: bool, refusal: Why | None) -> None:
        self._entry, self._device = _private.PrivateEntry(_backend, device, any_size), device
        self._graphs = self._wasted = 0
        self.refusal = refusal  # it holds for good
        self.seconds = 0.0  # that the last compilation took
        self.sizes: set[Hashable] = set()  # the signatures for which it may compile
        self.pending: Callable[[Budget], object] | None = None

    @property
    def has_a_past(self) -> bool:
        return bool(self.sizes or self.refusal)

    def run(self, function: Function, args: Any, kwargs: Any, allowed: Container[Graph]) -> tuple[Any, ...] | None:
        """The result, as the first of a tuple; or None if there is no code for this call, which then has not run."""
        outside, state = _allowed.set(allowed), random.getstate()
        try:
            found = self._entry.look_up(function, args, kwargs)
        except Stopped:
            random.setstate(state)  # Dynamo's code draws these numbers before the graph
            raise
        finally:
            _allowed.reset(outside)
        if found:
            self._wasted = 0
        return found

    def compile(self, function: Function, args: Any, kwargs: Any, policy: Policy, budget: Budget) -> None:
        """Without running the call. Raises Uncompilable or OutOfTime."""
        if self._graphs >= _MOST_GRAPHS or self._wasted >= _MOST_WASTED:
            raise Uncompilable("it keeps recompiling, as what it reads changes from call to call")
        with budget.turn():
            if missing := _private.missing_compiler(self._device):
                raise Uncompilable(f"the compiler is missing: {missing}", is_circumstantial=True)
            began, state = time.perf_counter(), random.getstate()
            # Races have a budget of their own, or their time would count twice.
            outside = _terms.set((policy, Budget(budget.remaining))), _allowed.set(())
            try:
                with _private.tracing_only_while(lambda: _may_go_on(began, budget), OutOfTime):
                    self._entry.compile(function, args, kwargs)
            except Stopped:
                self._graphs, self._wasted = self._graphs + 1, self._wasted + 1
                self.seconds = time.perf_counter() - began
                return
            except Exception as error:
                why = _why_not_compiled(error)
            else:
                why = Why("the compiler is switched off", is_circumstantial=True)
            finally:
                random.setstate(state)
                _terms.reset(outside[0])
                _allowed.reset(outside[1])
        raise Uncompilable(*why) if why else OutOfTime

    def compile_later(self, function: Function, args: Any, kwargs: Any, policy: Policy) -> None:
        """It keeps this call's arguments until then."""
        modes: list[Callable[[], Any]] = [
            partial(torch.inference_mode, torch.is_inference_mode_enabled()),
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        ]
        if torch.is_autocast_enabled(kind := self._device.type):
            modes.append(partial(torch.autocast, kind, torch.get_autocast_dtype(kind)))

        def pending(budget: Budget) -> None:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                self.compile(function, args, kwargs, policy._replace(on_miss="tune"), budget)

        self.pending, _queue[self] = pending, None


def compile_pending(budget: Budget) -> int:
    """Returns how many units are left.

    No thread does this in the program's pauses. A compiler cannot be stopped when the program comes back, and Dynamo
    resets the whole process's random state when it ends.
    """
    for unit in list(_queue):
        try:
            if unit.pending:
                unit.pending(budget)
        except OutOfTime:
            break
        except Uncompilable as error:
            unit.refusal = error.why
        unit.pending = None
        _queue.pop(unit, None)
    return len(_queue)


def _may_go_on(began: float, budget: Budget) -> bool:
    """Inductor cannot be stopped, and takes longer than the trace. So there must be time for as much again."""
    return time.perf_counter() - began < budget.remaining


def _backend(traced: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return Graph(traced, inputs, *_terms.get()).run


def _why_not_compiled(error: Exception) -> Why | None:
    """None if the budget ran out."""
    explain(error)  # which raises the program's own exceptions again
    cause = _private.failure_of_backend(error)
    if isinstance(cause, (OutOfTime, Uncompilable)):
        return cause.why if isinstance(cause, Uncompilable) else None
    if cause or is_out_of_memory(error):
        return Why(f"the compiler failed with {explain(cause or error)}", is_circumstantial=True)
    return Why(f"it cannot be traced as one graph: {explain(error).partition(' Hint: ')[0]}")
