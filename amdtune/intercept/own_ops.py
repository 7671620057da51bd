"""The way into the lookup for amdtune's own functions, which are no operators of torch's."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from amdtune import _private
from amdtune.intercept.modes import DispatchMode, FunctionMode, route_call
from amdtune.ops import SPELLINGS, Op

_PLAIN = (Tensor, torch.nn.Parameter)


def call(op: Op, *args: Any) -> Tensor:
    """Run an op whose `stock` function is one of its spellings. Other modes and subclasses see plain PyTorch."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if is_dynamo_compiling() or type(args[0]) is not Tensor or any(type(each) not in _PLAIN for each in tensors):
        return op.stock(*args)
    if has_torch_function(tensors) and [type(mode) for mode in _private.function_modes()[-1:]] == [FunctionMode]:
        return handle_torch_function(op.stock, tensors, *args)
    modes = _private.dispatch_modes()
    if len(modes) == 1 and type(modes[0]) is DispatchMode and not _needs_gradient(tensors):
        stay = modes[0].current_stay()
        if stay is not None and stay.kind == "dispatch":
            _private.set_dispatch_modes([])
            try:
                return cast(Tensor, route_call(stay, SPELLINGS[op.stock], op.stock, args, {}))
            finally:
                _private.set_dispatch_modes(modes)
    return op.stock(*args)


def _needs_gradient(tensors: list[Tensor]) -> bool:
    """Autograd then differentiates the ops of `stock`, each of which is tuned as any other."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
