"""From a call of torch's to a described call of an op."""

import numbers
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.cache import Place, place_of
from amdtune.intercept import switch
from amdtune.ops import Args, Bound, Call, Spelling, autocast, describe, family_of, obstacle_to
from amdtune.ops.base import switches_of
from amdtune.ops.in_place import InPlace
from amdtune.policy import Kind, Policy

FORWARD_GRADIENTS = "forward-mode gradients are on"
OTHER_RESULTS = "the caller may use this operator's other results"

_PLAIN = (Tensor, torch.nn.Parameter)
_COMPARABLE = (type(None), numbers.Number, str, torch.dtype)


class Recognised(NamedTuple):
    spelling: Spelling
    tensors: Sequence[Tensor]  # as the user passed them
    call: Call
    args: Args  # the op's, after autocast
    cast: torch.dtype | None  # what autocast makes of them
    switches: list[Callable[[], Any]]  # readers of all else that the call depends on
    place: Place | str  # in the results; or why the call is left to stock


def can_be_guarded(values: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether a later call with arguments that look like these is the same call."""
    if switch.is_off() or _private.is_being_traced() or not tensors:
        return False
    if not all(type(t) in _PLAIN and _private.has_plain_memory(t) and t.device == tensors[0].device for t in tensors):
        return False
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else [value]))
    others = [item for item in items if not isinstance(item, _COMPARABLE)]
    return list(map(id, others)) == list(map(id, tensors))  # not with a symbolic size, or a tensor inside a tuple


def bind(spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> Bound:
    """For those who take a call for a pure function, as compiled code does."""
    bound = bind_any(spelling, args, kwargs)
    return bound._replace(obstacle="it changes its arguments") if isinstance(bound.op, InPlace) else bound


def bind_any(spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> Bound:
    bound = spelling.bind(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    return bound if kwargs.get("out") is None else bound._replace(obstacle="it writes into `out`")


def recognise(
    spelling: Spelling, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor], policy: Policy, kind: Kind | None
) -> Recognised | None:
    """None for a call that is no op of ours, or none of this policy's."""
    with _private.without_function_modes():
        try:
            op, op_args, obstacle = bind_any(spelling, args, kwargs)
        except (AttributeError, IndexError, TypeError, ValueError):
            return None
        plain = all(arg is None or isinstance(arg, (Tensor, int, float, str, tuple, torch.dtype)) for arg in op_args)
        if not (plain and isinstance(op_args[0], Tensor) and policy.covers(op.name)):
            return None
        device, has_gradients = tensors[0].device, any(tensor.requires_grad for tensor in tensors)
    needs_gradient = has_gradients and torch.is_grad_enabled()
    needs_more = spelling.inside is not None and (needs_gradient or spelling.stock_only is not None)
    cast = autocast.autocast_dtype(op, device.type)
    with _private.unobserved():
        op_args = autocast.cast(op_args, cast)
        call = describe(op, op_args, policy.keep_strides is not False, needs_more and op.statistics is not None)
        switches = [each.peek for each in switches_of(op, device.type, op_args[0].dtype) if each.peek]
    if cast is not None:
        switches.append(_autocast_reader(device.type))
    if has_gradients:
        switches.append(torch.is_grad_enabled)
    switches.append(_private.count_dispatch_modes)

    if spelling.inside and kind != "dispatch":
        obstacle = OTHER_RESULTS
    elif op.autocast == "varies" and torch.is_autocast_enabled(device.type):
        obstacle = "autocast is on, and its rule for this op varies"
    elif _private.forward_ad_level() >= 0:
        obstacle = FORWARD_GRADIENTS
    elif needs_gradient and not call.statistics and kind == "function":
        obstacle = 'it needs a gradient: use torch.inference_mode(), or intercept="dispatch" for training'
    elif needs_gradient and not call.statistics and spelling.inside:
        obstacle = "backward needs more than its result"
    try:
        place = obstacle or obstacle_to(call) or place_of(call, device)
        if not isinstance(place, str):
            family_of(call)
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        place = "stock is likely to reject these arguments"
    return Recognised(spelling, tensors, call, op_args, cast, switches, place)


@cache
def _autocast_reader(device_type: str) -> Callable[[], torch.dtype]:
    """The same object each time, so that its routes share a pattern."""
    return partial(torch.get_autocast_dtype, device_type)
