"""A results file as a report's rows."""

import dataclasses
import math
from collections import defaultdict
from typing import Any, NamedTuple

from amdtune.cache import Entry, Machine
from amdtune.choice import choose
from amdtune.offline.inventory import Inventory
from amdtune.ops import Call, key_of
from amdtune.policy import Policy
from amdtune.scope.report import Row, importance

UNCOUNTED = 'Only on_miss="record" counts calls. Where there is no count, the time saved is that of one call.'


class Listed(NamedTuple):
    row: Row
    key: str
    machine: Machine | None  # on which it was tuned
    is_counted: bool  # only recording counts calls. Without a count, the row's figures are for one call

    def as_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self.row, field.name) for field in dataclasses.fields(self.row)}
        names = ("backend", "name", "version", "time", "host_time", "device_time", "speedup", "error", "reason")
        trials = [{name: getattr(trial, name) for name in names} for trial in self.row.trials]
        return {
            **fields,
            "calls": self.row.calls if self.is_counted else None,
            "trials": trials,
            "key": self.key,
            "machine": self.machine,
        }


def summarise(inventory: Inventory, policy: Policy) -> list[Listed]:
    """One row for each exact call and each machine that has tuned it, by time saved."""
    tuned: defaultdict[tuple[str, str], list[tuple[Machine, Entry]]] = defaultdict(list)
    for (machine, _), entry in inventory.entries.items():
        tuned[key_of(entry.call), entry.call.device].append((machine, entry))
    listed = []
    for call, count in inventory.calls().items():
        key, is_counted = key_of(call), call in inventory.counts
        if policy.covers(call.op):
            alike = tuned[key, call.device]  # a size that had a race of its own shares the key of its bucket
            on = (dict(reversed(alike)) | {machine: entry for machine, entry in alike if entry.call == call}).items()
            listed += [Listed(_row(call, count, policy, entry), key, machine, is_counted) for machine, entry in on]
            listed += [] if on else [Listed(_row(call, count, policy, None), key, None, is_counted)]
    return sorted(listed, key=lambda each: importance(each.row))


def _row(call: Call, count: int, policy: Policy, entry: Entry | None) -> Row:
    """By the latest version of each candidate, with the fastest trials first."""
    if entry:
        latest = {trial.identity[:2]: trial for trial in entry.trials.values()}.values()
        entry = Entry(entry.call, entry.result, {trial.identity: trial for trial in latest})
    choice = choose(call, policy, entry)
    by_time = tuple(sorted(choice.trials, key=lambda trial: trial.time or math.inf))
    return dataclasses.replace(Row.of(choice, count, count * choice.time_saved), trials=by_time, note=None)
