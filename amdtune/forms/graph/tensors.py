"""Tensors as a graph sees them: pieces of memory."""

from typing import Any

import torch
from torch import Tensor, nn

from amdtune import _private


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
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]
