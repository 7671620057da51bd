"""Tensors as a graph sees them: pieces of memory."""

from typing import Any

import torch
from torch import Tensor, nn

from amdtune import _private

_SCALARS = {type(None), bool, int, float, str, slice, torch.Size, torch.dtype, torch.device}


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and _private.has_plain_memory(tensor)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """What a graph has built in of a tensor. It never reads one that is not plain."""
    if not is_plain(tensor):
        return ()
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def as_dtype(memory: Tensor, dtype: torch.dtype) -> Tensor:
    return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)


def tensors_in(value: Any) -> list[Tensor]:
    """It runs for each op of a traced call, where every call of a function costs a look by the tracer."""
    found, pending = [], [value]
    for item in pending:
        kind = type(item)
        if kind is tuple or kind is list:
            pending += item
        elif kind in _SCALARS or (kind is dict and not item):
            continue
        elif kind is Tensor or isinstance(item, Tensor):
            found += [item]
        elif isinstance(item, (dict, list, tuple)):
            pending += item.values() if isinstance(item, dict) else item
    return found
