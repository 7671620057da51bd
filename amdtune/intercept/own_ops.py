"""The way into the lookup for amdtune's own functions, which are no operators of torch's."""

from typing import cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from amdtune import _private
from amdtune.intercept.modes import DispatchMode, FunctionMode, route_call
from amdtune.ops import SPELLINGS, Op


def call(op: Op, input: Tensor) -> Tensor:
    """Run an op whose `stock` function is one of its spellings. Other modes and subclasses see plain PyTorch."""
    if is_dynamo_compiling() or type(input) is not Tensor:
        return op.stock(input)
    if has_torch_function_unary(input) and [type(mode) for mode in _private.function_modes()[-1:]] == [FunctionMode]:
        return handle_torch_function(op.stock, (input,), input)
    modes = _private.dispatch_modes()
    if len(modes) == 1 and type(modes[0]) is DispatchMode and not input.requires_grad:
        stay = modes[0].current_stay()
        if stay is not None and stay.kind == "dispatch":
            _private.set_dispatch_modes([])
            try:
                return cast(Tensor, route_call(stay, SPELLINGS[op.stock], op.stock, (input,), {}))
            finally:
                _private.set_dispatch_modes(modes)
    return op.stock(input)
