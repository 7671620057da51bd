"""One captured call: whether it is still true, and running it again."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Function
from amdtune.forms.graph.capture import TracedCapture
from amdtune.forms.graph.guard import Guard
from amdtune.forms.graph.inputs import Inputs, shares_memory
from amdtune.forms.graph.outputs import Outputs

_SWITCHES = (
    *(_private.cudnn_enabled, _private.cudnn_deterministic, _private.fp16_accumulation),
    *(_private.flash_sdp_enabled, _private.efficient_sdp_enabled, _private.cudnn_sdp_enabled),
    *(_private.math_sdp_enabled, _private.fp32_precision_reader("cuda", "conv")),
    _private.fp32_precision_reader("cuda", "matmul"),
)


def roots_of(function: Function, arguments: Arguments) -> list[Any]:
    return [function, *arguments.objects, *arguments.values]


def switches_guard() -> Callable[[], bool]:
    """A test that torch's process-wide switches are as they are now."""
    others, values = _private.global_state_guard(), [read() for read in _SWITCHES]
    return lambda: others() and [read() for read in _SWITCHES] == values


class Replay:
    """It keeps nothing of the program's alive, but for the function."""

    def __init__(
        self,
        capture: TracedCapture,
        function: Function,
        arguments: Arguments,
        inputs: Inputs,
        outputs: Outputs,
        outside: Mapping[int, Tensor],
        expire: Callable[..., None],
    ) -> None:
        """`expire` is called when an object or memory that the call read is freed, and the replay must then be too."""
        self.gpu, self.inputs, self.replays = capture.gpu, inputs, 0
        self.recording, self._outputs, self._function, self._expire = capture.recording, outputs, function, expire
        self._guard = Guard(capture.state.facts, roots_of(function, arguments))
        self._same_switches = switches_guard()
        tensors = list({id(tensor): tensor for tensor in (*capture.state.tensors(), *outside.values())}.values())
        self._tensors, self._same_addresses = list(map(weakref.ref, tensors)), _private.address_guard(tensors)
        self._same_layouts: Callable[..., bool] = _private.tensor_guard(tensors) if tensors else lambda: True
        self._outside = set(outside)
        mortals = (*capture.state.mortals(), *tensors, *(tensor.untyped_storage() for tensor in tensors))
        self._watchers = [weakref.ref(mortal, expire) for mortal in mortals]
        self._scalars, self._same_arguments = (arguments.structure, arguments.values), _guard_of(arguments.tensors)

    def tensors(self) -> list[Any]:
        """Those that it reads beside the arguments."""
        return [reference() for reference in self._tensors]

    def is_current(self, arguments: Arguments) -> bool:
        """Whether the call would still launch what was captured."""
        if not (self._same_switches() and self._guard.holds(roots_of(self._function, arguments))):
            return False
        tensors = self.tensors()
        return self._same_layouts(*tensors) and self._same_addresses(tensors)

    def repeats(self, arguments: Arguments) -> bool:
        """A quick test that a call is just like the captured one, and that no mode is watching it."""
        if _private.count_function_modes() or _private.count_dispatch_modes():
            return False
        tensors = arguments.tensors
        return (
            (arguments.structure, arguments.values) == self._scalars
            and self._same_arguments(*tensors)
            and self.inputs.are_in_place(tensors)
            and not (self.recording.is_recording() or self.would_miss_a_write(tensors))
            and self.is_current(arguments)
        )

    def would_miss_a_write(self, tensors: Sequence[Tensor]) -> bool:
        return shares_memory(tensors, self.inputs.copied, self._outside)

    def __call__(self, arguments: Arguments) -> Any:
        with self.gpu.lock:
            self.gpu.follow_last_replay()
            self.inputs.fill(arguments.tensors)
            self.recording.replay()
            self.replays += 1
            self.inputs.write_back(arguments.tensors)
            return self.result(arguments)

    def result(self, arguments: Arguments, copy: bool = True) -> Any:
        try:
            return self._outputs.make(arguments, copy)
        except torch.OutOfMemoryError:  # stock needs no second copy
            self._expire()
            return self._outputs.make(arguments, copy=False)

    def erase(self) -> None:
        """Free the graph's memory. It cannot run until it has another recording of the call, and that one's outputs."""
        self._outputs.let_go()
        self.recording.free()

    def take_outputs(self, result: Any) -> bool:
        """Returns whether this result has the structure of the captured one."""
        return self._outputs.take_from(result)


def _guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """It passes nothing where it could not see a change of inference mode, of autocast's dtype or of aliasing."""
    if not tensors or len(set(map(id, tensors))) < len(tensors) or _private.any_autocast_enabled():
        return lambda *_: False
    return _private.tensor_guard(tensors)
