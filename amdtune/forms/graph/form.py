"""The call is replayed as a graph: when to run eagerly, when to capture, and when to replay."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Form, Function, Invocation, Outcome, channels_last_may_flow
from amdtune.forms.graph.capture import Capture, Ruined
from amdtune.forms.graph.hazards import storage_of
from amdtune.forms.graph.rehearse import rehearse
from amdtune.forms.graph.replay import Inputs, Outputs, Replay, can_copy, devices, shares_memory
from amdtune.forms.graph.state import State
from amdtune.intercept import switch
from amdtune.intercept.enter import enclosing, staying
from amdtune.intercept.modes import DispatchMode, FunctionMode
from amdtune.intercept.resolve import MET_IN_CAPTURE
from amdtune.intercept.stay import Owner, Stay
from amdtune.ops import Call

MAX_GRAPHS = 64  # in the process
MAX_MEMORY_SHARE = 0.25  # of a device's memory, for all graphs together
_MOST_SIGNATURES = 64
_MOST_WASTED_CAPTURES = 6  # of one signature, in a row
_REPLAYS_THAT_REPAY = 8

_capturing = threading.Lock()
_memory: weakref.WeakKeyDictionary[Replay, int] = weakref.WeakKeyDictionary()


@dataclass
class _Slot:
    """One exact signature."""

    addresses: list[int | None]  # of the arguments; None once one has moved
    replay: Replay | None = None
    warm: bool = False
    wasted: int = 0
    rehearsed: set[Call] = field(default_factory=set)

    def drop_graph(self) -> None:
        if self.replay:
            self.wasted = self.wasted + 1 if self.replay.replays < _REPLAYS_THAT_REPAY else 0
        self.replay = None


class Graph(Form):
    rank = 2

    def __init__(self, channels_last: bool = False) -> None:
        self.channels_last, self.name = channels_last, "graph" + "+channels_last" * channels_last
        self._slots: dict[tuple[Hashable, ...], _Slot] = {}
        self._last_replayed: Callable[[], Replay | None] = lambda: None

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form | str]:
        if scope.policy.graph and device.type != "cuda":
            yield "no graph: the call runs on the CPU"
        elif scope.policy.graph:
            yield cls()
            if channels_last_may_flow(first):
                yield cls(channels_last=True)

    def shortcut(self, arguments: Arguments) -> Callable[[Function, Arguments], Any] | None:
        replay = self._last_replayed()
        if replay and replay.repeats(arguments) and not switch.is_off():
            return lambda _, arguments: replay(arguments.tensors)
        return None

    def release(self) -> None:
        self._slots = {}

    def run(self, call: Invocation) -> Outcome:
        tensors = call.arguments.tensors
        if _is_observed() or torch.cuda.is_current_stream_capturing():
            return self._eager(call)
        with _private.without_function_modes():
            if not all(
                type(t) in (Tensor, torch.nn.Parameter) and t.is_cuda and t.layout is torch.strided for t in tensors
            ):
                slot = None
            else:
                slot = self._slot(call.arguments)
                replay = slot.replay
                if replay and not replay.is_current():
                    slot.drop_graph()
                    slot.warm = False
                elif replay and not replay.finds_in_place(tensors):
                    slot.drop_graph()
                elif replay and not replay.would_miss_a_write(tensors):
                    self._last_replayed = weakref.ref(replay)
                    return Outcome(replay(tensors))
                slot.addresses = [
                    at if at == t.data_ptr() else None for at, t in zip(slot.addresses, tensors, strict=True)
                ]
        if slot is None:
            return self._eager(call, "an argument is a tensor on the CPU, or not a plain one")
        if slot.wasted >= _MOST_WASTED_CAPTURES:
            return self._eager(call, "its weights, or the Python state that it reads, keep changing")
        if not slot.warm:
            return self._warm_up(call, slot)
        if slot.replay or not _capturing.acquire(blocking=False):
            return self._eager(call)
        try:
            return self._capture(call, slot)
        finally:
            _capturing.release()

    def _slot(self, arguments: Arguments) -> _Slot:
        """All that a graph has built in: sizes, strides, values and objects."""
        tensors = arguments.tensors
        names = list(map(id, tensors))
        key = (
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

    def _eager(self, call: Invocation, reason: str | None = None) -> Outcome:
        return _no_replay(call.run(channels_last=self.channels_last).result, reason)

    def _warm_up(self, call: Invocation, slot: _Slot) -> Outcome:
        """An eager call with the winners that the graph will hold. It compiles them, and libraries set up."""
        arguments, result = call.arguments, call.run(channels_last=self.channels_last, graph=True).result
        with _private.without_function_modes():
            after = Arguments(arguments.args, arguments.kwargs)
        same = after.structure == arguments.structure and after.values == arguments.values
        if not (same and list(map(id, after.tensors)) == list(map(id, arguments.tensors))):
            return _no_replay(result, "it changes a list or dict that it is given")
        slot.warm = True
        return _no_replay(result)

    def _capture(self, call: Invocation, slot: _Slot) -> Outcome:
        function, arguments, tensors = call.function, call.arguments, call.arguments.tensors
        device = tensors[0].device if tensors else torch.device("cuda", torch.cuda.current_device())
        allowance = MAX_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory - sum(_memory.values())
        if len(_memory) >= MAX_GRAPHS or allowance <= 0:
            return self._eager(call, "the process holds as many graphs as it may")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._eager(call, "it needs gradients")
        with _private.without_function_modes():
            before = State(function, arguments.objects)
            held = {storage_of(t) for t in before.tensors.values() if _private.has_plain_memory(t)}
            pinned = [
                at is not None or not can_copy(tensor) or shares_memory(tensors, [place], held)
                for place, (at, tensor) in enumerate(zip(slot.addresses, tensors, strict=True))
            ]
            inputs = Inputs(arguments, pinned)
            args, kwargs = inputs.substituted((arguments.args, arguments.kwargs))
        stay = Stay(call.scope, enclosing(), channels_last=self.channels_last, graph=True)
        capture, reserved = Capture(device), torch.cuda.memory_reserved(device)
        try:
            with devices[device.index].lock, torch.cuda.device(device):
                devices[device.index].follow_last_replay(device.index)
                result = capture.run(lambda: staying(stay)(function)(*args, **kwargs))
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
                after = State(function, arguments.objects)
                replay = Replay(capture, arguments, inputs, outputs, before, after)
                result = outputs.make(tensors)
            obstacle = capture.reason or before.change_that_replay_would_lose(after) or outputs.obstacle
            if not obstacle and (size > allowance or replay.outlived_a_tensor):
                obstacle = "it would hold too much memory" if size > allowance else "it frees a tensor that it reads"
            if not obstacle and not _rehearse_new_calls(stay, device, slot):
                slot.replay, _memory[replay] = replay, size
            return _no_replay(result, obstacle)
        return self._eager(call, reason)


def _no_replay(result: Any, obstacle: str | None = None) -> Outcome:
    return Outcome(result, prepared=True, refusal=obstacle and f"no graph: {obstacle}")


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


def _rehearse_new_calls(stay: Stay, device: torch.device, slot: _Slot) -> bool:
    calls = {choice.call for choice, _ in stay.served() if choice.reason == MET_IN_CAPTURE} - slot.rehearsed
    slot.rehearsed |= calls
    return rehearse(calls, device, stay)
