"""A results file as a report's rows."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

from amdtune.cache import Entry, Machine
from amdtune.intercept.frame import Decision
from amdtune.offline.inventory import Inventory
from amdtune.ops import Call, key_of
from amdtune.scope import costs
from amdtune.scope.report import Row, importance
from amdtune.tuning import Limits
from amdtune.tuning.choose import explained, winners


class Listed(NamedTuple):
    row: Row
    key: str
    machine: Machine | None  # on which it was tuned

    def as_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self.row, field.name) for field in dataclasses.fields(self.row)}
        names = ("backend", "name", "version", "time", "host_time", "device_time", "speedup", "error", "reason")
        trials = [{name: getattr(trial, name) for name in names} for trial in self.row.trials]
        return {**fields, "trials": trials, "key": self.key, "machine": self.machine}


def summarise(inventory: Inventory, limits: Limits) -> list[Listed]:
    """One row for each exact call and each machine that has tuned it, by time saved."""
    tuned: defaultdict[tuple[str, str], list[tuple[Machine, Entry]]] = defaultdict(list)
    for (machine, _), entry in inventory.entries.items():
        tuned[key_of(entry.call), entry.call.device].append((machine, entry))
    listed = []
    for call, count in inventory.calls().items():
        key = key_of(call)
        for machine, entry in tuned[key, call.device]:
            decision = _decision(call, entry, limits)
            listed.append(Listed(Row.of(decision, count, costs.time_saved(decision, count)), key, machine))
        if not tuned[key, call.device]:
            listed.append(Listed(Row.of(Decision(call), count, 0.0), key, None))
    return sorted(listed, key=lambda each: importance(each.row))


def _decision(call: Call, entry: Entry, limits: Limits) -> Decision:
    if not (entry.stock and entry.result):
        return Decision(call, trials=tuple(entry.trials.values()))
    latest = {trial.identity[:2]: trial for trial in entry.trials.values() if limits.allows(trial.backend)}.values()
    tolerances = limits.tolerances_for(call, entry.result)
    winner = next(iter(winners(latest, limits, tolerances)), entry.stock)
    trials = sorted(explained(latest, tolerances), key=lambda trial: trial.time or float("inf"))
    return Decision(call, winner, tuple(trials))
