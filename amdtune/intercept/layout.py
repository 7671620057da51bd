"""Code that was written for stock's strides, and meets a tensor in channels-last."""

from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune._private import aten

_METHODS = (Tensor.view, Tensor.view_as)
VIEWS = (*_METHODS, aten.view.default, aten.view_as.default)


def is_channels_last(tensor: Tensor) -> bool:
    if not (_private.has_plain_memory(tensor) and tensor.ndim in (4, 5)) or tensor.is_contiguous():
        return False
    return tensor.is_contiguous(memory_format=torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d)


def restride(tensor: Tensor) -> None:
    """Make this very tensor contiguous, so that a view of it is still a view."""
    with _private.without_function_modes(), torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().contiguous()


def view_anyway(view: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a `view` that has failed. It raises again if the layout was not the cause."""
    tensor, *rest = args
    if view in _METHODS and is_channels_last(tensor) and _private.base_of(tensor) is tensor:
        restride(tensor)
    return view(tensor.contiguous(), *rest, **kwargs)
