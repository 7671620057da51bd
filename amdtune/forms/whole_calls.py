"""Sending each whole call to the race of forms for its signature."""

from collections.abc import Hashable
from typing import Any

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.block import stay_for_block
from amdtune.forms.form import Function, Invocation
from amdtune.forms.lease import Lease
from amdtune.forms.race import FormRace
from amdtune.intercept import switch
from amdtune.intercept.enter import call_as_stock_would, enclosing, staying
from amdtune.intercept.stay import CURRENT, PROCESS_TALLY, Owner
from amdtune.policy import Policy
from amdtune.tuning.idle import PROGRAM

# So many signatures are told apart by exact sizes, and then by powers of two. All later ones share a verdict.
MOST_EXACT, _MOST_COARSE = 16, 64
_MOST_SHORTCUTS = 4096


def running(function: Function, *args: Any) -> Any:
    """A whole call may show the modes nothing. Tuning in the program's pauses must still keep out of its way."""
    PROGRAM.whole_calls.append(None)
    try:
        if not PROGRAM.is_active:
            PROGRAM.returns()
        return function(*args)
    finally:
        PROGRAM.whole_calls.pop()


class WholeCalls:
    """One scope's, or one module's."""

    def __init__(self) -> None:
        self.races: dict[Hashable, FormRace] = {}
        self._settled: dict[Hashable, FormRace] = {}  # by function, exact signature and the policy around
        self._aside: dict[Hashable, dict[int, Lease]] = {}  # by function, policy and family

    def settled(self, function: Function, arguments: Arguments, around: Policy | None) -> FormRace | None:
        """The race for this call, if its verdict is final."""
        try:
            race = self._settled[function, arguments.signature(), around]
        except (KeyError, TypeError):  # symbolic sizes have no hash
            return None
        return race if race.lease.surely_holds() else None

    def call(self, scope: Owner, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = None
        if self._settled and CURRENT.get() is None:
            with _private.without_function_modes():
                arguments = Arguments(args, kwargs)
                race = self.settled(function, arguments, None)
                shortcut = race.winner.shortcut(arguments) if race and race.winner else None
            if shortcut:
                return running(shortcut, function, arguments)
        return running(self.race, scope, function, args, kwargs, arguments)

    def race(
        self,
        scope: Owner,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: Arguments | None,
    ) -> Any:
        parent = enclosing()
        policy = scope.policy.within(parent.policy) if parent else scope.policy
        has_forms = policy.kind or scope.policy.graph or scope.policy.compile
        idle = policy.enabled is False or not has_forms or switch.is_off()
        if idle or policy.on_miss in ("record", "error") or _private.is_being_traced():
            with staying(stay_for_block(scope, function)):
                return call_as_stock_would(function, args, kwargs)
        with _private.without_function_modes():
            arguments = arguments or Arguments(args, kwargs)
            signature = arguments.signature()
            race = self.races.get((function, policy, signature)) or self._new_race(function, policy, arguments)
        for tally in (scope.tally, *(parent.tallies if parent else [PROCESS_TALLY])):
            tally.races[race] = None
        result = race.run(Invocation(scope, function, arguments, sizes_vary=len(self.races) > MOST_EXACT))
        key = function, signature, parent.policy if parent else None
        if race.winner is None or race.lease.is_provisional:
            self._settled.pop(key, None)
        elif len(self._settled) < _MOST_SHORTCUTS:
            self._settled[key] = race
        return result

    def _new_race(self, function: Function, policy: Policy, arguments: Arguments) -> FormRace:
        signature = arguments.signature() if len(self.races) < MOST_EXACT else arguments.coarse_signature()
        if (function, policy, signature) not in self.races and len(self.races) >= MOST_EXACT + _MOST_COARSE:
            signature = None
        key = function, policy, signature
        if race := self.races.get(key):
            return race
        aside = self._aside.setdefault((function, policy, arguments.family()), {}) if signature else {}
        return self.races.setdefault(key, FormRace(function, policy, signature, arguments, aside))
