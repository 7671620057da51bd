"""The Python state that a call reads. While it stays as it was, a replay gives the call's answer.

Python can reach an object only from its arguments, its variables and the names in its code. So the state starts with
the arguments, and grows as code starts to run: each name is followed in every object found so far, before that code
can change anything. Containers are followed whole, and so are the objects at hand where code computes a name.
"""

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
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.backends import explain
from amdtune.forms.graph import natives
from amdtune.forms.graph.code import Usage, is_library
from amdtune.forms.graph.guard import ROOTS, Fact, Node, Step, first_broken
from amdtune.forms.graph.tensors import is_plain, layout_of

_MOST_FACTS = 500_000
_MOST_BYTES = 2**22  # of one array, which is compared before each replay
_CLOSED = ("amdtune", "logging", "triton", *_private.OPERATOR_MODULES)  # their objects are only told apart
_DECLARATIONS = ("__annotations__", "__dataclass_fields__")  # of a class, which never change
_MEMO = type(functools.cache(len))
_ABSENT = object()


@dataclass(eq=False, slots=True)
class _Found:
    """An object of the state, while the call runs."""

    node: Node
    value: Any
    names: set[Hashable] = field(default_factory=set)  # under which it was found
    parts: list["_Found"] = field(default_factory=list)
    whole: bool = False  # code may read any attribute of it, and of its parts
    followed: set[Hashable] = field(default_factory=set)  # keys, if it is a dict
    namespace: "_Namespace | None" = None


@dataclass(slots=True)
class _Namespace:
    """Of a dict that holds attributes or variables. Only the names that code uses matter in it."""

    first_keys: frozenset[Any]
    names: set[Hashable] = field(default_factory=set)  # by which code reads its variables
    owner: str = ""  # if it holds attributes, which any code may read


class State:
    def __init__(self, roots: list[Any]) -> None:
        self.obstacle: str | None = None
        self.facts: list[Fact] = []
        self._roots = roots
        self._for_this_call: list[Fact] = []  # which the call must not change, and a guard need not check
        self._found: dict[int, _Found] = {}
        self._known: set[Hashable] = set()  # the names in the code that has run, and that code's ids
        self._waiting: defaultdict[Hashable, list[Callable[[], object]]] = defaultdict(list)  # for those
        self._pending: deque[Callable[[], object]] = deque()
        self._appended: set[str] = set()
        self._read: set[str] = set()
        top = _Found(ROOTS, roots)
        self._open_sequence(top)
        self._work()

    # What the tracer tells

    def code_runs(self, code: CodeType, usage: Usage, variables: dict[str, Any] | None) -> None:
        """`variables` are its globals, if they matter."""
        self._appended |= usage.appends_to
        self._read |= usage.reads
        self._learn([id(code), *usage.attributes])
        if variables is not None:
            self._follow_variables(variables, usage.globals, usage.attributes)
            for module in _imported(usage.imports, variables.get("__package__") or ""):
                self._root(module)
                self._follow_variables(vars(module), usage.attributes, usage.attributes)
        self._work()

    def names_are_used(self, names: Iterable[Any]) -> None:
        texts = [name for name in names if type(name) is str]
        self._read.update(texts)
        self._learn(texts)
        self._work()

    def anything_is_read_of(self, values: Iterable[Any]) -> None:
        for value in values:
            value = vars(value) if _is(value, ModuleType) and not is_library(value.__name__) else value
            if found := self._found.get(id(value)):
                self._open_whole(found)
        self._work()

    def awaits(self, code: CodeType) -> bool:
        """Whether a function with this code has been found."""
        return id(code) in self._waiting

    def add(self, value: Any) -> None:
        self._root(value)
        self._work()

    # What it comes to

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._found

    def tensors(self) -> list[Tensor]:
        return [found.value for found in self._found.values() if _is(found.value, Tensor) and is_plain(found.value)]

    def mortals(self) -> list[Any]:
        """The objects whose end is the end of this state."""
        return [found.value for found in self._found.values() if found.node.reference]

    def finish(self, allow_logs: bool) -> None:
        """Complete the facts, once the call has ended."""
        for found in self._found.values():
            if space := found.namespace:  # a name that is absent must stay so
                names = () if found.whole else (space.names, self._known) if space.owner else (space.names,)
                present = _keys_among(dict.fromkeys(space.first_keys), *names)
                self.facts.append(Fact(Step(found.node, _keys_among, names), present, found.node.name, versioned=True))
        logs = {found.node for found in self._found.values() if allow_logs and self._is_log(found)}
        self.facts = [fact for fact in self.facts if fact.step.source not in logs or fact.step.read is type]

    def first_change(self) -> str | None:
        """The name of something that is not as the call found it."""
        with _private.without_function_modes():
            broken = first_broken([*self.facts, *self._for_this_call], self._roots)
        return broken and broken.name

    def close(self) -> None:
        """Let go of the objects now, as the garbage collector may be off."""
        for found in self._found.values():
            found.value, found.parts = None, []
        self._found, self._roots, self.facts, self._for_this_call = {}, [], [], []
        self._waiting.clear()
        self._pending.clear()

    def _is_log(self, found: _Found) -> bool:
        """A list of plain values that the call only appends to."""
        if type(found.value) is not list or found.whole or not found.names:
            return False
        only_appended = all(name in self._appended and name not in self._read for name in found.names)
        return only_appended and all(map(natives.is_value, found.value))

    # Finding objects

    def _work(self) -> None:
        with _private.without_function_modes():
            while self._pending and not self.obstacle:
                try:
                    self._pending.popleft()()
                except Exception as error:
                    self.obstacle = f"its Python state cannot be followed ({explain(error)})"
                if len(self.facts) > _MOST_FACTS:
                    self.obstacle = "it reads too much Python state to check"

    def _learn(self, names: Iterable[Hashable]) -> None:
        for name in set(names) - self._known:
            self._known.add(name)
            self._pending += self._waiting.pop(name, ())

    def _once_known(self, name: Hashable, action: Callable[[], object]) -> None:
        (self._pending if name in self._known else self._waiting[name]).append(action)

    def _root(self, value: Any, name: str | None = None) -> _Found | None:
        """An object that needs no way to it, as that way cannot change."""
        if _is(value, (property, staticmethod, classmethod)):
            for function in filter(callable, gc.get_referents(value)):
                self._root(function)
        if natives.is_value(value):
            return None
        found = self._found.get(id(value))
        name = name or type(value).__name__
        return found or self._new(value, _direct(value, name) or Node(name, held=value))

    def _new(self, value: Any, node: Node) -> _Found:
        found = self._found[id(value)] = _Found(node, value)
        self._pending.append(partial(self._open, found))
        return found

    def _step(
        self, source: _Found, read: Callable[..., Any], *args: Any, name: str = "", key: Hashable = None
    ) -> _Found | None:
        """Note what `read` gives. `key` is the name by which code gets there, if it needs one."""
        step, value, name = Step(source.node, read, args), read(source.value, *args), name or source.node.name
        versioned = _is(source.value, dict) and read in (dict.get, type)
        if natives.is_value(value):
            self.facts.append(Fact(step, value, name, versioned))
            return self._root(value)
        if found := self._found.get(id(value)):
            self.facts.append(Fact(step, found.node, name, versioned and found.node.step is None))
        elif node := _direct(value, name, key):
            found = self._new(value, node)
            self.facts.append(Fact(step, found.node, name, versioned))
        else:
            found = self._new(value, Node(name, step=step, depth=source.node.depth + 1))
        found.names.add(key)
        self._join(source, found)
        return found

    def _join(self, source: _Found, part: _Found | None) -> None:
        if part and not _is(part.value, FunctionType):
            source.parts.append(part)
            if source.whole:
                self._pending.append(partial(self._open_whole, part))

    def _open(self, found: _Found) -> None:
        value, kind = found.value, type(found.value)
        is_closed = _package_is(kind, _CLOSED) and not _is(value, partial)  # a decorated callable is a partial
        if _is(value, ModuleType):
            if not is_library(value.__name__):
                self._follow_attributes(self._variables(vars(value)), f"{value.__name__}.")
        elif _is(value, type):
            self._open_class(found)
        elif kind is FunctionType:
            is_ours = (value.__globals__.get("__name__") or "").startswith("amdtune.")  # the tracer skips our wrappers
            if is_ours:
                self._open_function(found)
            else:
                self._once_known(id(value.__code__), partial(self._open_function, found))
            if any(name[:2] != "__" for name in vars(value)):
                self._open_attributes(found)
        elif kind in (MethodType, BuiltinFunctionType):
            self._step(found, getattr, "__self__")
            self._root(getattr(value, "__func__", None))
        elif not (is_closed or value is sys.modules or found.namespace):
            if not _is(value, Tensor):
                self._step(found, type)
            self._open_attributes(found)
            self._open_contents(found)

    def _open_contents(self, found: _Found) -> None:
        value, kind = found.value, type(found.value)
        if _is(value, dict):
            self._open_dict(found)
        elif kind in (list, tuple):
            self._open_sequence(found)
        elif kind is set and all(_is(each, type) or natives.is_value(each) for each in value):
            self._step(found, operator.eq, frozenset(value))  # classes are in a set to be looked up, not to be read
        elif kind in (set, frozenset, deque):
            self._step(found, tuple)
        elif kind in (CellType, ContextVar) or _is(value, weakref.ref):
            self._step(found, _content_of)
        elif kind is _MEMO:
            self._open_memo(found)
        elif _is(value, random.Random) or _package_is(kind, ("numpy.random",)):
            with contextlib.suppress(NotImplementedError, TypeError):  # it has no state to save
                self._must_not_change(found, pickle.dumps, "a random generator")
        elif kind is GeneratorType and inspect.getgeneratorstate(value) != inspect.GEN_SUSPENDED:
            self._step(found, inspect.getgeneratorstate)  # a context manager that decorates a function has one
        elif _is(value, Tensor):
            self._must_not_change(found, layout_of, found.node.name)
            self._once_known("grad", partial(self._step, found, _gradient_of))
            if not value.is_inference():  # a copy of a weight may be kept for as long as that is unchanged
                self._once_known(_private.VERSION, partial(self._step, found, _private.version_of))
        elif _is(value, (SimpleNamespace, threading.local)) or not natives.has_fields(kind):
            return
        elif natives.has_memory(value):
            self._open_array(found)
        elif what := natives.why_opaque(value):
            self.obstacle = f"it reads {found.node.name}, which is {what} and cannot be checked"
        else:
            self._step(found, gc.get_referents)

    def _must_not_change(self, found: _Found, read: Callable[[Any], Any], name: str) -> None:
        self._for_this_call.append(Fact(Step(found.node, read), read(found.value), name))

    def _open_sequence(self, found: _Found) -> None:
        self._step(found, len)
        for index in range(len(found.value)):
            self._step(found, operator.getitem, index)

    def _open_dict(self, found: _Found) -> None:
        keys = _keys(found.value)
        if not natives.is_value(keys):
            self._step(found, _items)
            return
        can_reorder = _is(found.value, OrderedDict) and len(keys) > 1  # which leaves its version as it is
        self.facts.append(Fact(Step(found.node, _keys), keys, found.node.name, versioned=not can_reorder))
        for key in keys:
            self._follow(found, key)

    def _open_array(self, found: _Found) -> None:
        with memoryview(found.value) as view:
            size, holds_objects = view.nbytes, view.format == "O"
        if size > _MOST_BYTES or holds_objects:
            self.obstacle = f"it reads {found.node.name}, an array that is too costly to check"
        else:
            self._step(found, natives.memory_of)

    def _open_memo(self, found: _Found) -> None:
        """What `lru_cache` holds comes and goes. But a result that is an object may be changed by whoever gets it."""
        if not is_library(getattr(found.value, "__module__", None)):
            for part in gc.get_referents(found.value):
                for result in part.values() if type(part) is dict else [part]:
                    self._root(result, found.node.name)

    def _open_function(self, found: _Found) -> None:
        function = found.value
        if not is_library(function.__globals__.get("__name__")):
            self._open_attributes(found)
            # A notebook reloads edited code by replacing `__code__`, which is slow to read.
            is_installed = "-packages" in function.__code__.co_filename
            for attribute in ("__defaults__", "__kwdefaults__", *([] if is_installed else ["__code__"])):
                if getattr(function, attribute):
                    self._step(found, getattr, attribute, name=function.__name__)
        cells = Node(function.__name__, step=Step(found.node, getattr, ("__closure__",)), depth=1)
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            content = _content_of(cell)
            if natives.is_value(content) or _is(content, (FunctionType, type)):
                variable = _Found(Node(name, held=cell), cell)
            else:
                variable = _Found(Node(name, step=Step(cells, operator.getitem, (index,)), depth=2), cell)
            if content is _ABSENT:
                self._step(variable, _content_of)
            elif name != "__class__":
                self._step(variable, getattr, "cell_contents", key=name)

    def _open_class(self, found: _Found) -> None:
        kind = found.value
        if _package_is(kind, _CLOSED):
            return
        members = self._variables(_private.class_dict(kind))
        self._follow_attributes(members, f"{kind.__name__}.")
        self._learn(name for name, value in members.value.items() if name[:2] == "__" and type(value) is FunctionType)
        if not is_library(kind.__module__):
            self._join(found, members)
        for base in (*kind.__bases__, type(kind)):
            self._join(found, self._root(base))

    def _open_attributes(self, found: _Found) -> None:
        kind = type(found.value)
        if _is(found.value, (Tensor, FunctionType)) and not vars(found.value):
            self._follow_attributes(self._variables(vars(found.value)), f"{kind.__name__}.")
        elif (kind.__dictoffset__ and kind is not OrderedDict) or _is(found.value, threading.local):
            read = object.__getattribute__ if type(kind.__getattribute__) is FunctionType else getattr
            attributes = self._step(found, read, "__dict__", name=f"an attribute of {kind.__name__}")
            if attributes:
                self._follow_attributes(attributes, f"{kind.__name__}.")

    # Dicts of attributes and of variables

    def _variables(self, variables: dict[str, Any]) -> _Found:
        if id(variables) not in self._found:
            self._found[id(variables)] = _Found(Node("a variable", held=variables), variables)
        return self._found[id(variables)]

    def _follow_attributes(self, found: _Found, owner: str) -> None:
        space = _namespace_of(found)
        if not space.owner:
            space.owner = owner
            for name in space.first_keys:
                self._once_known(name, partial(self._follow, found, name))

    def _follow_variables(self, variables: dict[str, Any], names: Iterable[str], attributes: Iterable[str]) -> None:
        """In a library's module, only the names that are in the same code count. It may have been patched."""
        pending, seen = [(variables, names)], set()
        while pending:
            variables, names = pending.pop()
            found = self._variables(variables)
            _namespace_of(found).names.update(names)
            for name in variables.keys() & names:
                self._follow(found, name)
                value = variables[name]
                if _is(value, ModuleType) and id(value) not in seen and not value.__name__.startswith("amdtune"):
                    seen.add(id(value))
                    pending.append((vars(value), attributes))

    def _follow(self, found: _Found, key: Hashable) -> None:
        if key not in found.followed and key not in _DECLARATIONS and dict.__contains__(found.value, key):
            found.followed.add(key)
            if space := found.namespace:
                self._step(found, dict.get, key, _ABSENT, name=f"{space.owner}{key}", key=key)
            else:
                self._step(found, dict.get, key, _ABSENT)

    def _open_whole(self, found: _Found) -> None:
        if found.whole or _is(found.value, ModuleType):
            return
        found.whole = True
        self._pending += (partial(self._open_whole, part) for part in found.parts)
        self._pending.append(partial(self._follow_all, found))

    def _follow_all(self, found: _Found) -> None:
        for key in found.namespace.first_keys - _private.MODULE_BOOKKEEPING if found.namespace else ():
            if not str(key).startswith(("__", "_abc_")):
                self._follow(found, key)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _namespace_of(found: _Found) -> _Namespace:
    found.namespace = found.namespace or _Namespace(frozenset(dict.keys(found.value)))
    return found.namespace


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` may run the object's own code."""
    return issubclass(type(value), kinds)


def _package_is(kind: type, packages: Iterable[str]) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))


def _direct(value: Any, name: str, key: Hashable = None) -> Node | None:
    """A way to the object that takes no step. It is held only if it cannot lead back to what owns it."""
    is_leaf = key in _private.MODULE_DICTS and type(value) in (dict, OrderedDict)
    if _is(value, type) or (is_leaf and (not value or all(map(_is_weight, value.values())))):
        return Node(name, held=value)
    return Node(name, reference=weakref.ref(value)) if type(value).__weakrefoffset__ else None


def _is_weight(value: Any) -> bool:
    return value is None or (_is(value, Tensor) and not vars(value))


def _keys(holder: Any) -> tuple[Any, ...]:
    return tuple(OrderedDict.keys(holder) if _is(holder, OrderedDict) else dict.keys(holder))


def _keys_among(holder: Any, *names: set[Hashable]) -> frozenset[Any]:
    """All of them, if no names are given."""
    keys = frozenset(dict.keys(holder))
    return frozenset().union(*(keys & each for each in names)) if names else keys


def _items(holder: Any) -> list[Any]:
    return [each for key in _keys(holder) for each in (key, dict.get(holder, key))]


def _content_of(box: Any) -> Any:
    try:
        if _is(box, weakref.ref):
            return weakref.ref.__call__(box)
        return box.get() if type(box) is ContextVar else box.cell_contents
    except (LookupError, ValueError):
        return _ABSENT


def _imported(names: Iterable[str], package: str) -> list[ModuleType]:
    """The modules that these import statements may give, be they relative or not."""
    parts = package.split(".")
    prefixes = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    paths = {
        f"{prefix}.{each}".strip(".") for name in names for each in (name, name.split(".")[0]) for prefix in prefixes
    }
    return [module for path in paths if _is(module := sys.modules.get(path), ModuleType)]  # type: ignore[misc]
