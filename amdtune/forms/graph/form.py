"""The call is replayed as a graph: when to run eagerly, when to capture, and when to replay."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Form, Function, Invocation, Outcome, channels_last_may_flow
from amdtune.forms.graph import recapture
from amdtune.forms.graph.capture import Capture, TracedCapture
from amdtune.forms.graph.crosscheck import Crosscheck
from amdtune.forms.graph.footprint import Footprint
from amdtune.forms.graph.gpu import Gpu, Ruined, capturing, destroy_dropped_graphs, gpu_of
from amdtune.forms.graph.inputs import Inputs, can_copy, shares_memory
from amdtune.forms.graph.neighbours import other_threads_run
from amdtune.forms.graph.outputs import Outputs
from amdtune.forms.graph.reasons import TOO_LARGE, TOO_MANY, no_replay
from amdtune.forms.graph.rehearse import rehearse
from amdtune.forms.graph.replay import Replay, roots_of, switches_guard
from amdtune.forms.graph.slot import History, Slot
from amdtune.forms.graph.state import State
from amdtune.forms.graph.tensors import is_plain, layout_of, storage_of
from amdtune.forms.graph.trace import can_trace
from amdtune.intercept import switch
from amdtune.intercept.enter import enclosing
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.serving import MET_IN_CAPTURE
from amdtune.intercept.stay import Owner, Stay
from amdtune.tuning.devices import is_capturing

MAX_GRAPHS = 64  # in the process
MAX_MEMORY_SHARE = 0.25  # of a device's memory, for all graphs together
_MOST_OF_FREE_MEMORY = 0.5  # for one graph, so that the call could still run beside it
_MOST_SIGNATURES = 64
_MOST_WASTED_CAPTURES = 6  # in a row

_memory: weakref.WeakKeyDictionary[Replay, int] = weakref.WeakKeyDictionary()


def has_graphs(device: torch.device) -> bool:
    return gpu_of(device) is not None


def _expire(reference: Callable[[], Slot | None], *_: object) -> None:
    if slot := reference():
        slot.drop_graph()
        slot.warm = False


class Graph(Form):
    rank = 2

    def __init__(self, device: torch.device, channels_last: bool = False, code: recapture.Code | None = None) -> None:
        """With `code`, the graph holds that in place of the eager call."""
        self.channels_last, self._code = channels_last, code
        self.name = (f"{code.stem}+" if code else "") + "graph" + "+channels_last" * channels_last
        self._device = device  # for a call that has no tensor among its arguments
        self._slots: dict[tuple[Hashable, Hashable], Slot] = {}
        self._last_replayed: Callable[[], Replay | None] = lambda: None

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form | str]:
        if scope.policy.graph and not has_graphs(device):
            yield "no graph: the call runs on the CPU"
        elif scope.policy.graph:
            yield cls(device)
            if channels_last_may_flow(first):
                yield cls(device, channels_last=True)

    def shortcut(self, arguments: Arguments) -> Callable[[Function, Arguments], Any] | None:
        replay = self._last_replayed()
        if replay and replay.repeats(arguments) and not switch.is_off():
            return lambda _, arguments: replay(arguments)
        return None

    def release(self) -> None:
        self._slots = {}

    def run(self, call: Invocation) -> Outcome:
        arguments, tensors = call.arguments, call.arguments.tensors
        if _is_observed() or is_capturing():
            return self._eager(call)
        with _private.without_function_modes():
            slot = self._slot(arguments)
            replay = slot and slot.usable_replay(arguments)
            if slot and replay and not slot.is_draft:
                if not slot.crosscheck:
                    self._last_replayed = weakref.ref(replay)
                if not slot.crosscheck or replay.replays < slot.crosscheck.due:
                    return Outcome(replay(arguments))
            if slot:
                slot.addresses = [
                    at if at == t.data_ptr() else None for at, t in zip(slot.addresses, tensors, strict=True)
                ]
        if slot is None:
            return self._eager(call, "an argument is a tensor on the CPU or on another device, or not a plain one")
        if replay and slot.crosscheck and not slot.is_draft:
            return self._crosscheck(call, slot, replay, slot.crosscheck)
        if slot.history.wasted >= _MOST_WASTED_CAPTURES:
            return self._eager(call, "its weights, or the Python state that it reads, keep changing")
        if not slot.warm:
            return self._warm_up(call, slot)
        if slot.replay is not replay or not can_trace() or not capturing.acquire(blocking=False):
            return self._eager(call)
        try:
            outcome = self._recapture(call, slot, replay) if replay else self._capture(call, slot)
        finally:
            capturing.release()
            destroy_dropped_graphs()
        return self._eager(call, outcome) if isinstance(outcome, str) else outcome

    def _slot(self, arguments: Arguments) -> Slot | None:
        """All that a graph has built in: sizes, strides, values and objects."""
        tensors = arguments.tensors
        device = tensors[0].device if tensors else self._device
        if not (gpu := gpu_of(device)) or not all(t.device == device and is_plain(t) for t in tensors):
            return None
        names = list(map(id, tensors))
        kind = (
            *arguments.structure,
            *arguments.values,
            *[(t.shape, t.stride(), t.requires_grad, t.is_conj()) for t in tensors],
            len(set(names)) == len(names) or tuple(map(names.index, names)),
            device,
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        slot = self._slots.get(key := (kind, tuple(map(id, arguments.objects))))
        if slot is None:
            slots = list(self._slots.items())
            if len(slots) >= _MOST_SIGNATURES:
                self._slots.pop(next((other for other, each in slots if not each.replay), slots[0][0]), None)
            history = next((each.history for other, each in slots if other[0] == kind), None) or History()
            slot = self._slots[key] = Slot(gpu, history, [tensor.data_ptr() for tensor in tensors])
        return slot

    def _eager(self, call: Invocation, reason: str | None = None) -> Outcome:
        return no_replay(call.run(channels_last=self.channels_last).result, reason)

    def _with_the_graphs_winners(self, call: Invocation) -> Any:
        return call.run(channels_last=self.channels_last, graph=True).result

    def _warm_up(self, call: Invocation, slot: Slot) -> Outcome:
        """An eager call that compiles the winners, and in which libraries set up."""
        arguments, position = call.arguments, slot.gpu.random_position()
        with _private.without_function_modes():
            before, same_switches = _describe(arguments), switches_guard()
        with Footprint(arguments.tensors) as footprint:
            result = self._with_the_graphs_winners(call)
        with _private.without_function_modes():
            if _describe(Arguments(arguments.args, arguments.kwargs)) != before:
                return no_replay(result, "it changes a list, a dict or the shape of a tensor that it is given")
            slot.warm = same_switches()
        slot.draws, slot.footprint = slot.gpu.random_position() != position, footprint
        return no_replay(result)

    def _crosscheck(self, call: Invocation, slot: Slot, replay: Replay, crosscheck: Crosscheck) -> Outcome:
        result, agrees = crosscheck.run(replay, call.arguments, partial(self._with_the_graphs_winners, call))
        if not agrees:
            slot.drop_graph()
        elif crosscheck.is_done:
            slot.crosscheck = None
        return no_replay(result, None if agrees else "a replay did not give the eager call's result")

    def _recapture(self, call: Invocation, slot: Slot, draft: Replay) -> Outcome | str:
        if not (self._code and slot.is_draft):  # another thread was first
            return self._eager(call)
        draft.erase()
        _memory[draft] = 0
        if not slot.code_is_warm:
            outcome = recapture.warm_up(call, draft, self._code)
            slot.code_is_warm = not outcome.prepared
            return outcome._replace(prepared=True)
        if isinstance(allowance := _allowance(slot.gpu), str):
            return allowance
        capture = Capture(slot.gpu, allowance, slot.draws)
        outcome = recapture.recapture(call, draft, self._code, capture)
        _memory[draft], slot.is_draft = capture.size, bool(outcome.refusal)
        return outcome

    def _capture(self, call: Invocation, slot: Slot) -> Outcome | str:
        """Text says why the call must still be run."""
        gpu, arguments, tensors = slot.gpu, call.arguments, call.arguments.tensors
        if isinstance(allowance := _allowance(gpu), str):
            return allowance
        with _private.without_function_modes():
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                return "it needs gradients"
            moved = (place for place, address in enumerate(slot.addresses) if address is None)
            other_names = slot.footprint.other_names
            copied = [i for i in moved if can_copy(tensors[i]) and not shares_memory(tensors, [i], other_names)]
            if slot.footprint.peak + sum(tensors[place].nbytes for place in copied) > allowance:
                return TOO_LARGE
            try:
                inputs = Inputs(tensors, copied)
            except torch.OutOfMemoryError:
                return TOO_LARGE
            args, kwargs = inputs.substituted((arguments.args, arguments.kwargs))
            state = State(roots_of(call.function, arguments))
            for tensor in filter(vars, tensors):  # it has attributes
                state.add(tensor)
        stay = Stay(call.scope, enclosing(), channels_last=self.channels_last, graph=True)
        capture = TracedCapture(gpu, state, allowance, slot.draws)
        try:
            try:
                result = capture.run(partial(call.run_in, stay, args, kwargs))
            except Ruined as failure:
                return str(failure)
            except BaseException:
                _write_back(inputs, tensors)
                raise
            _write_back(inputs, tensors)
            return _conclude(call, slot, capture, inputs, result, stay, is_draft=bool(self._code))
        finally:
            state.close()


def _allowance(gpu: Gpu) -> float | str:
    """The bytes that one more graph may take, or why there may be none."""
    share = MAX_MEMORY_SHARE * gpu.total_memory() - sum(list(_memory.values()))
    if len(_memory) >= MAX_GRAPHS or share <= 0:
        return TOO_MANY
    return min(share, _MOST_OF_FREE_MEMORY * gpu.make_room())


def _conclude(
    call: Invocation, slot: Slot, capture: TracedCapture, inputs: Inputs, result: Any, stay: Stay, is_draft: bool
) -> Outcome:
    """Keep the graph, if it is good."""
    arguments, size, device = call.arguments, capture.size, slot.gpu.device
    with _private.without_function_modes():
        seen = inputs.substituted(arguments.tensors)
        passed = set(map(storage_of, seen))
        read = {storage: reference() for storage, reference in capture.outside.items() if storage not in passed}
        outside = {storage: t for storage, t in read.items() if t is not None and storage_of(t) == storage}
        lost = None if len(outside) == len(read) else "it frees a tensor that it reads"
        outside |= {storage_of(tensor): tensor for tensor in capture.state.tensors()}
        outputs = Outputs(result, device, arguments, seen, capture.state, outside)
    changed_again, slot.changed_state = slot.changed_state and capture.change, bool(capture.change)
    obstacle = capture.reason or changed_again or None
    if not (obstacle or capture.change):
        obstacle = outputs.obstacle or lost or (TOO_LARGE if size > capture.allowance else None)
    keep = not (obstacle or capture.change or (not is_draft and _rehearse_new_calls(stay, device, slot.history)))
    with _private.without_function_modes():
        if not keep:
            return no_replay(outputs.make(arguments, copy=False) if outputs.has_argument else result, obstacle)
        replay = Replay(
            capture, call.function, arguments, inputs, outputs, outside, partial(_expire, weakref.ref(slot))
        )
        if other_threads_run() and capture.state.first_change():  # since the call ended
            return no_replay(outputs.make(arguments, copy=False))
        with slot.gpu.lock:  # no other thread may replay before the result is copied
            slot.gpu.follow_last_replay()
            slot.crosscheck = Crosscheck(arguments.tensors) if slot.gpu.may_omit_work else None
            slot.is_draft, slot.code_is_warm = is_draft, False
            slot.replay, _memory[replay] = replay, size
            return no_replay(replay.result(arguments))


def _describe(arguments: Arguments) -> tuple[Any, ...]:
    identities = list(map(id, (*arguments.tensors, *arguments.objects)))
    return arguments.structure, list(map(repr, arguments.values)), identities, list(map(layout_of, arguments.tensors))


def _write_back(inputs: Inputs, tensors: list[Tensor]) -> None:
    with _private.unobserved():
        inputs.find_writes(tensors)
        inputs.write_back(tensors)


def _is_observed() -> bool:
    """Whether someone else's mode is on, which would see nothing of a replay."""
    if not (_private.count_function_modes() or _private.count_dispatch_modes()):
        return False
    modes = (*_private.function_modes(), *_private.dispatch_modes())
    return not all(type(mode) in (FunctionMode, DispatchMode) or _private.only_sets_device(mode) for mode in modes)


def _rehearse_new_calls(stay: Stay, device: torch.device, history: History) -> bool:
    calls = {choice.call for choice, _ in stay.served() if choice.reason == MET_IN_CAPTURE} - history.rehearsed
    history.rehearsed |= calls
    return rehearse(calls, device, stay)
