"""What an eager call does with memory, which has to be known before it is captured."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from amdtune import _private
from amdtune.forms.graph.tensors import is_plain, storage_of, tensors_in


class Footprint(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor] = ()) -> None:
        self.peak = 0  # bytes of the tensors that the call made, without the ops' own workspaces
        self.other_names: set[int] = set()  # storages that it reached by other ways than its arguments
        self._derived = weakref.WeakValueDictionary({id(tensor): tensor for tensor in arguments})
        self._bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        with _private.without_function_modes():
            self._note(tensors_in((args, kwargs)), tensors_in(result))
        return result

    def _note(self, operands: list[Tensor], results: list[Tensor]) -> None:
        storages = {id(tensor): storage_of(tensor) for tensor in operands if is_plain(tensor)}
        self.other_names.update(storage for key, storage in storages.items() if key not in self._derived)
        self._derived.update({id(tensor): tensor for tensor in results if id(tensor) not in storages})
        made = {storage_of(tensor): tensor.untyped_storage() for tensor in results if is_plain(tensor)}
        for storage in (made[address] for address in made.keys() - storages.values()):
            self._bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._bytes)

    def _free(self, size: int) -> None:
        self._bytes -= size


_private.hide_from_dynamo(Footprint.__torch_function__)
