"""The Python state that a call reads. While it stays as it was, a replay gives the call's answer.

Python can reach an object only from its arguments, its variables and the names in its code. So the state starts with
the arguments, and grows as code starts to run: each name is followed in every object found so far, before that code
can change anything. Containers are followed whole, and so are the objects at hand where code computes a name.
"""

import sys
from collections.abc import Hashable, Iterable
from types import (
    CodeType,
    ModuleType,
)
from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.forms.graph import natives
from amdtune.forms.graph.code import Usage, is_library
from amdtune.forms.graph.facts import ROOTS, Fact, Step, first_broken
from amdtune.forms.graph.natives import is_a
from amdtune.forms.graph.objects import open_object, open_sequence
from amdtune.forms.graph.tensors import is_plain
from amdtune.forms.graph.walk import Found, Walk


class State:
    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._walk = roots, Walk(open_object)
        self._appended: set[str] = set()
        self._read: set[str] = set()
        open_sequence(self._walk, Found(ROOTS, roots))
        self._walk.work()

    @property
    def obstacle(self) -> str | None:
        return self._walk.obstacle

    @property
    def facts(self) -> list[Fact]:
        return self._walk.facts

    # What the tracer tells

    def code_runs(self, code: CodeType, usage: Usage, variables: dict[str, Any] | None) -> None:
        """`variables` are its globals, if they matter."""
        self._appended |= usage.appends_to
        self._read |= usage.reads
        self._walk.learn([id(code), *usage.attributes])
        if variables is not None:
            self._walk.follow_variables(variables, usage.globals, usage.attributes)
            for module in _imported(usage.imports, variables.get("__package__") or ""):
                self._walk.root(module)
                self._walk.follow_variables(vars(module), usage.attributes, usage.attributes)
        self._walk.work()

    def names_are_used(self, names: Iterable[Any]) -> None:
        texts = [name for name in names if type(name) is str]
        self._read.update(texts)
        self._walk.learn(texts)
        self._walk.work()

    def anything_is_read_of(self, values: Iterable[Any]) -> None:
        for value in values:
            value = vars(value) if is_a(value, ModuleType) and not is_library(value.__name__) else value
            if found := self._walk.found.get(id(value)):
                self._walk.open_whole(found)
        self._walk.work()

    def awaits(self, code: CodeType) -> bool:
        """Whether a function with this code has been found."""
        return id(code) in self._walk.waiting

    def add(self, value: Any) -> None:
        self._walk.root(value)
        self._walk.work()

    # What it comes to

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._walk.found

    def tensors(self) -> list[Tensor]:
        values = (found.value for found in self._walk.found.values())
        return [value for value in values if is_a(value, Tensor) and is_plain(value)]

    def mortals(self) -> list[Any]:
        """The objects whose end is the end of this state."""
        return [found.value for found in self._walk.found.values() if found.node.reference]

    def finish(self, allow_logs: bool) -> None:
        """Complete the facts, once the call has ended."""
        walk = self._walk
        for found in walk.found.values():
            if space := found.namespace:  # a name that is absent must stay so
                names = () if found.whole else (space.names, walk.known) if space.owner else (space.names,)
                present = _keys_among(dict.fromkeys(space.first_keys), *names)
                walk.facts.append(Fact(Step(found.node, _keys_among, names), present, found.node.name, versioned=True))
        logs = {found.node for found in walk.found.values() if allow_logs and self._is_log(found)}
        walk.facts = [fact for fact in walk.facts if fact.step.source not in logs or fact.step.read is type]

    def first_change(self) -> str | None:
        """The name of something that is not as the call found it."""
        with _private.without_function_modes():
            broken = first_broken([*self._walk.facts, *self._walk.for_this_call], self._roots)
        return broken and broken.name

    def close(self) -> None:
        self._roots = []
        self._walk.close()

    def _is_log(self, found: Found) -> bool:
        """A list of plain values that the call only appends to."""
        if type(found.value) is not list or found.whole or not found.names:
            return False
        only_appended = all(name in self._appended and name not in self._read for name in found.names)
        return only_appended and all(map(natives.is_value, found.value))


def _keys_among(holder: Any, *names: set[Hashable]) -> frozenset[Any]:
    """All of them, if no names are given."""
    keys = frozenset(dict.keys(holder))
    return frozenset().union(*(keys & each for each in names)) if names else keys


def _imported(names: Iterable[str], package: str) -> list[ModuleType]:
    """The modules that these import statements may give, be they relative or not."""
    parts = package.split(".")
    prefixes = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    paths = {
        f"{prefix}.{each}".strip(".") for name in names for each in (name, name.split(".")[0]) for prefix in prefixes
    }
    return [module for path in paths if is_a(module := sys.modules.get(path), ModuleType)]  # type: ignore[misc]
