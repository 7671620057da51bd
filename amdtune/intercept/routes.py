"""Routes: for each exact call seen under a policy, what to run."""

import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from amdtune.backends import registry
from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.choice import Choice
from amdtune.intercept.lookup import Pattern, Server, blend_of
from amdtune.ops import Call, Spelling
from amdtune.policy import Policy
from amdtune.tuning import Budget

Run: TypeAlias = Callable[[tuple[Tensor, ...], Any, Any], Any]  # of a call's tensors, args and kwargs
Expiry: TypeAlias = Callable[[Budget], bool]  # whether a stay with this budget must resolve the call anew

logger = logging.getLogger("amdtune")

MAX_ROUTES = 8192
_MOST_ALIKE = 64  # routes that only their guards tell apart


def at_once(_: Budget) -> bool:
    return True


@dataclass(eq=False, slots=True)
class Route:
    matches: Callable[..., bool]  # of the call's tensors
    misalignment: Any  # 0, or each tensor's
    device: torch.device
    switches: dict[Callable[[], Any], Any] = field(default_factory=dict)  # readers, and what they must return
    values: tuple[Any, ...] = ()  # the call's other arguments, and then its switches
    keys: tuple[str, ...] = ()  # whose trials it rests on, its own first
    choice: Choice | None = None  # None for a call that is no op of the policy's
    run: Run | None = None  # None for the call as the user wrote it
    expires: Expiry | None = None

    def fall_back(self, error: BaseException) -> Callable[[Any, Any, Any], Any] | None:
        """Its winner failed on a hit. Returns what to call once the exception, and the memory it holds, is gone.

        None if stock is no way out, and the call must be resolved anew.
        """
        reason, passing = explain(error), is_out_of_memory(error)
        if self.choice and self.choice.avoids_stock:
            self.expires = at_once
            return None

        def run_stock(func: Any, args: Any, kwargs: Any) -> Any:
            result = func(*args, **kwargs)
            choice = self.choice
            if not passing and choice and choice.winner:
                name = f"{choice.winner.backend}/{choice.winner.name}"
                logger.warning("%s failed on %s, which now runs stock: %s", name, self.keys[0], reason)
                self.run, self.choice = None, choice.overruled(f"{name} won, and then failed: {reason}")
            return result

        return run_stock


class Routes:
    """A cache in front of the results. Lookups take no lock: a tuple of routes is replaced, never changed."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.results = policy, policy.results
        self.servers: dict[Spelling, Server] = {}  # the newest pattern's, which hands on to the one before
        self._patterns: dict[Hashable, Pattern] = {}
        self.rehearsed: dict[str | None, set[Call]] = {}  # by key: their winners have run, and so may be captured
        self.passed_on: dict[Hashable, list[str]] = {}  # by spelling and weights: an op for each size with no hope
        self._by_key: dict[str | None, set[tuple[Pattern, int]]] = {}
        self._size = 0
        self._lock = threading.RLock()
        with self.results.lock:
            self.results.watchers.add(self)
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
            scalars = [list(each) if type(each) is list else each for each in values if not isinstance(each, Tensor)]
            route.values = (*scalars, *route.switches.values())
            others = [other for other in pattern.routes.get(sizes, ()) if other is not replacing]
            pattern.routes[sizes] = (route, *others[:_MOST_ALIKE])
            for name in route.keys:
                self._by_key.setdefault(name, set()).add((pattern, sizes))
            self._size += 1

    def is_rehearsed(self, call: Call, key: str) -> bool:
        return call in self.rehearsed.get(key, ())

    def forget(self, key: str | None = None) -> None:
        with self._lock:
            self.rehearsed.pop(key, None)
            self.passed_on = {}
            if key is None:
                self.rehearsed.clear()
                self.servers, self._patterns, self._by_key, self._size = {}, {}, {}, 0
            for name in (key, key.partition("(")[0]) if key else ():
                for pattern, sizes in self._by_key.pop(name, ()):
                    pattern.routes[sizes] = tuple(route for route in pattern.routes[sizes] if name not in route.keys)


_all: weakref.WeakSet[Routes] = weakref.WeakSet()


@functools.lru_cache(maxsize=64)
def routes_for(policy: Policy) -> Routes:
    return Routes(policy)


def forget_all() -> None:
    for routes in list(_all):
        routes.forget()


def _unlock_after_fork() -> None:
    for routes in _all:
        routes._lock = threading.RLock()


registry.on_change.append(forget_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_after_fork)
