"""What code can read of each kind of Python object, as steps of a walk."""

import contextlib
import functools
import gc
import inspect
import operator
import pickle
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.forms.graph import natives
from amdtune.forms.graph.code import is_library
from amdtune.forms.graph.facts import Fact, Node, Step
from amdtune.forms.graph.natives import is_a
from amdtune.forms.graph.tensors import layout_of
from amdtune.forms.graph.walk import ABSENT, Found, Walk

_MOST_BYTES = 2**22  # of one array, which is compared before each replay
_CLOSED = ("amdtune", "logging", "triton", *_private.OPERATOR_MODULES)  # their objects are only told apart
_MEMO = type(functools.cache(len))


def open_object(walk: Walk, found: Found) -> None:
    value, kind = found.value, type(found.value)
    is_closed = _package_is(kind, _CLOSED) and not is_a(value, partial)  # a decorated callable is a partial
    if is_a(value, ModuleType):
        if not is_library(value.__name__):
            walk.follow_attributes(walk.variables(vars(value)), f"{value.__name__}.")
    elif is_a(value, type):
        _open_class(walk, found)
    elif kind is FunctionType:
        is_ours = (value.__globals__.get("__name__") or "").startswith("amdtune.")  # the tracer skips our wrappers
        if is_ours:
            _open_function(walk, found)
        else:
            walk.once_known(id(value.__code__), partial(_open_function, walk, found))
        if any(name[:2] != "__" for name in vars(value)):
            _open_attributes(walk, found)
    elif kind in (MethodType, BuiltinFunctionType):
        walk.step(found, getattr, "__self__")
        walk.root(getattr(value, "__func__", None))
    elif not (is_closed or value is sys.modules or found.namespace):
        if not is_a(value, Tensor):
            walk.step(found, type)
        _open_attributes(walk, found)
        _open_contents(walk, found)


def _open_contents(walk: Walk, found: Found) -> None:
    value, kind = found.value, type(found.value)
    if is_a(value, dict):
        _open_dict(walk, found)
    elif kind in (list, tuple):
        open_sequence(walk, found)
    elif kind is set and all(is_a(each, type) or natives.is_value(each) for each in value):
        walk.step(found, operator.eq, frozenset(value))  # classes are in a set to be looked up, not to be read
    elif kind in (set, frozenset, deque):
        walk.step(found, tuple)
    elif kind in (CellType, ContextVar) or is_a(value, weakref.ref):
        walk.step(found, _content_of)
    elif kind is _MEMO:
        _open_memo(walk, found)
    elif is_a(value, random.Random) or _package_is(kind, ("numpy.random",)):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no state to save
            walk.must_not_change(found, pickle.dumps, "a random generator")
    elif kind is GeneratorType and inspect.getgeneratorstate(value) != inspect.GEN_SUSPENDED:
        walk.step(found, inspect.getgeneratorstate)  # a context manager that decorates a function has one
    elif is_a(value, Tensor):
        walk.must_not_change(found, layout_of, found.node.name)
        walk.once_known("grad", partial(walk.step, found, _gradient_of))
        if not value.is_inference():  # a copy of a weight may be kept for as long as that is unchanged
            walk.once_known(_private.VERSION, partial(walk.step, found, _private.version_of))
    elif is_a(value, (SimpleNamespace, threading.local)) or not natives.has_fields(kind):
        return
    elif natives.has_memory(value):
        _open_array(walk, found)
    elif what := natives.why_opaque(value):
        walk.obstacle = f"it reads {found.node.name}, which is {what} and cannot be checked"
    else:
        walk.step(found, gc.get_referents)


def open_sequence(walk: Walk, found: Found) -> None:
    walk.step(found, len)
    for index in range(len(found.value)):
        walk.step(found, operator.getitem, index)


def _open_dict(walk: Walk, found: Found) -> None:
    keys = _keys(found.value)
    if not natives.is_value(keys):
        walk.step(found, _items)
        return
    can_reorder = is_a(found.value, OrderedDict) and len(keys) > 1  # which leaves its version as it is
    walk.facts.append(Fact(Step(found.node, _keys), keys, found.node.name, versioned=not can_reorder))
    for key in keys:
        walk.follow(found, key)


def _open_array(walk: Walk, found: Found) -> None:
    with memoryview(found.value) as view:
        size, holds_objects = view.nbytes, view.format == "O"
    if size > _MOST_BYTES or holds_objects:
        walk.obstacle = f"it reads {found.node.name}, an array that is too costly to check"
    else:
        walk.step(found, natives.memory_of)


def _open_memo(walk: Walk, found: Found) -> None:
    """What `lru_cache` holds comes and goes. But a result that is an object may be changed by whoever gets it."""
    if not is_library(getattr(found.value, "__module__", None)):
        for part in gc.get_referents(found.value):
            for result in part.values() if type(part) is dict else [part]:
                walk.root(result, found.node.name)


def _open_function(walk: Walk, found: Found) -> None:
    function = found.value
    if not is_library(function.__globals__.get("__name__")):
        _open_attributes(walk, found)
        # A notebook reloads edited code by replacing `__code__`, which is slow to read.
        is_installed = "-packages" in function.__code__.co_filename
        for attribute in ("__defaults__", "__kwdefaults__", *([] if is_installed else ["__code__"])):
            if getattr(function, attribute):
                walk.step(found, getattr, attribute, name=function.__name__)
    cells = Node(function.__name__, step=Step(found.node, getattr, ("__closure__",)), depth=1)
    for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
        content = _content_of(cell)
        if natives.is_value(content) or is_a(content, (FunctionType, type)):
            variable = Found(Node(name, held=cell), cell)
        else:
            variable = Found(Node(name, step=Step(cells, operator.getitem, (index,)), depth=2), cell)
        if content is ABSENT:
            walk.step(variable, _content_of)
        elif name != "__class__":
            walk.step(variable, getattr, "cell_contents", key=name)


def _open_class(walk: Walk, found: Found) -> None:
    kind = found.value
    if _package_is(kind, _CLOSED):
        return
    members = walk.variables(_private.class_dict(kind))
    walk.follow_attributes(members, f"{kind.__name__}.")
    walk.learn(name for name, value in members.value.items() if name[:2] == "__" and type(value) is FunctionType)
    if not is_library(kind.__module__):
        walk.join(found, members)
    for base in (*kind.__bases__, type(kind)):
        walk.join(found, walk.root(base))


def _open_attributes(walk: Walk, found: Found) -> None:
    kind = type(found.value)
    if is_a(found.value, (Tensor, FunctionType)) and not vars(found.value):
        walk.follow_attributes(walk.variables(vars(found.value)), f"{kind.__name__}.")
    elif (kind.__dictoffset__ and kind is not OrderedDict) or is_a(found.value, threading.local):
        read = object.__getattribute__ if type(kind.__getattribute__) is FunctionType else getattr
        attributes = walk.step(found, read, "__dict__", name=f"an attribute of {kind.__name__}")
        if attributes:
            walk.follow_attributes(attributes, f"{kind.__name__}.")


def _gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _package_is(kind: type, packages: Iterable[str]) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))


def _keys(holder: Any) -> tuple[Any, ...]:
    return tuple(OrderedDict.keys(holder) if is_a(holder, OrderedDict) else dict.keys(holder))


def _items(holder: Any) -> list[Any]:
    return [each for key in _keys(holder) for each in (key, dict.get(holder, key))]


def _content_of(box: Any) -> Any:
    try:
        if is_a(box, weakref.ref):
            return weakref.ref.__call__(box)
        return box.get() if type(box) is ContextVar else box.cell_contents
    except (LookupError, ValueError):
        return ABSENT
