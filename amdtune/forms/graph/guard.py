"""Checking, before each replay, that facts about Python objects still hold. A guard keeps none of the objects alive.

It starts from weak references, and steps from there to what can have none, such as dicts and lists. Steps of one kind
are taken together in one `map`, so that no Python code runs for each. A dict whose version is unchanged is skipped,
and most are not even looked at while torch has counted no change to any of them.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    """How to find an object again: it is held, weakly referred to, or a step away."""

    name: str  # for the report
    held: Any = None
    reference: Callable[[], Any] | None = None
    step: Step | None = None
    depth: int = 0  # in steps


ROOTS = Node("an argument")  # the list of the function and its arguments
_DEPTH = operator.attrgetter("depth")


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


def first_broken(facts: Iterable[Fact], roots: list[Any]) -> Fact | None:
    find = functools.partial(_find, found={ROOTS: roots})
    return next((fact for fact in facts if not _holds(fact, find)), None)


def _find(node: Node, found: dict[Node, Any]) -> Any:
    if node not in found:
        if step := node.step:
            found[node] = step.read(_find(step.source, found), *step.args)
        else:
            found[node] = node.reference() if node.reference else node.held
    return found[node]


def _holds(fact: Fact, find: Callable[[Node], Any]) -> bool:
    (source, read, args), expected = fact.step, fact.expected
    try:
        value = read(find(source), *args)
        return value is find(expected) if type(expected) is Node else same_value(value, expected)
    except Exception:  # the way there is gone
        return False


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


class _Batch(NamedTuple):
    """Steps of one kind. `map(read, sources(objects), *columns)` takes them."""

    read: Callable[..., Any]
    sources: Callable[[list[Any]], Sequence[Any]]
    columns: list[tuple[Any, ...]]


def _batches(groups: Iterable[list[Any]], places: Mapping[Node, int]) -> Iterator[_Batch]:
    for group in groups:
        steps = [each.step for each in group]
        columns = list(zip(*(step.args for step in steps), strict=True))
        yield _Batch(steps[0].read, _picker([places[step.source] for step in steps]), columns)


class _Search:
    """Finds the objects of some nodes, and appends them to a list that has those of `places`."""

    def __init__(self, wanted: Iterable[Node], places: dict[Node, int]) -> None:
        nodes = [node for node in _with_sources(wanted) if node not in places]
        held, weak = [node for node in nodes if node.held is not None], [node for node in nodes if node.reference]
        stepped = sorted((node for node in nodes if node.step), key=_DEPTH)
        groups = [group for _, level in itertools.groupby(stepped, _DEPTH) for group in _by_kind(level)]
        places.update(zip(itertools.chain(held, weak, *groups), itertools.count(len(places))))
        self._held, self._references = [node.held for node in held], [node.reference for node in weak if node.reference]
        self._steps = list(_batches(groups, places))

    def extend(self, objects: list[Any]) -> None:
        objects += self._held
        objects += [reference() for reference in self._references]
        for read, sources, columns in self._steps:
            objects += map(read, sources(objects), *columns)


class Guard:
    def __init__(self, facts: Sequence[Fact], roots: list[Any]) -> None:
        """The facts hold now."""
        by_dict: defaultdict[Node, list[Fact]] = defaultdict(list)
        identities: list[Fact] = []
        values: list[Fact] = []
        for fact in facts:
            others = identities if type(fact.expected) is Node else values
            (by_dict[fact.step.source] if fact.versioned else others).append(fact)
        self._by_dict = {node: facts for node, facts in by_dict.items() if node.held is None or node.held}
        self._must_stay_empty = [node.held for node in by_dict if node not in self._by_dict]

        # While no dict has changed, one can only have been replaced where it is not an item of another.
        loose = [node for node in self._by_dict if node.step and node.step.read is not dict.get]
        attributes = [node for node in loose if node.step and node.step.args == ("__dict__",)]
        loose = list(set(loose).difference(attributes))
        found = {ROOTS: roots}
        were_empty = [node for node in self._by_dict if _private.may_fill_unseen(_find(node, found))]
        sources = [fact.step.source for fact in (*identities, *values)]
        self._places = places = {ROOTS: 0}
        self._first = _Search([*sources, *(f.expected for f in identities), *loose, *attributes, *were_empty], places)
        self._second = _Search(self._by_dict, places)

        def picker(nodes: Iterable[Node]) -> Callable[[list[Any]], Sequence[Any]]:
            return _picker([places[node] for node in nodes])

        groups = [_by_kind(identities), _by_kind(values)]
        self._identities, self._values = (list(_batches(each, places)) for each in groups)
        self._expected_objects = picker(fact.expected for group in groups[0] for fact in group)
        self._expected_values = [fact.expected for group in groups[1] for fact in group]
        self._dicts, self._loose, self._attributes = picker(self._by_dict), picker(loose), picker(attributes)
        self._were_empty, self._empty = were_empty, picker(were_empty)

        objects = [roots]
        self._first.extend(objects)
        self._second.extend(objects)
        self._versions = list(map(_private.dict_version, self._dicts(objects)))
        self._last_seen: tuple[object, list[int]] = None, []

    def holds(self, roots: list[Any]) -> bool:
        changes, objects = _private.count_dict_changes(), [roots]
        try:
            self._first.extend(objects)
            if any(self._must_stay_empty) or not self._other_facts_hold(objects):
                return False
            marks = [*map(id, self._attributes(objects)), *map(_private.dict_version, self._loose(objects))]
            filled = list(itertools.compress(self._were_empty, self._empty(objects)))
            if (changes, marks) == self._last_seen and not filled:
                return True
            self._second.extend(objects)
            versions = list(map(_private.dict_version, self._dicts(objects)))
        except Exception:  # the way to an object is gone
            return False
        if (versions != self._versions or filled) and not self._dicts_hold(objects, versions, filled):
            return False
        self._versions, self._last_seen = versions, (changes, marks)
        return True

    def _other_facts_hold(self, objects: list[Any]) -> bool:
        found: list[Any] = []
        for read, sources, columns in self._identities:
            found += map(read, sources(objects), *columns)
        if not all(map(operator.is_, found, self._expected_objects(objects))):
            return False
        found, expected = [], self._expected_values
        for read, sources, columns in self._values:
            found += map(read, sources(objects), *columns)
        for place in itertools.compress(itertools.count(), map(operator.is_not, found, expected)):
            if not same_value(found[place], expected[place]):
                return False
        return True

    def _dicts_hold(self, objects: list[Any], versions: list[int], filled: list[Node]) -> bool:
        """A dict may have changed where the call does not look, or have changed back."""

        def find(node: Node) -> Any:
            return objects[self._places[node]] if node.step else _find(node, {})

        changed = itertools.compress(self._by_dict, map(operator.ne, versions, self._versions))
        return all(_holds(fact, find) for node in (*changed, *filled) for fact in self._by_dict[node])


def _with_sources(nodes: Iterable[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    for node in nodes:
        while node not in found:
            found[node] = None
            node = node.step.source if node.step else node
    return list(found)


def _by_kind(items: Iterable[Any]) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.step.read, len(item.step.args)].append(item)
    return list(groups.values())
