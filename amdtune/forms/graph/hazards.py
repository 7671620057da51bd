"""Noticing what a graph cannot hold, just before it happens.

A capture that runs into a host sync is ruined, and the call would have to run again. One that is ended in time can
be replayed as far as it got, and the call goes on eagerly.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amdtune import _private
from amdtune._private import aten
from amdtune.forms.graph.gpu import Recording
from amdtune.forms.graph.reasons import TOO_LARGE
from amdtune.forms.graph.tensors import is_plain, storage_of, tensors_in
from amdtune.ops import SPELLINGS

_FROM_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_TO_HOST_DATA = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_BY_MASK = {aten.index, aten.index_put, aten.index_put_}
_COPIES = {aten.copy_, aten._to_copy}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Capture(Protocol):
    has_ended: bool
    recording: Recording

    def stop(self, reason: str) -> None: ...
    def count_allocation(self, size: int) -> None: ...


class Hazards(TorchFunctionMode):
    """Stops the capture at the first hazard. Until then, it notes the tensors that come from outside."""

    def __init__(self, capture: _Capture, device: torch.device) -> None:
        self.capture, self.device = capture, device
        self.outside: dict[int, Callable[[], Tensor | None]] = {}  # by storage
        self._made_here: set[int] = set()
        self._met: dict[int, Callable[[], Tensor | None]] = {}  # by id: plain tensors whose storage is in one of those

    def is_constant(self, tensor: Tensor) -> bool:
        """A number that the call itself made on the CPU, which a kernel takes by value."""
        return tensor.ndim == 0 and tensor.device != self.device and storage_of(tensor) in self._made_here

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture, kwargs = self.capture, kwargs or {}
        if not capture.has_ended:
            with _private.without_function_modes():
                reason = self._hazard_in(func, args, kwargs)
            if reason:
                capture.stop(reason)
        if not capture.has_ended:
            # A dispatch mode would keep winners from running, and a tunable op has no hazard inside.
            inner_ops_are_safe = func in SPELLINGS or func is F.multi_head_attention_forward
            try:
                with contextlib.nullcontext() if inner_ops_are_safe else _Operators(self):
                    result = func(*args, **kwargs)
            except torch.OutOfMemoryError:  # outside a capture, the allocator has more ways to find room
                if capture.has_ended:
                    raise
            else:
                self._note_made(result)
                return result
            capture.stop(TOO_LARGE)
        capture.recording.leave()
        return func(*args, **kwargs)

    def _note_made(self, result: Any) -> None:
        for tensor in tensors_in(result):
            with _private.without_function_modes():
                if not is_plain(tensor):
                    continue
                memory, self._met[id(tensor)] = tensor.untyped_storage(), weakref.ref(tensor)
            if (storage := memory.data_ptr()) not in self.outside and storage not in self._made_here:
                self._made_here.add(storage)
                self.capture.count_allocation(memory.nbytes())

    def _hazard_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        for tensor in tensors_in((args, kwargs)):
            if (key := id(tensor)) not in self._met or self._met[key]() is not tensor:
                if not is_plain(tensor):
                    return "it uses a tensor subclass, or a sparse or nested tensor"
                self._met[key] = weakref.ref(tensor)
                if (storage := storage_of(tensor)) not in self._made_here:
                    self.outside.setdefault(storage, weakref.ref(_private.base_of(tensor)))
            if tensor.requires_grad and torch.is_grad_enabled():
                return "it needs gradients"
            if func in SPELLINGS and tensor.device != self.device:
                return "it computes on the CPU or on another device"
        if not self.capture.recording.is_recording():
            return "it uses a stream that does not wait for the caller's"
        if kwargs.get("generator") is not None:
            return "it draws from a generator of its own"
        if func in _FROM_HOST_DATA and args and not isinstance(args[-1 if func is Tensor.new_tensor else 0], Tensor):
            default = args[0].device if func is Tensor.new_tensor else torch.get_default_device()
            if torch.device(default if kwargs.get("device") is None else kwargs["device"]).type != "cpu":
                return "it copies Python data to the GPU"
        elif func in _TO_HOST_DATA and not self.is_constant(args[0]):
            return "it waits for the GPU, to read a tensor's values"
        elif func in _INDEXING and any(isinstance(i, list) for i in (args[1] if type(args[1]) is tuple else args[1:2])):
            return "it indexes with a Python list, which is copied to the GPU"
        return None


class _Operators(_private.QuietDispatchMode):
    def __init__(self, hazards: Hazards) -> None:
        super().__init__()
        self._hazards = hazards

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._hazards.capture.has_ended:
            if not hasattr(func, "overloadpacket"):
                self._hazards.capture.stop("it uses a higher-order operator")
            elif _private.is_composite(func):
                with self:
                    return _private.decompose(func, *args, **kwargs)
            else:
                with _private.without_function_modes():
                    reason = self._hazard_in(func, args, kwargs)
                if reason:
                    self._hazards.capture.stop(reason)
        return func(*args, **kwargs)

    def _hazard_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        device, tensors, packet = self._hazards.device, tensors_in((args, kwargs)), func.overloadpacket
        if packet is aten.lift_fresh:
            return None
        target = kwargs.get("device") or (device if any(t.device == device for t in tensors) else torch.device("cpu"))
        elsewhere = [tensor for tensor in tensors if tensor.device != device]
        if not all(map(self._hazards.is_constant, elsewhere)):
            return "it computes on the CPU or on another device"
        if packet in _COPIES and len({target.type, *(tensor.device.type for tensor in tensors)}) > 1:
            return "it copies between the CPU and the GPU"
        if target.type != device.type:
            return "it draws random numbers on the CPU" if torch.Tag.nondeterministic_seeded in func.tags else None
        if packet in _BY_MASK:
            by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
            fills = packet is not aten.index and len(args[1]) == 1 and any(args[2] is each for each in elsewhere)
            return "it waits for the GPU, to index by a mask" if by_mask and not fills else None
        reads_values = _READS_VALUES.intersection(func.tags) or packet.__name__ in _private.SYNCHRONISING_OPERATORS
        if reads_values and kwargs.get("output_size") is None:
            return f"it waits for the GPU, to read a tensor's values ({packet.__name__})"
        return None


_private.hide_from_dynamo(Hazards.__torch_function__)
_private.hide_from_dynamo(_Operators.__torch_dispatch__)
