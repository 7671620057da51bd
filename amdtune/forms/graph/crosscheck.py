"""Comparing a replay with an eager call, on a GPU whose captures may leave work out without an error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.graph.replay import Replay
from amdtune.forms.graph.tensors import as_dtype, bytes_of

_TOLERANCE = 0.05  # of the result's norm: a model may take other kernels under capture
_PATIENCE = 16  # a check on the captured input shows little, so another follows after this many times as many replays


class Crosscheck:
    def __init__(self, captured: Sequence[Tensor]) -> None:
        self._captured_input = _digest(captured)
        self.due, self.is_done = 0, False  # the first is a number of replays

    def run(self, replay: Replay, arguments: Arguments, eagerly: Callable[[], Any]) -> tuple[Any, bool]:
        """The eager result, and whether the graph may stay. One that changes memory cannot run as well, and stays."""
        memory = [tensor for tensor in replay.tensors() if tensor.device == replay.gpu.device]

        def effects() -> list[Any]:
            return [_digest(arguments.tensors), _digest(memory), replay.gpu.random_position()]

        before, result = effects(), eagerly()
        if effects() != before:
            self.is_done = True
            return result, True
        self.due, self.is_done = (replay.replays + 1) * _PATIENCE, before[0] != self._captured_input
        with _private.without_function_modes():
            replayed = replay(arguments)
        with _private.unobserved():
            pairs = zip(_private.tree_flatten(replayed)[0], _private.tree_flatten(result)[0], strict=False)
            try:
                return result, all(_agree(ours, eager) for ours, eager in pairs if isinstance(eager, Tensor))
            except torch.OutOfMemoryError:
                return result, False


def _digest(tensors: Sequence[Tensor]) -> list[Any]:
    with _private.unobserved():
        digest = []
        for tensor in tensors:
            memory = bytes_of(tensor)
            words = as_dtype(memory, torch.int32)
            digest += [part.sum(dtype=torch.int32) for part in (words, words[::3], memory[-3:])]
        places = [(tensor.storage_offset(), tensor.stride()) for tensor in tensors]
        return [*places, *(torch.stack(digest).tolist() if digest else ())]


def _agree(ours: Any, eager: Tensor) -> bool:
    if not isinstance(ours, Tensor) or ours.shape != eager.shape:
        return False
    if not (eager.is_floating_point() or eager.is_complex()):
        return torch.equal(ours, eager)
    wide = torch.complex64 if eager.is_complex() else torch.float32
    ours, eager = ours.to(wide), eager.to(wide)
    finite = eager.isfinite()
    error, size = (ours - eager).where(finite, 0).norm(), eager.where(finite, 0).norm()
    return torch.equal(ours.isfinite(), finite) and bool(error <= _TOLERANCE * size)
