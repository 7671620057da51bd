"""Graph capture, and nested arguments."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

_C: Any = torch._C
_torch: Any = torch


tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map
tree_nodes: dict[type, Any] = _pytree.SUPPORTED_NODES
copy_all = _torch._foreach_copy_
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
SYNCHRONISING_BUILTINS = ("_cuda_synchronize", "_cuda_emptyCache", "synchronize", "query")


def is_composite(overload: Any) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd"))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def current_stream_handle(index: int) -> int:
    return _C._cuda_getCurrentRawStream(index)  # type: ignore[no-any-return]


def abandon_capture_pool(index: int, pool: Any) -> None:
    """After a capture that could not be ended, the allocator may still serve the stream from the graph's pool."""
    with contextlib.suppress(RuntimeError):  # some versions have stopped already
        _C._cuda_endAllocateToPool(index, pool)
