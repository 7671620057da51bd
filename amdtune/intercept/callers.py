"""Whether the code that reached an operator can see all its results.

A candidate has no mean or log-sum-exp to return. The public function drops those, but ring attention, which calls the
operator itself, needs them. Both look the same to a dispatch mode, so this looks at what the calling code can reach.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F

from amdtune import _private

_DEEPEST = 3  # steps from a variable to a function, as in `torch.nn.functional.layer_norm`
_MOST_ITEMS = 64  # of a container

_known: weakref.WeakKeyDictionary[CodeType, dict[tuple[str, int], bool]] = weakref.WeakKeyDictionary()


def drops_other_results(caller: FrameType | None, public_name: str, operator: Any) -> bool:
    if caller is None:
        return False
    if _private.is_causal_bias_code(caller.f_back):  # behind the operator's own `__call__`
        return True
    known, key = _known.setdefault(caller.f_code, {}), (caller.f_code.co_filename, id(operator))
    if key not in known:
        reachable = set(map(id, _reachable(caller)))
        publics = {id(vars(space)[public_name]) for space in (torch, F) if public_name in vars(space)}
        own = getattr(torch, operator.overloadpacket.__name__, operator)
        known[key] = bool(publics & reachable) and id(own) not in reachable
    return known[key]


def _reachable(frame: FrameType) -> Iterator[Any]:
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    for _ in range(_DEEPEST):
        yield from values
        values = list({id(inner): inner for value in values for inner in _inside(value, names)}.values())
    yield from values


def _inside(value: Any, names: Iterable[str]) -> Iterable[Any]:
    """Without running any of the value's own code."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return list(value.values() if kind is dict else value)[:_MOST_ITEMS]
    if kind in (functools.partial, staticmethod):
        return [value.func if kind is functools.partial else value.__func__]
    if value is None or issubclass(kind, torch.Tensor):
        return ()
    return (inspect.getattr_static(value, name, None) for name in names)
