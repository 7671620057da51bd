"""Autocast's casts, which a function mode sees undone."""

from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops.base import Args, Op


def autocast_dtype(op: Op, device_type: str) -> torch.dtype | None:
    """The dtype to which autocast, as it is set now, casts this op's arguments."""
    if op.autocast in (None, "varies") or not torch.is_autocast_enabled(device_type):
        return None
    if op.autocast == "lower":
        return torch.get_autocast_dtype(device_type)
    return torch.float32 if _private.has_autocast_rule(op.name, device_type) else None


def cast(args: Args, dtype: torch.dtype | None) -> Args:
    return args if dtype is None else tuple(_cast(arg, dtype) for arg in args)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype in (dtype, torch.float64):
        return value
    if value.is_cuda and value.requires_grad and dtype != torch.float32:
        # Autocast caches the casts of weights. An einsum that does nothing is the one way to that cache.
        value = torch.einsum("...", value)
    return value.to(dtype)
