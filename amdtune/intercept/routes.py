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
from amdtune.ops import Call

MAX_ROUTES = 8192


@dataclass(eq=False, slots=True)
class Route:
    matches: Callable[..., bool]  # of the call's tensors
    same_state: Callable[[], bool]
    misalignment: Any  # 0, or each tensor's
    switches: Sequence[tuple[Callable[[], Any], Any]]  # readers, and what they must return
    key: str | None
    decision: Decision | None
    run: Callable[[list[Tensor], Any, Any], Any] | None = None  # of tensors, args and kwargs; None for stock
    is_stale_in: Callable[[Frame], bool] | None = None  # set where another scope could still tune the call


class Routes:
    """A cache in front of the table. Lookups take no lock: a fingerprint's tuple is replaced, never changed."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.table = table_at(rules.persist)
        self.by_fingerprint: dict[Hashable, tuple[Route, ...]] = {}
        self.rehearsed: set[tuple[Call, Identity]] = set()  # winners that may be launched first during capture
        self._by_key: dict[str | None, set[Hashable]] = {}
        self._size = 0
        self._lock = threading.RLock()
        with self.table.lock:
            self.table.watchers.add(self)
        _all.add(self)

    def add(self, fingerprint: Hashable, route: Route, replacing: Route | None) -> None:
        with self._lock:
            if self._size >= MAX_ROUTES:
                self.forget()
            others = (other for other in self.by_fingerprint.get(fingerprint, ()) if other is not replacing)
            self.by_fingerprint[fingerprint] = (route, *others)
            self._by_key.setdefault(route.key, set()).add(fingerprint)
            self._size += 1

    def forget(self, key: str | None = None) -> None:
        with self._lock:
            if key is None:
                self.by_fingerprint, self._by_key, self._size = {}, {}, 0
            for fingerprint in self._by_key.pop(key, ()):
                self.by_fingerprint[fingerprint] = tuple(r for r in self.by_fingerprint[fingerprint] if r.key != key)


_all: weakref.WeakSet[Routes] = weakref.WeakSet()


@functools.lru_cache(maxsize=64)
def routes_for(rules: Rules) -> Routes:
    return Routes(rules)


def forget_all() -> None:
    for routes in list(_all):
        routes.forget()


registry.on_change.append(forget_all)
