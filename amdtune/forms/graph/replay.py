"""One captured call: taking new arguments in, and handing out results that are the caller's to keep."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.graph.capture import Capture
from amdtune.forms.graph.hazards import storage_of
from amdtune.forms.graph.state import State

_PLAIN_VALUES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)


class _Device:
    """Graphs share BLAS workspaces, and each has one set of buffers: a device replays one at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._stream: Any = None

    def follow_last_replay(self, index: int) -> None:
        if self._stream is None or self._stream.cuda_stream != _private.current_stream_handle(index):
            current = torch.cuda.current_stream(index)
            if self._stream is not None:
                current.wait_stream(self._stream)
            self._stream = current


devices: defaultdict[int, _Device] = defaultdict(_Device)


class Inputs:
    """The tensors that a graph reads. One whose address never changed is read where it lies; the rest are copied."""

    def __init__(self, arguments: Arguments, pinned: Sequence[bool]) -> None:
        self.pinned = [place for place, stays in enumerate(pinned) if stays]
        self.copied = [place for place, stays in enumerate(pinned) if not stays]
        self.addresses = [arguments.tensors[place].data_ptr() for place in self.pinned]
        originals = {id(arguments.tensors[place]): arguments.tensors[place] for place in self.copied}
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor would not count its changes
            self._copies = {key: _copy(tensor) for key, tensor in originals.items()}
        self.buffers = [self._copies[id(arguments.tensors[place])] for place in self.copied]
        self._versions = list(map(_private.version_of, self.buffers))
        self.written: list[int] = []  # indices into `copied`

    def substituted(self, value: Any) -> Any:
        copies = self._copies
        return _private.tree_map(lambda leaf: copies.get(id(leaf), leaf), value) if copies else value

    def find_writes(self, tensors: Sequence[Tensor]) -> None:
        """After the first run. A raw kernel changes values without counting."""
        for index, (place, buffer) in enumerate(zip(self.copied, self.buffers, strict=True)):
            counted = _private.version_of(buffer) != self._versions[index]
            if counted or not torch.allclose(buffer, tensors[place], rtol=0, atol=0, equal_nan=True):
                self.written.append(index)

    def write_back(self, tensors: Sequence[Tensor]) -> None:
        if self.written:
            _private.copy_all([tensors[self.copied[i]] for i in self.written], [self.buffers[i] for i in self.written])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def can_copy(tensor: Tensor) -> bool:
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Outputs:
    """How to make the caller's result from the one that was captured."""

    def __init__(self, result: Any, arguments: Arguments, inputs: Inputs, known: State, outside: Sequence[int]) -> None:
        leaves, self._structure = _private.tree_flatten(result)
        seen = list(arguments.tensors)  # the arguments as the captured call saw them
        for place, buffer in zip(inputs.copied, inputs.buffers, strict=True):
            seen[place] = buffer
        self.obstacle: str | None = None
        distinct = {id(leaf): leaf for leaf in leaves}
        self._order = [list(distinct).index(id(leaf)) for leaf in leaves]
        self._makers = [self._maker(leaf, seen, known, outside) for leaf in distinct.values()]

    def _maker(
        self, leaf: Any, seen: Sequence[Tensor], known: State, outside: Sequence[int]
    ) -> Callable[[Sequence[Tensor]], Any]:
        if not isinstance(leaf, Tensor):
            if not isinstance(leaf, _PLAIN_VALUES) and id(leaf) not in known.objects:
                self.obstacle = f"it returns a new {type(leaf).__name__}, which cannot be copied"
            return lambda _: leaf
        if not leaf.is_cuda or not _private.has_plain_memory(leaf):
            self.obstacle = "it returns a tensor that is not a plain one on the GPU"
            return lambda _: leaf
        for place, tensor in enumerate(seen):
            if leaf is tensor:
                return lambda tensors: tensors[place]
        for place, tensor in enumerate(seen):
            if storage_of(leaf) == storage_of(tensor) and leaf.dtype == tensor.dtype:
                shape, strides, skip = leaf.shape, leaf.stride(), leaf.storage_offset() - tensor.storage_offset()
                return lambda tensors: tensors[place].as_strided(shape, strides, tensors[place].storage_offset() + skip)
        if storage_of(leaf) in outside:
            return lambda _: leaf
        return lambda _: leaf.clone()

    def make(self, tensors: Sequence[Tensor]) -> Any:
        made = [maker(tensors) for maker in self._makers]
        return (
            made[0]
            if self._structure.is_leaf()
            else _private.tree_unflatten([made[i] for i in self._order], self._structure)
        )


class Replay:
    def __init__(
        self, capture: Capture, arguments: Arguments, inputs: Inputs, outputs: Outputs, before: State, after: State
    ) -> None:
        self.inputs, self.replays = inputs, 0
        self._graph, self._outputs, self._index = capture.graph, outputs, capture.device.index
        self._objects = arguments.objects  # their ids are in the signature
        self._same_python_state, self._same_switches = after.guard(before), _private.global_state_guard()
        passed = {storage_of(tensor) for tensor in (*arguments.tensors, *inputs.buffers)}
        self._held = [tensor for tensor in after.tensors.values() if _private.has_plain_memory(tensor)]
        held = {storage_of(tensor) for tensor in self._held}
        # Tensors that the call reached by ways that State does not follow.
        self._unheld = [ref for storage, ref in capture.hazards.outside.items() if storage not in passed | held]
        self._addresses = self._current_addresses()
        self._outside = held | (capture.hazards.outside.keys() - passed)
        self._needs_no_gradient = torch.is_grad_enabled()
        self._scalars, self._same_tensors = (arguments.structure, arguments.values), _guard_of(arguments.tensors)

    def _current_addresses(self) -> list[int]:
        addresses = list(map(Tensor.data_ptr, self._held))
        return addresses + [-1 if (tensor := ref()) is None else tensor.data_ptr() for ref in self._unheld]

    @property
    def outlived_a_tensor(self) -> bool:
        return -1 in self._addresses

    def is_current(self) -> bool:
        """Whether the call would still launch what was captured."""
        if not (self._same_switches() and self._same_python_state() and self._current_addresses() == self._addresses):
            return False
        return not (self._needs_no_gradient and any(tensor.requires_grad for tensor in self._held))

    def repeats(self, arguments: Arguments) -> bool:
        """A quick test that a call is just like the captured one, and that no mode is watching it."""
        if _private.count_function_modes() or _private.count_dispatch_modes():
            return False
        tensors = arguments.tensors
        return (
            (arguments.structure, arguments.values) == self._scalars
            and self._same_tensors(*tensors)
            and all(map(operator.is_, arguments.objects, self._objects))
            and self.finds_in_place(tensors)
            and not (torch.cuda.is_current_stream_capturing() or self.would_miss_a_write(tensors))
            and self.is_current()
        )

    def finds_in_place(self, tensors: Sequence[Tensor]) -> bool:
        return [tensors[place].data_ptr() for place in self.inputs.pinned] == self.inputs.addresses

    def would_miss_a_write(self, tensors: Sequence[Tensor]) -> bool:
        return shares_memory(tensors, self.inputs.copied, self._outside)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        device, inputs = devices[self._index], self.inputs
        with device.lock:
            device.follow_last_replay(self._index)
            if inputs.copied:
                _private.copy_all(inputs.buffers, [tensors[place] for place in inputs.copied])
            self._graph.raw.replay()
            self.replays += 1
            inputs.write_back(tensors)
            return self._outputs.make(tensors)


def _guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """It passes nothing where it could not see a change of inference mode, of autocast's dtype or of aliasing."""
    if not tensors or len(set(map(id, tensors))) < len(tensors) or _private.any_autocast_enabled():
        return lambda *_: False
    return _private.tensor_guard(tensors)


def shares_memory(tensors: Sequence[Tensor], copied: Sequence[int], outside: Any) -> bool:
    """Whether an argument that is to be copied has another name, through which the call might write to it."""
    if not copied:
        return False
    storages = {id(tensor): storage_of(tensor) for tensor in tensors}
    everyone = list(storages.values())
    return any(own in outside or everyone.count(own) > 1 for own in (storages[id(tensors[place])] for place in copied))
