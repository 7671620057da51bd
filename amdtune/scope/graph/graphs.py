"""The graphs of one callable: when to run eagerly, when to capture, and when to replay."""

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.rehearsal import prepare_for_capture
from amdtune.scope.arguments import Arguments
from amdtune.scope.entry import Entry, Form
from amdtune.scope.graph.capture import Capture, Ruined
from amdtune.scope.graph.hazards import storage_of
from amdtune.scope.graph.replay import Inputs, Outputs, Replay, can_copy, devices, shares_memory
from amdtune.scope.graph.state import State

MAX_GRAPHS = 64  # in the process
MAX_MEMORY_SHARE = 0.25  # of a device's memory, for all graphs together
_MOST_SIGNATURES = 64
_MOST_WASTED_CAPTURES = 6  # of one signature, in a row
_REPLAYS_THAT_REPAY = 8

_capturing = threading.Lock()
_memory: weakref.WeakKeyDictionary[Replay, int] = weakref.WeakKeyDictionary()


class NoGraph(NamedTuple):
    reason: str


class Outcome(NamedTuple):
    result: Any
    trouble: NoGraph | bool  # True if this call was no plain replay; NoGraph if none ever will be


@dataclass
class _Slot:
    """One exact signature in one form."""

    addresses: list[int | None]  # of the arguments; None once one has moved
    replay: Replay | None = None
    warm: bool = False
    wasted: int = 0
    tuned_for_capture: set[Hashable] = field(default_factory=set)

    def drop_graph(self) -> None:
        if self.replay:
            self.wasted = self.wasted + 1 if self.replay.replays < _REPLAYS_THAT_REPAY else 0
        self.replay = None


class Graphs:
    def __init__(self, function: Callable[..., Any], run: Callable[[Form, Any, Any], tuple[Any, Entry]]) -> None:
        self._function, self._run = function, run
        self._slots: dict[tuple[Hashable, ...], _Slot] = {}
        self.last_replayed: weakref.ref[Replay] | None = None

    def keep_only(self, form: Form) -> None:
        self._slots = {key: slot for key, slot in self._slots.items() if key[0] == form}

    def call(self, form: Form, arguments: Arguments) -> Outcome:
        tensors = arguments.tensors
        if _is_observed() or torch.cuda.is_current_stream_capturing():
            return self._eager(form, arguments)
        with _private.without_function_modes():
            if not all(
                type(t) in (Tensor, torch.nn.Parameter) and t.is_cuda and t.layout is torch.strided for t in tensors
            ):
                slot = None
            else:
                slot = self._slot(form, arguments)
                replay = slot.replay
                if replay and not replay.is_current():
                    slot.drop_graph()
                    slot.warm = False
                elif replay and not replay.finds_in_place(tensors):
                    slot.drop_graph()
                elif replay and not replay.would_miss_a_write(tensors):
                    self.last_replayed = weakref.ref(replay)
                    return Outcome(replay(tensors), False)
                slot.addresses = [
                    at if at == t.data_ptr() else None for at, t in zip(slot.addresses, tensors, strict=True)
                ]
        if slot is None:
            return self._eager(form, arguments, "an argument is a tensor on the CPU, or not a plain one")
        if slot.wasted >= _MOST_WASTED_CAPTURES:
            return self._eager(form, arguments, "its weights, or the Python state that it reads, keep changing")
        if not slot.warm:
            return self._warm_up(form, arguments, slot)
        if slot.replay or not _capturing.acquire(blocking=False):
            return self._eager(form, arguments)
        try:
            return self._capture(form, arguments, slot)
        finally:
            _capturing.release()

    def _slot(self, form: Form, arguments: Arguments) -> _Slot:
        """All that a graph has built in: sizes, strides, values and objects."""
        tensors = arguments.tensors
        names = list(map(id, tensors))
        key = (
            form,
            *arguments.structure,
            *arguments.values,
            *map(id, arguments.objects),
            *[(t.shape, t.stride(), t.get_device(), t.requires_grad) for t in tensors],
            len(set(names)) == len(names) or tuple(map(names.index, names)),
            torch.is_inference_mode_enabled(),
            _private.any_autocast_enabled() and torch.get_autocast_dtype("cuda"),
        )
        slot = self._slots.get(key)
        if slot is None:
            if len(self._slots) >= _MOST_SIGNATURES:
                waiting = [other for other, each in list(self._slots.items()) if not each.replay]
                self._slots.pop((waiting or list(self._slots))[0], None)
            slot = self._slots[key] = _Slot([tensor.data_ptr() for tensor in tensors])
        return slot

    def _eager(self, form: Form, arguments: Arguments, reason: str | None = None) -> Outcome:
        result = self._run(form._replace(graph=False), arguments.args, arguments.kwargs)[0]
        return Outcome(result, NoGraph(reason) if reason else True)

    def _warm_up(self, form: Form, arguments: Arguments, slot: _Slot) -> Outcome:
        """An eager call with the winners that the graph will hold. It compiles them, and libraries set up."""
        result = self._run(form, arguments.args, arguments.kwargs)[0]
        with _private.without_function_modes():
            after = Arguments(arguments.args, arguments.kwargs)
        same = after.structure == arguments.structure and after.values == arguments.values
        if not (same and list(map(id, after.tensors)) == list(map(id, arguments.tensors))):
            return Outcome(result, NoGraph("it changes a list or dict that it is given"))
        slot.warm = True
        return Outcome(result, True)

    def _capture(self, form: Form, arguments: Arguments, slot: _Slot) -> Outcome:
        tensors = arguments.tensors
        device = tensors[0].device if tensors else torch.device("cuda", torch.cuda.current_device())
        allowance = MAX_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory - sum(_memory.values())
        if len(_memory) >= MAX_GRAPHS or allowance <= 0:
            return self._eager(form, arguments, "the process holds as many graphs as it may")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._eager(form, arguments, "it needs gradients")
        with _private.without_function_modes():
            before = State(self._function, arguments.objects)
            held = {storage_of(t) for t in before.tensors.values() if _private.has_plain_memory(t)}
            pinned = [
                at is not None or not can_copy(tensor) or shares_memory(tensors, [place], held)
                for place, (at, tensor) in enumerate(zip(slot.addresses, tensors, strict=True))
            ]
            inputs = Inputs(arguments, pinned)
            args, kwargs = inputs.substituted((arguments.args, arguments.kwargs))
        capture, reserved = Capture(device), torch.cuda.memory_reserved(device)
        try:
            with devices[device.index].lock, torch.cuda.device(device):
                devices[device.index].follow_last_replay(device.index)
                result, entry = capture.run(lambda: self._run(form, args, kwargs))
        except Ruined as failure:
            reason = f"capture failed ({failure})"
        except BaseException:
            _write_back(inputs, tensors)
            raise
        else:
            size = max(0, torch.cuda.memory_reserved(device) - reserved)
            with _private.without_function_modes():
                _write_back(inputs, tensors)
                outputs = Outputs(result, arguments, inputs, before, list(capture.hazards.outside))
                after = State(self._function, arguments.objects)
                replay = Replay(capture, arguments, inputs, outputs, before, after)
                result = outputs.make(tensors)
            obstacle = capture.reason or before.change_that_replay_would_lose(after) or outputs.obstacle
            if not obstacle and (size > allowance or replay.outlived_a_tensor):
                obstacle = "it would hold too much memory" if size > allowance else "it frees a tensor that it reads"
            if not obstacle and not _tune_calls_met_in_capture(entry, device, slot):
                slot.replay, _memory[replay] = replay, size
            return Outcome(result, NoGraph(obstacle) if obstacle else True)
        return self._eager(form, arguments, reason)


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


def _tune_calls_met_in_capture(entry: Entry, device: torch.device, slot: _Slot) -> bool:
    """Models take other paths under capture. Returns whether another capture would now hold a winner more."""
    calls = {each.call for each in entry.last_counts if each and each.awaits_tuning} - slot.tuned_for_capture
    slot.tuned_for_capture |= calls
    return sum(prepare_for_capture(call, device, entry) for call in calls) > 0
