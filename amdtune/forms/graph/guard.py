"""Checking, before each replay, that facts about Python objects still hold. A guard keeps none of the objects alive.

It starts from weak references, and steps from there to what can have none, such as dicts and lists. Steps of one kind
are taken together in one `map`, so that no Python code runs for each. A dict whose version is unchanged is skipped.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from amdtune import _private


class Step(NamedTuple):
    """`read(source, *args)`"""

    source: "Node"
    read: Callable[..., Any]
    args: tuple[Any, ...] = ()


@dataclass(eq=False, slots=True)
class Node:
    """How to find an object again: it is held, weakly referred to, or a step away. Otherwise it is the roots."""

    name: str  # for the report
    held: Any = None
    reference: Callable[[], Any] | None = None
    step: Step | None = None
    depth: int = 0  # in steps


class Fact(NamedTuple):
    step: Step
    expected: Any  # a Node, which the step must lead to, or an immutable value
    name: str
    versioned: bool = False  # it holds for as long as its source, a dict, keeps its version


def same_value(a: Any, b: Any) -> bool:
    """Stricter than `==`: 1 is not 1.0, and 0.0 is not -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))
    return repr(a) == repr(b) if isinstance(a, (float, complex)) else bool(a == b)


def first_broken(facts: Iterable[Fact], roots: Sequence[Any]) -> Fact | None:
    found: dict[Node, Any] = {}

    def find(node: Node) -> Any:
        if node not in found:
            if step := node.step:
                found[node] = step.read(find(step.source), *step.args)
            else:
                found[node] = node.reference() if node.reference else roots if node.held is None else node.held
        return found[node]

    try:
        return next((fact for fact in facts if not _holds(fact, find)), None)
    finally:
        found.clear()  # `find` is in a cycle with itself
        roots = ()


def _holds(fact: Fact, find: Callable[[Node], Any]) -> bool:
    (source, read, args), expected = fact.step, fact.expected
    try:
        value = read(find(source), *args)
        return value is find(expected) if type(expected) is Node else same_value(value, expected)
    except Exception:  # the way there is gone
        return False


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


class Guard:
    def __init__(self, facts: Sequence[Fact], roots: list[Any]) -> None:
        """The facts hold now."""
        self._by_dict: defaultdict[Node, list[Fact]] = defaultdict(list)
        always: list[Fact] = []
        for fact in facts:
            (self._by_dict[fact.step.source] if fact.versioned else always).append(fact)
        always_empty = [node for node in self._by_dict if node.held is not None and not node.held]
        self._must_stay_empty = [node.held for node in always_empty]
        for node in always_empty:
            del self._by_dict[node]
        expected = (fact.expected for fact in always if type(fact.expected) is Node)
        nodes = _with_sources([*self._by_dict, *(fact.step.source for fact in always), *expected])

        held, weak = [node for node in nodes if node.held is not None], [node for node in nodes if node.reference]
        self._held = [node.held for node in held]
        self._references = [node.reference for node in weak if node.reference]
        places = itertools.count(1)
        self._places = dict.fromkeys(nodes, 0) | dict(zip((*held, *weak), places, strict=False))
        self._moves = []
        stepped = sorted((node for node in nodes if node.step), key=lambda node: node.depth)
        for _, level in itertools.groupby(stepped, lambda node: node.depth):
            for group in _by_kind(level):
                self._moves.append(self._batch(group))
                self._places.update(zip(group, places, strict=False))

        objects = self._find_all(roots)
        self._tests = []
        for group in _by_kind(fact for fact in always if type(fact.expected) is Node):
            self._tests.append((self._batch(group), _picker([self._places[fact.expected] for fact in group])))
        groups = _by_kind(fact for fact in always if type(fact.expected) is not Node)
        self._values = [(self._batch(group), [fact.expected for fact in group]) for group in groups]
        self._dicts = _picker([self._places[node] for node in self._by_dict])
        self._versions = list(map(_private.dict_version, self._dicts(objects)))
        self._were_empty = [node for node in self._by_dict if _private.may_fill_unseen(objects[self._places[node]])]
        self._empty = _picker([self._places[node] for node in self._were_empty])

    def _batch(self, group: Sequence[Any]) -> Callable[[list[Any]], Iterable[Any]]:
        """Takes the steps of these nodes or facts, which are of one kind."""
        read, sources = group[0].step.read, _picker([self._places[each.step.source] for each in group])
        columns = list(zip(*(each.step.args for each in group), strict=True))
        return lambda objects: map(read, sources(objects), *columns)

    def _find_all(self, roots: list[Any]) -> list[Any]:
        objects = [roots, *self._held, *[reference() for reference in self._references]]
        for move in self._moves:
            objects += move(objects)
        return objects

    def holds(self, roots: list[Any]) -> bool:
        if any(self._must_stay_empty):
            return False
        try:
            objects = self._find_all(roots)
            for read, expected in self._tests:
                if not all(map(operator.is_, read(objects), expected(objects))):
                    return False
            for read, values in self._values:
                now = list(read(objects))
                others = itertools.compress(itertools.count(), map(operator.is_not, now, values))
                if not all(same_value(now[place], values[place]) for place in others):
                    return False
            versions = list(map(_private.dict_version, self._dicts(objects)))
            if versions == self._versions and not any(self._empty(objects)):
                return True
        except Exception:  # the way to an object is gone
            return False
        return self._changed_dicts_hold(objects, versions)

    def _changed_dicts_hold(self, objects: list[Any], versions: list[int]) -> bool:
        """A dict may have changed where the call does not look, or have changed back."""

        def find(node: Node) -> Any:
            return objects[self._places[node]] if node.step else node.reference() if node.reference else node.held

        changed = list(itertools.compress(self._by_dict.values(), map(operator.ne, versions, self._versions)))
        if any(self._empty(objects)):
            changed += [self._by_dict[node] for node in itertools.compress(self._were_empty, self._empty(objects))]
        if not all(_holds(fact, find) for facts in changed for fact in facts):
            return False
        self._versions = versions
        return True


def _with_sources(nodes: Iterable[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    for node in nodes:
        while node not in found:
            found[node] = None
            node = node.step.source if node.step else node
    return list(found)


def _by_kind(items: Iterable[Any]) -> Iterable[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.step.read, len(item.step.args)].append(item)
    return groups.values()
