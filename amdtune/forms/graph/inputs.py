"""The tensors that a graph takes. One whose address never changed is read where it lies, and the rest are copied."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.graph.tensors import storage_of


class Inputs:
    def __init__(self, tensors: Sequence[Tensor], copied: Sequence[int]) -> None:
        self.copied, self.pinned = copied, [place for place in range(len(tensors)) if place not in copied]
        self._addresses = [tensors[place].data_ptr() for place in self.pinned]
        originals = {id(tensors[place]): tensors[place] for place in copied}
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor would not count its changes
            self._copies = {key: _copy(tensor) for key, tensor in originals.items()}
        self.buffers = [self._copies[id(tensors[place])] for place in copied]
        self._versions = list(map(_private.version_of, self.buffers))
        self._written: list[int] = []  # indices into `copied`

    def substituted(self, value: Any) -> Any:
        """The arguments of the call that is captured, or a list of them, with the copies in their places."""
        return _replaced(value, self._copies)

    def disguised(self, arguments: Arguments) -> Any:
        """Its args and kwargs, with views of the copies that compiled code cannot tell from the originals."""
        views = {}
        for place, buffer in zip(self.copied, self.buffers, strict=True):
            tensor = arguments.tensors[place]
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                view = buffer.new_empty(0).set_(buffer.untyped_storage(), 0, buffer.shape, buffer.stride())
                is_weight = isinstance(tensor, nn.Parameter)
                views[id(tensor)] = (nn.Parameter(view, False) if is_weight else view).requires_grad_(
                    tensor.requires_grad
                )
        return _replaced((arguments.args, arguments.kwargs), views)

    def are_in_place(self, tensors: Sequence[Tensor]) -> bool:
        return [tensors[place].data_ptr() for place in self.pinned] == self._addresses

    def fill(self, tensors: Sequence[Tensor]) -> None:
        if self.copied:
            _private.copy_all(self.buffers, [tensors[place] for place in self.copied])

    def find_writes(self, tensors: Sequence[Tensor]) -> None:
        """After the first run. A raw kernel changes values without counting."""
        for index, (place, buffer) in enumerate(zip(self.copied, self.buffers, strict=True)):
            if _private.version_of(buffer) != self._versions[index] or not _same_bits(buffer, tensors[place]):
                self._written.append(index)

    def write_back(self, tensors: Sequence[Tensor]) -> None:
        if written := self._written:
            _private.copy_all([tensors[self.copied[i]] for i in written], [self.buffers[i] for i in written])


def _replaced(value: Any, tensors: dict[int, Tensor]) -> Any:
    return _private.tree_map(lambda leaf: tensors.get(id(leaf), leaf), value) if tensors else value


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    """NaN is itself, and nothing large is allocated."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(a.element_size(), torch.int64)
    return torch.equal(a.unsqueeze(-1).view(bits), b.unsqueeze(-1).view(bits))


def can_copy(tensor: Tensor) -> bool:
    """Whether a copy would pass for it: no two elements share memory, and it has no attributes."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += stride * max(0, size - 1)
    return not (vars(tensor) or tensor.is_conj())


def shares_memory(tensors: Sequence[Tensor], copied: Sequence[int], outside: Container[int]) -> bool:
    """Whether an argument that is to be copied has another name, through which the call might write to it."""
    if not copied:
        return False
    storages = {id(tensor): storage_of(tensor) for tensor in tensors}
    everyone = list(storages.values())
    return any(own in outside or everyone.count(own) > 1 for own in (storages[id(tensors[place])] for place in copied))
