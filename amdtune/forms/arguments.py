"""The signatures of a whole call."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from amdtune import _private

_FLAGS = (type(None), bool, torch.dtype, torch.device)
_VALUES = (int, float, str, bytes, complex)
_DEEPEST = 8

_module_sizes: dict[int, int] = {}


class Arguments:
    """A call's arguments, with their containers opened."""

    __slots__ = ("args", "kwargs", "objects", "structure", "tensors", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # all that is neither a tensor, a plain value nor a container of them
        self.values: list[Any] = []  # numbers and text, which may differ from call to call at no cost
        self.structure: list[Any] = [torch.is_grad_enabled(), _private.any_autocast_enabled(), *kwargs]
        self._add(args, 0)
        if kwargs:
            self._add(kwargs.values(), 0)

    def _add(self, items: Any, depth: int) -> None:
        structure = self.structure
        for item in items:
            kind = type(item)
            if isinstance(item, Tensor):
                self.tensors.append(item)
                structure.append(item.dtype)
            elif isinstance(item, nn.Module):  # by name, as a decorated class is slow to hash and compare
                self.objects.append(item)
                structure.append((kind.__qualname__, item.training, _size_of(item)))
            elif kind in _FLAGS:
                structure.append(item)
            elif kind in _VALUES:
                self.values.append(item)
                structure.append(kind)
            elif depth < _DEEPEST and (isinstance(item, tuple) or kind in _private.tree_nodes):
                named = isinstance(item, dict)
                inner = item.values() if named else item if kind is list or isinstance(item, tuple) else None
                if inner is None:  # beside its children, it may have plain fields
                    children, context = _private.tree_nodes[kind].flatten_fn(item)
                    inner = [*children, context]
                structure.append((kind, *item) if named else (kind, len(inner)))
                self._add(inner, depth + 1)
            else:
                self.objects.append(item)
                structure.append(kind)

    def signature(self) -> Hashable:
        return (*self.structure, *[(None if t.is_nested else t.shape, t.is_cuda) for t in self.tensors])

    def shapes(self) -> str:
        return ", ".join("nested" if t.is_nested else "x".join(map(str, t.shape)) or "()" for t in self.tensors)

    def family(self) -> Hashable:
        """One for all sizes."""
        return (*self.structure, *[t.is_cuda for t in self.tensors])

    def coarse_signature(self) -> Hashable:
        """One for all sizes between two powers of two."""
        shapes = [() if t.is_nested else tuple(f"<{1 << n.bit_length()}" for n in t.shape) for t in self.tensors]
        return (*self.structure, *[(shape, t.is_cuda) for shape, t in zip(shapes, self.tensors, strict=True)])


def _size_of(module: nn.Module) -> int:
    """Tells a large model from a small one of the same class."""
    if (size := _module_sizes.get(id(module))) is None:
        weights = (parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
        weakref.finalize(module, _module_sizes.pop, id(module), None)
        size = _module_sizes[id(module)] = sum(weight.numel() * weight.element_size() for weight in weights)
    return size


def as_text(part: Any) -> str:
    """A signature in words that are the same in every process."""
    if isinstance(part, tuple):
        return "(" + ",".join(map(as_text, part)) + ")"
    return part.__qualname__ if isinstance(part, type) else str(part).removeprefix("torch.")
