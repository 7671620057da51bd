import contextlib
from unittest import mock

import torch

import amdtune
from amdtune.forms.graph.replay import Replay

SETTLE = 14  # calls in which a race of forms ends
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def graphed(target, **policy):
    return amdtune.tuned(target, graph=True, backends=["fake"] if policy.pop("fake", 0) else ["torch"], **policy)


def verdict(decorated):
    return amdtune.report(decorated).whole_calls[0]


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def settle(decorated, *args, **kwargs):
    for _ in range(SETTLE):
        result = decorated(*args, **kwargs)
    return result


@contextlib.contextmanager
def counting_replays():
    replays, run = [], Replay.__call__

    def counted(self, arguments):
        replays.append(None)
        return run(self, arguments)

    with mock.patch.object(Replay, "__call__", counted):
        yield replays
