"""How a module is called: `__call__` asks for `_compiled_call_impl`, and else runs `_call_impl`.

Copies and pickles leave that attribute out, and torch.compile does not look at it.
"""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

_frames: Any = torch._C._dynamo.eval_frame
_autograd: Any = torch.autograd
_DIVERSION = "_compiled_call_impl"
_CALL = nn.Module._wrapped_call_impl.__code__


def divert_calls(owners: Iterable[nn.Module | type[nn.Module]], to: Callable[..., Any]) -> None:
    """A class's diversion gets the module as `self`. A module's own does not: see `Diversion`."""
    for owner in owners:
        if vars(owner).get(_DIVERSION) is None:
            (type if isinstance(owner, type) else object).__setattr__(owner, _DIVERSION, to)


def undivert_calls(owners: Iterable[nn.Module | type[nn.Module]], to: Callable[..., Any]) -> None:
    for owner in owners:
        if vars(owner).get(_DIVERSION) is to:
            (type if isinstance(owner, type) else object).__delattr__(owner, _DIVERSION)


def call_undiverted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def run_backward(*args: Any, **kwargs: Any) -> Any:
    """Where `Tensor.backward`, `autograd.backward` and `autograd.grad` all end."""
    return _autograd.graph._engine_run_backward(*args, **kwargs)


def divert_backward(to: Callable[..., Any]) -> None:
    if _autograd._engine_run_backward is _autograd.graph._engine_run_backward:
        _autograd._engine_run_backward = to


def undivert_backward(to: Callable[..., Any]) -> None:
    if _autograd._engine_run_backward is to:
        _autograd._engine_run_backward = _autograd.graph._engine_run_backward


class Diversion:
    """For modules' own attributes. One that was bound to a module would run it in place of its replicas."""

    def __init__(self, to: Callable[..., Any]) -> None:
        self._to = to

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]
        if _frames.get_eval_frame_callback() is not None:  # torch.compile is about to take the module's frames
            return module._call_impl(*args, **kwargs)
        return self._to(module, *args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # for a module that copies and pickles all its attributes


_frames.set_code_exec_strategy(
    Diversion.__call__.__code__, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
)


def outermost_module(within: int) -> nn.Module | None:
    """That is being called on this thread, below the frame that has this id."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame is not None and id(frame) != within:
        outermost, frame = frame if frame.f_code is _CALL else outermost, frame.f_back
    return outermost.f_locals["self"] if outermost else None
