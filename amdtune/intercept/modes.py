"""The two modes: recognise a call, hand it to the lookup, and pass everything else on."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from amdtune import _private
from amdtune._private import aten
from amdtune.intercept import layout, subclasses
from amdtune.intercept.callers import drops_other_results
from amdtune.intercept.recognise import OTHER_RESULTS, can_be_guarded
from amdtune.intercept.resolve import resolve
from amdtune.intercept.stay import CURRENT, Stay, first_open
from amdtune.ops import SPELLINGS, Spelling
from amdtune.ops.base import SPELLINGS_BY_ID
from amdtune.ops.conv import CONVS
from amdtune.ops.conv_backward import INPUT_GRADIENT, WEIGHT_GRADIENT
from amdtune.ops.einsum import contraction
from amdtune.ops.training import STEPS, Step
from amdtune.tuning.idle import PROGRAM

_NO_KWARGS: dict[str, Any] = {}
_BETWEEN_LOOKS = 255  # calls, as a mask
_current_stay = CURRENT.get
_spelling_of = SPELLINGS.get

# A Python function that hands itself to a mode runs with that mode off, which would hide the ops inside it.
_MULTI_HEAD_ATTENTION = F.multi_head_attention_forward
_multi_head_attention = _private.ignoring_overrides(_MULTI_HEAD_ATTENTION)
_EINSUM, _BMM = torch.einsum, torch.bmm


def route_call(stay: Stay, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return stay.routes.servers.get(spelling, resolve)(stay, spelling, func, args, kwargs)


class FunctionMode(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_dynamo_compiling():
            self.calls += 1
            if not (self.calls & _BETWEEN_LOOKS and PROGRAM.is_active):
                _look_around(_current_stay())
            spelling = _spelling_of(func)
            if spelling is not None:
                stay = _current_stay()
                if stay is not None and stay.closed:
                    stay = first_open(stay)
                if stay is not None and stay.kind == "function":  # `route_call`, without its Python frame
                    serve = stay.routes.servers.get(spelling, resolve)
                    return serve(stay, spelling, func, args, kwargs or _NO_KWARGS)
            elif func is _MULTI_HEAD_ATTENTION and all(kind is torch.Tensor for kind in types):
                with self:
                    return _multi_head_attention(*args, **kwargs)
            elif func is _EINSUM and (out := _einsum(first_open(_current_stay()), *args)) is not None:
                return out
            try:
                return func(*args, **kwargs) if kwargs else func(*args)
            except RuntimeError:
                if not _is_view_of_our_layout(func, _current_stay()):
                    raise
            return layout.view_anyway(func, args, kwargs or _NO_KWARGS)
        return func(*args, **kwargs) if kwargs else func(*args)


def _einsum(stay: Stay | None, equation: Any, *operands: Any) -> torch.Tensor | None:
    """None if it is left to stock."""
    if stay is None or stay.kind != "function" or not stay.policy.covers("matmul"):
        return None
    if len(operands) == 1 and type(operands[0]) in (list, tuple):
        operands = tuple(operands[0])
    with _private.without_function_modes():
        if type(equation) is not str or not can_be_guarded(operands, operands):
            return None
        plan = contraction(equation, *[operand.shape for operand in operands])
    if plan is None:
        return None
    matrices = plan.left.of(operands), plan.right.of(operands)
    return plan.result(route_call(stay, SPELLINGS[_BMM], _BMM, matrices, _NO_KWARGS))


def _look_around(stay: Stay | None) -> None:
    if not PROGRAM.is_active:
        PROGRAM.returns()
    if stay and not stay.closed:
        stay.is_in_whole_call()


def _is_view_of_our_layout(func: Any, stay: Stay | None) -> bool:
    return stay is not None and func in layout.VIEWS and any(each.policy.keep_strides is False for each in stay.chain())


# Inference mode hands a dispatch mode these whole, and other grad modes in pieces. Taking them apart gives one key.
_COMPOSITES = {id(op.default) for op in (aten.linear, aten.matmul, aten.linalg_matmul, aten.einsum, aten.tensordot)}
_CONV_BACKWARD, _EMPTY = aten.convolution_backward.default, aten.empty.memory_format


@functools.cache
def _exposed(spelling: Spelling) -> Spelling:
    return dataclasses.replace(spelling, stock_only=OTHER_RESULTS)


class DispatchMode(_private.QuietDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self._thread = threading.get_ident()
        # Autograd's threads get this mode but not the context variable. They follow the thread that called backward.
        self.stay: Stay | None = None

    def current_stay(self) -> Stay | None:
        stay = _current_stay()
        if threading.get_ident() == self._thread:
            self.stay = stay
        return first_open(stay or self.stay)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        stay = self.current_stay()
        if not (self.calls & _BETWEEN_LOOKS and PROGRAM.is_active):
            _look_around(stay)
        # A tensor subclass has had its turn above the dispatcher. Here it would wrap the results a second time.
        with _private.without_function_modes():
            try:
                return self._run(stay, func, types, args, kwargs or _NO_KWARGS)
            except RuntimeError:
                if not _is_view_of_our_layout(func, stay):
                    raise
            return layout.view_anyway(func, args, _NO_KWARGS)

    def _run(self, stay: Stay | None, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _EMPTY and _private.is_causal_bias_code(sys._getframe(2)):
            return _private.as_causal_bias(func(*args, **kwargs))  # under a mode, torch cannot make one of a tensor
        if stay is None or stay.kind != "dispatch":
            return func(*args, **kwargs)
        if types:
            spelling = SPELLINGS_BY_ID.get(id(func))
            return subclasses.run(stay, spelling, func, args, kwargs, resolve) if spelling else func(*args, **kwargs)
        if id(func) in _COMPOSITES and all(_private.has_plain_memory(a) for a in args if isinstance(a, torch.Tensor)):
            with self:
                return _private.decompose(func, *args, **kwargs)
        if (bind := STEPS.get(id(func))) and (step := bind(*args, **kwargs)):
            return _training_step(stay, step, functools.partial(func, *args, **kwargs))
        spelling = SPELLINGS_BY_ID.get(id(func))
        if spelling is None:
            return _conv_backward(stay, *args) if func is _CONV_BACKWARD else func(*args, **kwargs)
        if spelling.inside is None:
            return route_call(stay, spelling, func, args, kwargs)
        if not drops_other_results(sys._getframe(1).f_back, spelling.inside, func):
            spelling = _exposed(spelling)
        out = route_call(stay, spelling, func, args, kwargs)
        return out if isinstance(out, tuple) else _with_blanks(out, func)


def _conv_backward(stay: Stay, *args: Any) -> Any:
    """Each gradient is an op of its own, with its own winner."""
    grad, x, weight, _, stride, padding, dilation, transposed, output_padding, groups, wanted = args
    halves = INPUT_GRADIENT, WEIGHT_GRADIENT
    if not x.numel() or not any(stay.policy.covers(op.name) for op in halves):
        return _CONV_BACKWARD(*args)
    geometry = stride, padding, dilation, groups
    calls = [(op.stock, (grad, x, weight, *geometry)) for op in halves]
    if transposed:  # its gradients are a plain convolution of `grad`, and the weight's gradient of that one
        if any(more >= step for more, step in zip(output_padding, stride, strict=False)):
            return _CONV_BACKWARD(*args)
        forward = CONVS[x.ndim - 2].stock
        calls = [(forward, (grad, weight, None, *geometry)), (WEIGHT_GRADIENT.stock, (x, grad, weight, *geometry))]
    gradients = [
        route_call(stay, SPELLINGS[func], func, op_args, _NO_KWARGS) if needed else None
        for (func, op_args), needed in zip(calls, wanted, strict=False)
    ]
    return *gradients, grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None


def _training_step(stay: Stay, step: Step, stock: Callable[[], Any]) -> tuple[Any, ...]:
    """Stock's operator runs as it was called, and its results come back in a list. A winner's must be unpacked."""
    kwargs = {"obstacle": step.obstacle} if step.obstacle else _NO_KWARGS
    out = route_call(stay, SPELLINGS[step.op.stock], lambda *_, **__: list(stock()), step.args, kwargs)
    return tuple(out if isinstance(out, list) else step.unpack(out) or stock())


def _with_blanks(out: torch.Tensor, func: Any) -> tuple[Any, ...]:
    others = _private.schema_of(func).returns[1:]
    return out, *(None if str(result.type) == "Tensor" else 0 for result in others)


_private.hide_from_dynamo(FunctionMode.__torch_function__)
_private.hide_from_dynamo(DispatchMode.__torch_dispatch__)
