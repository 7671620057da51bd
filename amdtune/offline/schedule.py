"""Which calls are tuned where, and in what order."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from amdtune.offline.pool import Task
from amdtune.ops import OPS, Call, key_of

_MULTIPLY_ADDS_PER_BYTE = 100  # about where a GPU's arithmetic takes as long as its memory traffic


def local_devices() -> list[torch.device]:
    return [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]


def tasks_for(counts: Mapping[Call, int], device_types: Collection[str]) -> list[Task]:
    """The costliest first. A call goes to its own kind of device if there is one, and else to the first kind."""
    by_key: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
    costs = {call: count * _cost(call) for call, count in counts.items()}
    for call in sorted(counts, key=costs.__getitem__, reverse=True):
        by_key[key_of(call), call.device if call.device in device_types else next(iter(device_types))].append(call)
    tasks = [Task(calls, device_type) for (_, device_type), calls in by_key.items()]
    return sorted(tasks, key=lambda task: -sum(costs[call] for call in task.calls))


def _cost(call: Call) -> int:
    return max(OPS[call.op].work(*call.args) // _MULTIPLY_ADDS_PER_BYTE, sum(spec.nbytes for spec in call.tensors))
