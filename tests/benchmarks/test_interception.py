"""What interception costs for one call, beyond what any function mode costs."""

import contextlib
import operator
import statistics
import timeit

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import amdtune

CALLS, ROUNDS = 100, 600


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def calls_on(device):
    dtype = torch.float32 if str(device) == "cpu" else torch.float16  # what models run in
    x, weight, bias, gain, image, filters = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in [(2, 4), (4, 4), (4,), (4,), (1, 4, 3, 3), (4, 4, 1, 1)]
    )
    return {
        "other op (neg)": lambda: x.neg(),
        "other op (shape)": lambda: x.shape,
        "hit (linear)": lambda: F.linear(x, weight, bias),
        "hit (matmul)": lambda: x @ weight,
        "hit (layer_norm)": lambda: F.layer_norm(x, (4,), gain, bias),
        "hit (conv2d)": lambda: F.conv2d(image, filters, bias, (1, 1), (0, 0), (1, 1), 1),
    }


@pytest.fixture
def added_cost(benchmark, figures):
    """A shared host's speed drifts by more than the figure. So rounds are short, and each has its own baseline."""

    def measure(name, scope, call):
        calls, empty, inside = timeit.Timer(call), [], contextlib.ExitStack()

        def time_baseline_and_enter():
            inside.close()
            with EmptyMode():
                call()
                empty.append(calls.timeit(CALLS))
            inside.enter_context(scope)
            call()

        with inside:
            benchmark.pedantic(lambda: calls.timeit(CALLS), setup=time_baseline_and_enter, rounds=ROUNDS)
        added = map(operator.sub, benchmark.stats.stats.data, empty)
        baseline, ours = (statistics.median(seconds) / CALLS * 1e6 for seconds in (empty, added))
        figures("microseconds a call", name, empty_mode=baseline, amdtune_adds=ours)

    return measure


@pytest.mark.parametrize("name", calls_on("cpu"))
@torch.inference_mode()
def test_cost_of_a_call(name, device, added_cost):
    added_cost(name, amdtune.tuned(), calls_on(device)[name])


@torch.inference_mode()
def test_cost_of_a_hit_on_a_winner(device, added_cost, fakes):
    """The winner is stock's own function, so that only the way to it differs."""
    fake = fakes.add("linear", name="winner")
    call, scope = calls_on(device)["hit (linear)"], amdtune.tuned(backends=["fake"])
    with scope:
        call()
    fake.handle.remove()
    handle = amdtune.register("linear", F.linear, backend="fake", name="winner")  # it inherits the fake's trial
    added_cost("hit (winner)", scope, call)
    handle.remove()
    assert scope.report().rows[0].backend == "fake"
