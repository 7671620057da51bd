"""Routes: for each exact call seen under a set of rules, what to run."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from amdtune.backends import explain, registry
from amdtune.cache import results_at
from amdtune.cache.records import Identity
from amdtune.intercept.frame import Decision, Frame, Rules
from amdtune.intercept.lookup import Pattern, Server, blend_of
from amdtune.ops import Call, Spelling
from amdtune.tuning.race import is_out_of_memory

logger = logging.getLogger("amdtune")

MAX_ROUTES = 8192
_MOST_ALIKE = 64  # routes that only their guards tell apart


@dataclass(eq=False, slots=True)
class Route:
    matches: Callable[..., bool]  # of the call's tensors
    misalignment: Any  # 0, or each tensor's
    switches: dict[Callable[[], Any], Any] = field(default_factory=dict)  # readers, and what they must return
    values: tuple[Any, ...] = ()  # the call's other arguments, and then its switches
    key: str | None = None
    decision: Decision | None = None
    run: Callable[[tuple[Tensor, ...], Any, Any], Any] | None = None  # of tensors, args and kwargs; None for stock
    is_stale_in: Callable[[Frame], bool] | None = None  # set where another scope could still tune the call

    def fall_back(self, error: BaseException) -> Callable[[Any, Any, Any], Any]:
        """Its winner failed on a hit. Returns what to call once the exception, and the memory it holds, is gone."""
        reason, passing = explain(error), is_out_of_memory(error)

        def run_stock(func: Any, args: Any, kwargs: Any) -> Any:
            result = func(*args, **kwargs)
            decision = self.decision
            if not passing and decision and decision.winner:
                name = f"{decision.winner.backend}/{decision.winner.name}"
                logger.warning("%s failed on %s, which now runs stock: %s", name, self.key, reason)
                self.run, decision.note = None, f"{name} won, and then failed: {reason}"
                decision.winner = next(trial for trial in decision.trials if trial.backend == "stock")
            return result

        return run_stock


class Routes:
    """A cache in front of the table. Lookups take no lock: a tuple of routes is replaced, never changed."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.table = results_at(rules.persist)
        self.servers: dict[Spelling, Server] = {}  # the newest pattern's, which hands on to the one before
        self._patterns: dict[Hashable, Pattern] = {}
        self.rehearsed: set[tuple[Call, Identity]] = set()  # winners that may be launched first during capture
        self._by_key: dict[str | None, set[tuple[Pattern, int]]] = {}
        self._size = 0
        self._lock = threading.RLock()
        with self.table.lock:
            self.table.watchers.add(self)
        _all.add(self)

    def add(
        self,
        spelling: Spelling,
        args: Any,
        kwargs: dict[str, Any],
        route: Route,
        replacing: Route | None,
        resolve: Server,
    ) -> None:
        values = (*args, *kwargs.values())
        with self._lock:
            if self._size >= MAX_ROUTES:
                self.forget()
            key = (spelling, *map(type, values), *kwargs, *route.switches)
            if (pattern := self._patterns.get(key)) is None:
                older = self.servers.get(spelling, resolve)
                pattern = self._patterns[key] = Pattern(spelling, args, kwargs, list(route.switches), older, resolve)
                self.servers[spelling] = pattern.serve
            sizes = blend_of([value for value in values if isinstance(value, Tensor)])
            scalars = (list(each) if type(each) is list else each for each in values if not isinstance(each, Tensor))
            route.values = (*scalars, *route.switches.values())
            others = [other for other in pattern.routes.get(sizes, ()) if other is not replacing]
            pattern.routes[sizes] = (route, *others[:_MOST_ALIKE])
            self._by_key.setdefault(route.key, set()).add((pattern, sizes))
            self._size += 1

    def forget(self, key: str | None = None) -> None:
        with self._lock:
            if key is None:
                self.servers, self._patterns, self._by_key, self._size = {}, {}, {}, 0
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
