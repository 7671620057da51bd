"""What interception costs for one call, beyond what any function mode costs."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import amdtune

CALLS = 2000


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


def repeated(context, call):
    def run():
        with context:
            for _ in range(CALLS):
                call()

    return run


@pytest.mark.parametrize("name", calls_on("cpu"))
@torch.inference_mode()
def test_cost_of_a_call(name, device, versus, figures):
    call = calls_on(device)[name]
    ours, empty = versus(repeated(amdtune.tuned(), call), repeated(EmptyMode(), call), rounds=41)
    figures("microseconds a call", name, empty_mode=empty / CALLS * 1e6, amdtune_adds=(ours - empty) / CALLS * 1e6)


@torch.inference_mode()
def test_cost_of_a_hit_on_a_winner(device, versus, figures, fakes):
    """The winner is stock's own function, so that only the way to it differs."""
    fake = fakes.add("linear", name="winner")
    call, scope = calls_on(device)["hit (linear)"], amdtune.tuned(backends=["fake"])
    with scope:
        call()
    fake.handle.remove()
    handle = amdtune.register("linear", F.linear, backend="fake", name="winner")  # it inherits the fake's trial
    ours, empty = versus(repeated(scope, call), repeated(EmptyMode(), call), rounds=41)
    handle.remove()
    assert scope.report().rows[0].backend == "fake"
    figures(
        "microseconds a call", "hit (winner)", empty_mode=empty / CALLS * 1e6, amdtune_adds=(ours - empty) / CALLS * 1e6
    )
