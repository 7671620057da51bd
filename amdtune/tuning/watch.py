"""A watch on a candidate's first run, for what its result would not show."""

import math
from typing import Any

import torch

from amdtune import _private
from amdtune._private import aten
from amdtune.tuning.conform import WrongResult
from amdtune.tuning.memory import Peak

_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class Watch(_private.QuietDispatchMode):
    """Fills fresh tensors with NaN, so that unwritten elements show, and stops a draw from torch's generator."""

    def __init__(self, peak: Peak | None = None) -> None:
        """`peak` is read before each operator, when all that the candidate has let go of is free."""
        super().__init__()
        self._peak = peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        seeded = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if seeded and kwargs.get("generator") is None and not _draws_nothing(func, args):
            raise WrongResult("it draws random numbers")
        if self._peak:
            self._peak.read()
        out = func(*args, **kwargs)
        if getattr(func, "overloadpacket", None) in _ALLOCATORS and out.is_floating_point():
            out.fill_(math.nan)
        return out


def _draws_nothing(func: Any, args: Any) -> bool:
    """Attention and dropout are tagged as random whatever their probability."""
    named = {parameter.name: value for parameter, value in zip(_private.schema_of(func).arguments, args, strict=False)}
    if "attention" in func.__name__:
        return not named.get("dropout_p")
    return "dropout" in func.__name__ and not (named.get("p") and named.get("train"))


_private.hide_from_dynamo(Watch.__torch_dispatch__)
