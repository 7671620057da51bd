"""The walk from a call's arguments to the objects that it can read. Each step on the way is noted as a fact.

A step by a name waits until that name has been seen in code that runs.
"""

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.backends import explain
from amdtune.forms.graph import natives
from amdtune.forms.graph.facts import Fact, Node, Step
from amdtune.forms.graph.natives import is_a

_MOST_FACTS = 500_000
_DECLARATIONS = ("__annotations__", "__dataclass_fields__")  # of a class, which never change
ABSENT = object()


@dataclass(eq=False, slots=True)
class Found:
    """An object of the state, while the call runs."""

    node: Node
    value: Any
    names: set[Hashable] = field(default_factory=set)  # under which it was found
    parts: list["Found"] = field(default_factory=list)
    whole: bool = False  # code may read any attribute of it, and of its parts
    followed: set[Hashable] = field(default_factory=set)  # keys, if it is a dict
    namespace: "_Namespace | None" = None


@dataclass(slots=True)
class _Namespace:
    """Of a dict that holds attributes or variables. Only the names that code uses matter in it."""

    first_keys: frozenset[Any]
    names: set[Hashable] = field(default_factory=set)  # by which code reads its variables
    owner: str = ""  # if it holds attributes, which any code may read


class Walk:
    def __init__(self, open_object: Callable[["Walk", Found], None]) -> None:
        """`open_object` takes the steps that lead on from an object."""
        self.obstacle: str | None = None
        self.facts: list[Fact] = []
        self.for_this_call: list[Fact] = []  # which the call must not change, and a guard need not check
        self.found: dict[int, Found] = {}
        self.known: set[Hashable] = set()  # the names in the code that has run, and that code's ids
        self.waiting: defaultdict[Hashable, list[Callable[[], object]]] = defaultdict(list)  # for those
        self._pending: deque[Callable[[], object]] = deque()
        self._open_object = open_object

    def close(self) -> None:
        """Let go of the objects now, as the garbage collector may be off."""
        for found in self.found.values():
            found.value, found.parts = None, []
        self.found, self.facts, self.for_this_call = {}, [], []
        self.waiting.clear()
        self._pending.clear()

    def work(self) -> None:
        with _private.without_function_modes():
            while self._pending and not self.obstacle:
                try:
                    self._pending.popleft()()
                except Exception as error:
                    self.obstacle = f"its Python state cannot be followed ({explain(error)})"
                if len(self.facts) > _MOST_FACTS:
                    self.obstacle = "it reads too much Python state to check"

    def learn(self, names: Iterable[Hashable]) -> None:
        for name in set(names) - self.known:
            self.known.add(name)
            self._pending += self.waiting.pop(name, ())

    def once_known(self, name: Hashable, action: Callable[[], object]) -> None:
        (self._pending if name in self.known else self.waiting[name]).append(action)

    def root(self, value: Any, name: str | None = None) -> Found | None:
        """An object that needs no way to it, as that way cannot change."""
        if is_a(value, (property, staticmethod, classmethod)):
            for function in filter(callable, gc.get_referents(value)):
                self.root(function)
        if natives.is_value(value):
            return None
        found = self.found.get(id(value))
        name = name or type(value).__name__
        return found or self._new(value, _direct(value, name) or Node(name, held=value))

    def _new(self, value: Any, node: Node) -> Found:
        found = self.found[id(value)] = Found(node, value)
        self._pending.append(partial(self._open_object, self, found))
        return found

    def step(
        self, source: Found, read: Callable[..., Any], *args: Any, name: str = "", key: Hashable = None
    ) -> Found | None:
        """Note what `read` gives. `key` is the name by which code gets there, if it needs one."""
        step, value, name = Step(source.node, read, args), read(source.value, *args), name or source.node.name
        versioned = is_a(source.value, dict) and read in (dict.get, type)
        if natives.is_value(value):
            self.facts.append(Fact(step, value, name, versioned))
            return self.root(value)
        if found := self.found.get(id(value)):
            self.facts.append(Fact(step, found.node, name, versioned and found.node.step is None))
        elif node := _direct(value, name, key):
            found = self._new(value, node)
            self.facts.append(Fact(step, found.node, name, versioned))
        else:
            found = self._new(value, Node(name, step=step, depth=source.node.depth + 1))
        found.names.add(key)
        self.join(source, found)
        return found

    def join(self, source: Found, part: Found | None) -> None:
        if part and not is_a(part.value, FunctionType):
            source.parts.append(part)
            if source.whole:
                self._pending.append(partial(self.open_whole, part))

    def must_not_change(self, found: Found, read: Callable[[Any], Any], name: str) -> None:
        self.for_this_call.append(Fact(Step(found.node, read), read(found.value), name))

    # Dicts of attributes and of variables

    def variables(self, variables: dict[str, Any]) -> Found:
        if id(variables) not in self.found:
            self.found[id(variables)] = Found(Node("a variable", held=variables), variables)
        return self.found[id(variables)]

    def follow_attributes(self, found: Found, owner: str) -> None:
        space = _namespace_of(found)
        if not space.owner:
            space.owner = owner
            for name in space.first_keys:
                self.once_known(name, partial(self.follow, found, name))

    def follow_variables(self, variables: dict[str, Any], names: Iterable[str], attributes: Iterable[str]) -> None:
        """In a library's module, only the names that are in the same code count. It may have been patched."""
        pending, seen = [(variables, names)], set()
        while pending:
            variables, names = pending.pop()
            found = self.variables(variables)
            _namespace_of(found).names.update(names)
            for name in variables.keys() & names:
                self.follow(found, name)
                value = variables[name]
                if is_a(value, ModuleType) and id(value) not in seen and not value.__name__.startswith("amdtune"):
                    seen.add(id(value))
                    pending.append((vars(value), attributes))

    def follow(self, found: Found, key: Hashable) -> None:
        if key not in found.followed and key not in _DECLARATIONS and dict.__contains__(found.value, key):
            found.followed.add(key)
            if space := found.namespace:
                self.step(found, dict.get, key, ABSENT, name=f"{space.owner}{key}", key=key)
            else:
                self.step(found, dict.get, key, ABSENT)

    def open_whole(self, found: Found) -> None:
        if found.whole or is_a(found.value, ModuleType):
            return
        found.whole = True
        self._pending += (partial(self.open_whole, part) for part in found.parts)
        self._pending.append(partial(self._follow_all, found))

    def _follow_all(self, found: Found) -> None:
        for key in found.namespace.first_keys - _private.MODULE_BOOKKEEPING if found.namespace else ():
            if not str(key).startswith(("__", "_abc_")):
                self.follow(found, key)


def _namespace_of(found: Found) -> _Namespace:
    found.namespace = found.namespace or _Namespace(frozenset(dict.keys(found.value)))
    return found.namespace


def _direct(value: Any, name: str, key: Hashable = None) -> Node | None:
    """A way to the object that takes no step. It is held only if it cannot lead back to what owns it."""
    is_leaf = key in _private.MODULE_DICTS and type(value) in (dict, OrderedDict)
    if is_a(value, type) or (is_leaf and (not value or all(map(_is_weight, value.values())))):
        return Node(name, held=value)
    return Node(name, reference=weakref.ref(value)) if type(value).__weakrefoffset__ else None


def _is_weight(value: Any) -> bool:
    return value is None or (is_a(value, Tensor) and not vars(value))
