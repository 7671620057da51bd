"""Putting whatever the user holds in a scope, and finding that scope again."""

import functools
import inspect
from typing import Any, TypeVar, cast

from torch import nn

from amdtune.scope import objects, parts
from amdtune.scope.functions import SCOPE, Decorator, wrap

Target = TypeVar("Target")

# Pickles of 0.1.0 find these here.
call_in_scope, new_tuned_module = objects.call_in_scope, objects.new_tuned_module


def decorate(target: Target, scope: Decorator) -> Target:
    if isinstance(target, nn.Module):
        objects.decorate_module(target, scope)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = wrap(target.forward, scope)
        objects.decorate_other_entries(target, scope)
    elif isinstance(target, (staticmethod, classmethod)):
        return type(target)(wrap(target.__func__, scope))
    elif not isinstance(target, functools.partial) and (modules := parts.modules_held_by(target)):
        objects.decorate_holder(target, modules, scope)
    elif callable(target) and not isinstance(target, type):
        return cast(Target, wrap(target, scope))
    else:
        raise TypeError(
            "amdtune.tuned takes a callable, an nn.Module or its class, or an object that holds modules, "
            f"not {target!r}. A policy goes in keywords, as in tuned(backends=[...])."
        )
    return target


def scope_of(decorated: Any) -> object:
    name = decorated.__name__ if inspect.ismethod(decorated) else ""
    owner = decorated.__self__ if name == "forward" or parts.OTHER_ENTRIES.fullmatch(name) else None
    places = decorated, owner, getattr(decorated, "forward", None)
    if scope := next(filter(None, (getattr(place, SCOPE, None) for place in places)), None):
        return scope
    theirs = {vars(module).get(SCOPE) for module in parts.modules_held_by(decorated)} - {None}  # a list has none itself
    return theirs.pop() if len(theirs) == 1 else None
