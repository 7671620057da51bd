"""torch.compile's checks in C++, several times cheaper than reading attributes from Python."""

import gc
import itertools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that tensors equal these in type, dtype, device, sizes, strides and `requires_grad`.

    It compares dispatch keys too, the thread's included. That tells apart sparse, negated and wrapped tensors,
    autocast, inference mode and torch.jit's tracing. It overlooks the dispatch modes that torch.compile ignores.
    """
    if len(set(map(id, tensors))) < len(tensors):  # one guard rejects a tensor that it is given twice
        guards = [tensor_guard([tensor]) for tensor in tensors]
        return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))
    guard = _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
    return guard.check  # type: ignore[no-any-return]


def address_guard(tensors: Sequence[Tensor]) -> Callable[[list[Tensor]], bool]:
    """A test that tensors begin where these do."""
    addresses, places = list(map(Tensor.data_ptr, tensors)), list(range(len(tensors)))
    if are_at := getattr(_C, "_tensors_data_ptrs_at_indices_equal", None):  # builds for GPUs have it
        return lambda others: are_at(others, addresses, places)
    return lambda others: list(map(Tensor.data_ptr, others)) == addresses


def global_state_guard() -> Callable[[], bool]:
    """A test that grad mode, deterministic mode and the reduced-precision GEMM flags are as they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check  # type: ignore[no-any-return]


dict_version: Callable[[Any], int] = _C._dynamo.guards.dict_version  # no two dicts, nor two states of one, share it


_probe: dict[int, int] = {}
_probes, _probing = itertools.count(), threading.Lock()


def _count_dict_changes() -> int:
    """Versions come from one counter. From Python 3.12, it counts only for the dicts that were asked about."""
    with _probing:
        _probe[0] = probes = next(_probes)
        return dict_version(_probe) - probes


def _versions_share_a_counter() -> bool:
    other: dict[int, int] = {}
    dict_version(other)
    _count_dict_changes()
    before, other[0] = _count_dict_changes(), 0
    return _count_dict_changes() != before


# Its answer is the same twice only if no dict whose version was asked for has changed in between. None is no answer.
count_dict_changes: Callable[[], int | None] = (
    _count_dict_changes if sys.version_info >= (3, 12) and _versions_share_a_counter() else lambda: None
)


def may_fill_unseen(holder: dict[Any, Any]) -> bool:
    """From Python 3.12, an `update` that copies a whole dict into an empty one leaves the version as it is.

    An OrderedDict takes the items one by one.
    """
    return sys.version_info >= (3, 12) and not dict.__len__(holder) and not issubclass(type(holder), OrderedDict)


def class_dict(kind: type) -> dict[str, Any]:
    """The dict behind the read-only view of a class's members. Only a dict has a version."""
    return gc.get_referents(vars(kind))[0]  # type: ignore[no-any-return]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep torch.compile from compiling this function as a frame of its own, without importing dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
