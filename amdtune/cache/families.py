"""Finding the trials for a call: its own, or those of the nearest measured call of its family."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from amdtune.cache.machine import Machine
from amdtune.cache.records import Place, place_of
from amdtune.cache.results import Entry, Results
from amdtune.ops import Call, family_of
from amdtune.ops.family import nearest

_NEIGHBOURS = 16


class Found(NamedTuple):
    home: Place  # where a race of this call is stored. The sizes of a bucket share it
    own: Place  # where it is stored if the call has earned a race for its size alone
    source: Place  # of the entry
    entry: Entry | None

    @property
    def is_borrowed(self) -> bool:
        return self.source != self.own


@dataclass
class _Index:
    """Of one op on one machine."""

    unread: dict[str, None]
    sizes: defaultdict[str, dict[str, tuple[int, ...]]] = field(default_factory=lambda: defaultdict(dict))
    keys: dict[str, None] = field(default_factory=dict)


class Families:
    """An index of the results. An op's entries are read when one of its calls first has none of its own."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._indexes: dict[tuple[Machine, str], _Index] = {}
        with results.lock:
            results.watchers.add(self)

    def forget(self, key: str | None = None) -> None:
        if key is None:
            self._indexes = {}
        for (_, op), index in list(self._indexes.items()):
            if key and key.startswith(f"{op}("):
                index.unread[key] = None

    def find_on(self, call: Call, device: torch.device) -> Found:
        return self.find(call, place_of(call, device))

    def find(self, call: Call, place: Place) -> Found:
        """`place` is that of the call's key."""
        entries, machine, (family, sizes) = self._results.entries, place[0], family_of(call)
        home = own = exact = machine, f"{family} at {'x'.join(map(str, sizes))}"
        if (entry := entries.get(exact)) is None:
            entry = entries.get(place)
            first = _family_if_any(entry.call) if entry else (family, sizes)
            home, own = place if first[0] == family else exact, place if first == (family, sizes) else exact
            entry = entry if home == place else None
        if entry and entry.stock:
            return Found(home, own, home, entry)
        key = nearest(sizes, self._index(machine, call.op).sizes.get(family, {}))
        if key is None or (lender := entries.get((machine, key))) is None:
            return Found(home, own, own, entry)
        failures = entry.trials if entry else {}  # a candidate may have crashed at this very size
        return Found(home, own, (machine, key), Entry(lender.call, lender.result, lender.trials | failures))

    def entries(self, op: str, machine: Machine) -> Iterator[Entry]:
        """The latest first."""
        keys = reversed(list(self._index(machine, op).keys))
        return filter(None, (self._results.entries.get((machine, key)) for key in keys))

    def neighbours(self, call: Call, machine: Machine) -> Iterator[Entry]:
        """The latest entries of the same op and dtype, of any family."""
        latest = itertools.islice(self.entries(call.op, machine), _NEIGHBOURS)
        return (entry for entry in latest if entry.call.tensors[0].dtype == call.tensors[0].dtype)

    def _index(self, machine: Machine, op: str) -> _Index:
        entries = self._results.entries
        if (index := self._indexes.get((machine, op))) is None:
            index = self._indexes[machine, op] = _Index({})
            index.unread.update({key: None for on, key in list(entries) if key.startswith(f"{op}(") and on == machine})
        for key in list(index.unread):
            index.unread.pop(key, None)
            if (entry := entries.get((machine, key))) and entry.stock:
                family, sizes = _family_if_any(entry.call)
                if family.startswith(f"{op}("):
                    index.sizes[family][key], index.keys[key] = sizes, None
        return index


def _family_if_any(call: Call) -> tuple[str, tuple[int, ...]]:
    """A file may hold any call."""
    try:
        return family_of(call)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        return "", ()


@functools.cache
def families_of(results: Results) -> Families:
    return Families(results)
