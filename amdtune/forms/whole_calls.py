"""Sending each call of a decorated function to the race of forms for its signature."""

from collections.abc import Hashable
from typing import Any

from amdtune import _private
from amdtune.backends import registry
from amdtune.forms.arguments import Arguments
from amdtune.forms.block import stay_for_block
from amdtune.forms.form import Form, Function, Invocation
from amdtune.forms.race import FormRace
from amdtune.intercept import switch
from amdtune.intercept.enter import enclosing, staying
from amdtune.intercept.stay import CURRENT, Owner
from amdtune.policy import Policy

# So many signatures are told apart by exact sizes, and then by powers of two. All later ones share a verdict.
_MOST_EXACT, _MOST_COARSE = 16, 64
_MOST_SHORTCUTS = 4096


class WholeCalls:
    """One scope's."""

    def __init__(self) -> None:
        self.races: dict[Hashable, FormRace] = {}
        self._winners: dict[Hashable, Form] = {}  # by function and signature, of calls outside any other scope
        self._registry_changes = registry.changes

    def call(self, scope: Owner, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._registry_changes != registry.changes:  # there may be new winners
            self.races, self._winners, self._registry_changes = {}, {}, registry.changes
        arguments = None
        if self._winners and CURRENT.get() is None:
            with _private.without_function_modes():
                arguments = Arguments(args, kwargs)
                try:
                    shortcut = self._winners[function, arguments.signature()].shortcut(arguments)
                except (KeyError, TypeError):  # symbolic sizes have no hash
                    shortcut = None
            if shortcut:
                return shortcut(function, arguments)
        parent = enclosing()
        policy = scope.policy.within(parent.policy) if parent else scope.policy
        idle = policy.enabled is False or not (policy.kind or scope.policy.graph) or switch.is_off()
        if idle or policy.on_miss in ("record", "error") or _private.is_being_traced():
            with staying(stay_for_block(scope, function)):
                return function(*args, **kwargs)
        with _private.without_function_modes():
            arguments = arguments or Arguments(args, kwargs)
            signature = arguments.signature()
            race = self.races.get((function, policy, signature)) or self._new_race(function, policy, arguments)
        result = race.run(Invocation(scope, function, arguments))
        if race.winner and parent is None and len(self._winners) < _MOST_SHORTCUTS:
            self._winners[function, signature] = race.winner
        return result

    def _new_race(self, function: Function, policy: Policy, arguments: Arguments) -> FormRace:
        signature = arguments.signature() if len(self.races) < _MOST_EXACT else arguments.coarse_signature()
        if (function, policy, signature) not in self.races and len(self.races) >= _MOST_EXACT + _MOST_COARSE:
            signature = None
        key = function, policy, signature
        return self.races.get(key) or self.races.setdefault(key, FormRace(function, policy, signature, arguments))
