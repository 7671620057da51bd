"""Calls with a tensor of a subclass, such as a quantised weight.

Such a tensor's memory may mean anything, so no candidate ever gets one. The subclass runs the call as it would, and the
calls on plain tensors that this leads to are tuned. ComfyUI's fp8 weights lead to a `scaled_mm` or a `linear`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.choice import Choice
from amdtune.intercept import switch
from amdtune.intercept.lookup import Server
from amdtune.intercept.recognise import bind_any
from amdtune.intercept.routes import Route
from amdtune.intercept.stay import Stay
from amdtune.ops import SPELLINGS, Call, Spelling, TensorSpec
from amdtune.ops.base import SPELLINGS_BY_ID
from amdtune.ops.lower_right import LOWER_RIGHT
from amdtune.ops.spec import DTYPES, describe_arg

ITS_OWN_KERNELS = "a tensor subclass runs it with kernels of its own"

_ATTENTION = torch.nn.functional.scaled_dot_product_attention


def _is_foreign(value: Any) -> bool:
    """Torch's own subclasses, such as fake and distributed tensors, have their own rules for modes."""
    return isinstance(value, Tensor) and type(value).__module__.partition(".")[0] != "torch"


def run(stay: Stay, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any], resolve: Server) -> Any:
    """A call that can have no route."""
    stock, values = functools.partial(func, *args, **kwargs), (*args, *kwargs.values())
    if switch.is_off() or _private.is_being_traced() or _private.count_dispatch_modes() or spelling.inside:
        return stock()

    def serve(spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return stay.routes.servers.get(spelling, resolve)(stay, spelling, func, args, kwargs)

    if func is _ATTENTION and any(map(_private.is_causal_bias, values)):
        return _with_causal_bias(serve, stock, spelling, args, kwargs)
    if not any(map(_is_foreign, values)):
        return stock()
    with (beneath := _Beneath(serve)):
        out = stock()
    if not beneath.met_an_op:
        with (
            contextlib.suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError),
            _private.unobserved(),
        ):
            _report(stay, spelling, args, kwargs)
    return out


class _Beneath(_private.QuietDispatchMode):
    def __init__(self, serve: Server) -> None:
        super().__init__()
        self._serve, self.met_an_op = serve, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            return NotImplemented  # torch then hands the call to the subclass, with this mode still on
        spelling = SPELLINGS_BY_ID.get(id(func))
        self.met_an_op |= spelling is not None
        with _private.without_function_modes():
            if spelling is None or spelling.inside or _private.schema_of(func).is_mutable:
                return func(*args, **kwargs or {})
            # A subclass that gets this far has had its say, and the operator will read its memory as any tensor's.
            args, kwargs = _private.map_only(_is_foreign, lambda t: Tensor.as_subclass(t, Tensor), (args, kwargs or {}))
            return self._serve(spelling, func, args, kwargs)


def _with_causal_bias(serve: Server, stock: Callable[[], Any], spelling: Spelling, args: Any, kwargs: Any) -> Any:
    """`causal_lower_right` and `causal_upper_left` give a mask that holds only its lengths."""
    try:
        query, key, value, bias, dropout_p, causal, scale, grouped = spelling.bind(*args, **kwargs).args
        with _private.without_function_modes():
            lengths = query.shape[-2], key.shape[-2]
        fits = lengths == (bias.seq_len_q, bias.seq_len_kv) and not causal
    except (AttributeError, IndexError, TypeError):
        fits = False
    if not fits or any(map(_is_foreign, (query, key, value))):
        return stock()
    if bias.variant.name == "LOWER_RIGHT" and lengths[0] != lengths[1]:
        op_args = query, key, value, None, dropout_p, True, scale, grouped
        return serve(SPELLINGS[LOWER_RIGHT.stock], LOWER_RIGHT.stock, op_args, {})
    options = {"scale": scale, "enable_gqa": grouped}
    return serve(spelling, _ATTENTION, (query, key, value, None, dropout_p, True), options)


def _report(stay: Stay, spelling: Spelling, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return TensorSpec.contiguous(value.shape, str(value.dtype).removeprefix("torch."))
        return tuple(value) if isinstance(value, list) else value

    route = _passed_on(spelling, args[0].device, *map(outline, args), **{k: outline(v) for k, v in kwargs.items()})
    if route.choice and stay.policy.covers(route.choice.call.op):
        stay.counts[route] += 1


@functools.lru_cache(maxsize=1024)
def _passed_on(spelling: Spelling, device: torch.device, /, *args: Any, **kwargs: Any) -> Route:
    """It is only counted, and never followed."""

    def blank(spec: TensorSpec) -> Tensor:
        return torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device="meta")

    op, op_args, _ = bind_any(spelling, *_private.map_only(TensorSpec, blank, (args, kwargs)))
    call = Call(op.name, device.type, tuple(map(describe_arg, op_args)))
    return Route(bool, 0, device, choice=Choice(call, ITS_OWN_KERNELS))


_private.hide_from_dynamo(_Beneath.__torch_dispatch__)
