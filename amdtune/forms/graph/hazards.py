"""Noticing what a graph cannot hold, just before it happens.

A capture that runs into a host sync is ruined, and the call would have to run again. One that is ended in time can
be replayed as far as it got, and the call goes on eagerly.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amdtune import _private
from amdtune._private import aten
from amdtune.ops import SPELLINGS

_FROM_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_BY_MASK = {aten.index, aten.index_put, aten.index_put_}
_COPIES = {aten.copy_, aten._to_copy}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for item in items for tensor in _tensors_in(item)]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Hazards(TorchFunctionMode):
    """Calls `stop` with a reason at the first hazard. Until then, it notes the tensors that come from outside."""

    def __init__(self, device: torch.device, stop: Callable[[str], None]) -> None:
        self.device, self._stop = device, stop
        self.stopped = False
        self.outside: dict[int, weakref.ref[Tensor]] = {}  # by storage
        self._made_here: set[int] = set()
        self._operators = _Operators(self)

    def stop(self, reason: str) -> None:
        if not self.stopped:
            self.stopped = True
            self._stop(reason)

    def is_constant(self, tensor: Tensor) -> bool:
        """A number that the call itself made on the CPU, which a kernel takes by value."""
        return tensor.ndim == 0 and storage_of(tensor) in self._made_here

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """No mode sees `torch.cuda.synchronize()`, but a profile function does."""
        unused = sys.getprofile() is None
        if unused:
            sys.setprofile(self._on_call)
        try:
            with self:
                yield
        finally:
            if unused:
                sys.setprofile(None)
            del self._stop  # it holds the graph, which must not wait for the garbage collector

    def _on_call(self, frame: Any, event: str, function: Any) -> None:
        waits = event == "c_call" and function.__name__ in _private.SYNCHRONISING_BUILTINS
        if waits and frame.f_globals.get("__name__", "").startswith("torch."):
            self.stop("it waits for the GPU")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.stopped:
            with _private.without_function_modes():
                self._inspect(func, args, kwargs)
        # A dispatch mode would keep winners from running, and a tunable op has no hazard inside.
        inner_ops_are_safe = self.stopped or func in SPELLINGS or func is F.multi_head_attention_forward
        with contextlib.nullcontext() if inner_ops_are_safe else self._operators:
            result = func(*args, **kwargs)
        if not self.stopped:
            with _private.without_function_modes():
                made = (storage_of(tensor) for tensor in _tensors_in(result) if _private.has_plain_memory(tensor))
                self._made_here.update(storage for storage in made if storage not in self.outside)
        return result

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in _tensors_in((args, kwargs)):
            if type(tensor) not in (Tensor, torch.nn.Parameter) or not _private.has_plain_memory(tensor):
                return self.stop("it uses a tensor subclass, or a sparse or nested tensor")
            if tensor.requires_grad and torch.is_grad_enabled():
                return self.stop("it needs gradients")
            if func in SPELLINGS and tensor.device != self.device:
                return self.stop("it computes on the CPU or on another device")
            if storage_of(tensor) not in self._made_here:
                self.outside.setdefault(storage_of(tensor), weakref.ref(_private.base_of(tensor)))
        if func in _FROM_HOST_DATA and args and not isinstance(args[-1 if func is Tensor.new_tensor else 0], Tensor):
            default = args[0].device if func is Tensor.new_tensor else torch.get_default_device()
            if torch.device(default if kwargs.get("device") is None else kwargs["device"]).type != "cpu":
                self.stop("it copies Python data to the GPU")
        elif func in (Tensor.tolist, Tensor.numpy) and not self.is_constant(args[0]):
            self.stop("it waits for the GPU, to read a tensor's values")
        elif func in _INDEXING and any(isinstance(i, list) for i in (args[1] if type(args[1]) is tuple else args[1:2])):
            self.stop("it indexes with a Python list, which is copied to the GPU")
        return None


class _Operators(_private.QuietDispatchMode):
    def __init__(self, hazards: Hazards) -> None:
        super().__init__()
        self._hazards = hazards

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._hazards.stopped:
            if not hasattr(func, "overloadpacket"):
                self._hazards.stop("it uses a higher-order operator")
            elif _private.is_composite(func):
                with self:
                    return _private.decompose(func, *args, **kwargs)
            else:
                with _private.without_function_modes():
                    reason = self._hazard_in(func, args, kwargs)
                if reason:
                    self._hazards.stop(reason)
        return func(*args, **kwargs)

    def _hazard_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        device, tensors, packet = self._hazards.device, _tensors_in((args, kwargs)), func.overloadpacket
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
            by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1]))
            fills = packet is not aten.index and len(args[1]) == 1 and any(args[2] is each for each in elsewhere)
            return "it waits for the GPU, to index by a mask" if by_mask and not fills else None
        if _READS_VALUES.intersection(func.tags) and kwargs.get("output_size") is None:
            return f"it waits for the GPU, to read a tensor's values ({packet.__name__})"
        return None


_private.hide_from_dynamo(Hazards.__torch_function__)
_private.hide_from_dynamo(_Operators.__torch_dispatch__)
