"""Described calls that wait for a race, the costliest first."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from amdtune.ops import OPS, Call, key_of

_MULTIPLY_ADDS_PER_BYTE = 100  # about where a GPU's arithmetic takes as long as its memory traffic


def rough_cost(call: Call) -> int:
    """In bytes of memory traffic, before anything is timed."""
    return max(OPS[call.op].work(*call.args) // _MULTIPLY_ADDS_PER_BYTE, sum(spec.nbytes for spec in call.tensors))


class Batch(NamedTuple):
    """Calls that one worker takes in turn. Those that share a key are in one batch, so the key is raced once."""

    calls: Sequence[Call]
    device: torch.device  # with no index, any of its type


class Queue:
    def __init__(self) -> None:
        self._costs: Counter[tuple[Call, torch.device]] = Counter()

    def add(self, call: Call, device: torch.device, count: int = 1) -> None:
        self._costs[call, device] += count * rough_cost(call)

    def batches(self) -> list[Batch]:
        by_key: defaultdict[tuple[str, torch.device], list[Call]] = defaultdict(list)
        for (call, device), _ in self._costs.most_common():
            by_key[key_of(call), device].append(call)
        batches = [Batch(calls, device) for (_, device), calls in by_key.items()]
        return sorted(batches, key=lambda batch: -sum(self._costs[call, batch.device] for call in batch.calls))
