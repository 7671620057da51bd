"""Routes: for each exact call seen under a set of rules, what to run."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from amdtune.backends import registry
from amdtune.cache import table_at
from amdtune.cache.records import Identity
from amdtune.intercept.frame import Decision, Frame, Rules
from amdtune.intercept.pattern import Finder, Pattern, blend_of
from amdtune.ops import Call, Spelling

MAX_ROUTES = 8192
_MOST_ALIKE = 64  # routes that only their guards tell apart


@dataclass(eq=False, slots=True)
class Route:
    matches: Callable[..., bool]  # of the call's tensors
    scalars: Any  # its other arguments
    same_state: Callable[[], bool]
    misalignment: Any  # 0, or each tensor's
    switches: Sequence[tuple[Callable[[], Any], Any]]  # readers, and what they must return
    key: str | None
    decision: Decision | None
    run: Callable[[tuple[Tensor, ...], Any, Any], Any] | None = None  # of tensors, args and kwargs; None for stock
    is_stale_in: Callable[[Frame], bool] | None = None  # set where another scope could still tune the call


class Routes:
    """A cache in front of the table. Lookups take no lock: a tuple of routes is replaced, never changed."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.table = table_at(rules.persist)
        self.finders: dict[Spelling, tuple[Finder, ...]] = {}
        self._patterns: dict[Hashable, Pattern] = {}
        self.rehearsed: set[tuple[Call, Identity]] = set()  # winners that may be launched first during capture
        self._by_key: dict[str | None, set[tuple[Pattern, int]]] = {}
        self._size = 0
        self._lock = threading.RLock()
        with self.table.lock:
            self.table.watchers.add(self)
        _all.add(self)

    def add(self, spelling: Spelling, args: Any, kwargs: dict[str, Any], route: Route, replacing: Route | None) -> None:
        values = (*args, *kwargs.values())
        with self._lock:
            if self._size >= MAX_ROUTES:
                self.forget()
            key = (spelling, *map(type, values), *kwargs)
            if (pattern := self._patterns.get(key)) is None:
                pattern = self._patterns[key] = Pattern(args, kwargs)
                self.finders[spelling] = (*self.finders.get(spelling, ()), pattern.find)
            sizes = blend_of([value for value in values if isinstance(value, Tensor)])
            scalars = (value for value in values if not isinstance(value, Tensor))
            route.scalars = tuple(list(each) if type(each) is list else each for each in scalars)
            others = [other for other in pattern.routes.get(sizes, ()) if other is not replacing]
            pattern.routes[sizes] = (route, *others[:_MOST_ALIKE])
            self._by_key.setdefault(route.key, set()).add((pattern, sizes))
            self._size += 1

    def forget(self, key: str | None = None) -> None:
        with self._lock:
            if key is None:
                self.finders, self._patterns, self._by_key, self._size = {}, {}, {}, 0
            for pattern, sizes in self._by_key.pop(key, ()):
                pattern.routes[sizes] = tuple(route for route in pattern.routes[sizes] if route.key != key)


_all: weakref.WeakSet[Routes] = weakref.WeakSet()


@functools.lru_cache(maxsize=64)
def routes_for(rules: Rules) -> Routes:
    return Routes(rules)


def forget_all() -> None:
    for routes in list(_all):
        routes.forget()


registry.on_change.append(forget_all)
