"""Torch's transformer modules have a fused way to run, which any function mode turns off.

With a mask or a nested tensor that changes the answer. Such calls are intercepted by the dispatch mode, which they
do not notice.
"""

from typing import Any

import torch
from torch import Tensor, nn

from amdtune.intercept.stay import CURRENT, first_open

MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def would_be_missed(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (isinstance(module, MODULES) and (stay := first_open(CURRENT.get())) and stay.kind == "function"):
        return False
    if module.training:
        return False
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    is_masked = len(tensors) > (3 if isinstance(module, nn.MultiheadAttention) else 1)
    if not (is_masked or any(tensor.is_nested for tensor in tensors)):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *module.parameters())):
        return False
    return any(isinstance(each, nn.MultiheadAttention) and each.batch_first for each in module.modules())
