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
from typing import Any, NamedTuple

from amdtune import _private
from amdtune.forms.graph.facts import ROOTS, Fact, Node, find_again, holds, same_value

_DEPTH = operator.attrgetter("depth")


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


class _Instances:
    """Objects that have a dict of attributes, such as modules. They are most of a state, and get few passes."""

    def __init__(self, dicts: Iterable[Node], places: dict[Node, int]) -> None:
        pairs = [(node, step.source) for node in dicts if (step := node.step) and step[1:] == (getattr, ("__dict__",))]
        self.owners = {owner: node for node, owner in pairs if owner.reference}
        places.update(zip((*self.owners, *self.owners.values()), itertools.count(len(places))))
        self._references = [owner.reference for owner in self.owners if owner.reference]
        self._classes = [type(reference()) for reference in self._references]

    def extend(self, objects: list[Any]) -> list[Any] | None:
        """Returns their dicts, unless one of them has changed its class."""
        instances = [reference() for reference in self._references]
        if list(map(type, instances)) != self._classes:
            return None
        dicts = list(map(vars, instances))
        objects += instances
        objects += dicts
        return dicts


class Guard:
    def __init__(self, facts: Sequence[Fact], roots: list[Any]) -> None:
        """The facts hold now."""
        find = functools.partial(find_again, found={ROOTS: roots})
        by_dict: defaultdict[Node, list[Fact]] = defaultdict(list)
        others: list[Fact] = []
        for fact in facts:
            is_versioned = fact.versioned and not _keeps_changing(find(fact.step.source))
            (by_dict[fact.step.source] if is_versioned else others).append(fact)
        self._by_dict = {node: facts for node, facts in by_dict.items() if node.held is None or node.held}
        self._empty = [node.held for node in by_dict if node not in self._by_dict]  # most of a module's dicts are
        self._unwatched = list(filter(_private.may_fill_unseen, self._empty))
        for holder in self._empty:
            _private.dict_version(holder)  # from now on, its changes are counted

        self._places = places = {ROOTS: 0}
        self._instances = _Instances(self._by_dict, places)
        others = [
            fact for fact in others if not (fact.step.read is type and fact.step.source in self._instances.owners)
        ]
        identities = [fact for fact in others if type(fact.expected) is Node]
        values = [fact for fact in others if type(fact.expected) is not Node]
        # While no dict has changed, one can only have been replaced where it is not an item of another.
        stepped = {node: node.step for node in self._by_dict if node.step and node not in places}
        loose = [node for node, step in stepped.items() if step.read is not dict.get or step.source not in by_dict]
        were_empty = [node for node in self._by_dict if _private.may_fill_unseen(find(node))]
        sources = [fact.step.source for fact in others]
        self._first = _Search([*sources, *(fact.expected for fact in identities), *loose, *were_empty], places)
        self._second = _Search(self._by_dict, places)

        def picker(nodes: Iterable[Node]) -> Callable[[list[Any]], Sequence[Any]]:
            return _picker([places[node] for node in nodes])

        groups = [_by_kind(identities), _by_kind(values)]
        self._identities, self._values = (list(_batches(each, places)) for each in groups)
        self._expected_objects = picker(fact.expected for group in groups[0] for fact in group)
        self._expected_values = [fact.expected for group in groups[1] for fact in group]
        self._dicts, self._loose = picker(self._by_dict), picker(loose)
        self._were_empty, self._refilled = were_empty, picker(were_empty)
        self._versions = [_private.dict_version(find(node)) for node in self._by_dict]
        self._last_seen: list[int] = []

    def holds(self, roots: list[Any]) -> bool:
        changes, objects = _private.count_dict_changes(), [roots]
        try:
            if (attributes := self._instances.extend(objects)) is None or any(self._unwatched):
                return False
            self._first.extend(objects)
            if not self._other_facts_hold(objects):
                return False
            filled, seen = list(itertools.compress(self._were_empty, self._refilled(objects))), []
            if changes is not None:
                seen = [changes, *map(id, attributes), *map(_private.dict_version, self._loose(objects))]
                if seen == self._last_seen and not filled:
                    return True
            if any(self._empty):
                return False
            self._second.extend(objects)
            versions = list(map(_private.dict_version, self._dicts(objects)))
        except Exception:  # the way to an object is gone
            return False
        if (versions != self._versions or filled) and not self._dicts_hold(objects, versions, filled):
            return False
        self._versions, self._last_seen = versions, seen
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
            return objects[self._places[node]] if node.step else find_again(node, {})

        changed = itertools.compress(self._by_dict, map(operator.ne, versions, self._versions))
        return all(holds(fact, find) for node in (*changed, *filled) for fact in self._by_dict[node])


def _keeps_changing(holder: Any) -> bool:
    """A script's own variables do, in its loop. With their version counted, every dict would be looked at each time."""
    return dict.get(holder, "__name__") == "__main__"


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
