"""Decorated functions and modules."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from tests.fakes import only_row

x, w = torch.randn(4, 8), torch.randn(6, 8)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 6)

    def forward(self, x, scale=1.0):
        return self.layer(x) * scale


def test_functions_methods_and_classes(fakes):
    fakes.add()

    @amdtune.tuned
    def function(x):
        """Its own words."""
        return F.linear(x, w)

    class WithMethod(Net):
        @amdtune.tuned(backends=["fake"])
        def forward(self, x):
            return self.layer(x)

    @amdtune.tuned
    class WholeClass(Net):
        pass

    for decorated in (function, WithMethod(), WholeClass()):
        decorated(x)
        assert only_row(decorated).backend == "fake"
    assert function.__doc__ == "Its own words."
    assert only_row(WholeClass).calls == 1
    with pytest.raises(ValueError, match="Net is not decorated"):
        amdtune.report(Net())
    with pytest.raises(TypeError, match="keywords"):
        amdtune.tuned(["torch"])


def test_a_decorated_module_is_the_same_object(fakes):
    model = Net()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert amdtune.tuned(model) is model
    assert isinstance(model, Net)
    assert (type(model).__name__, list(model.state_dict())) == ("Net", keys)
    assert inspect.signature(model.forward) == signature
    assert "_amdtune_account" not in vars(Net())


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m._replicate_for_data_parallel()],
)
def test_copies_stay_tuned_and_use_their_own_weights(fakes, duplicate):
    fake, model = fakes.add(), amdtune.tuned(Net(), backends=["fake"])
    model(x)
    other = duplicate(model)
    other._modules = {"layer": nn.Linear(8, 6)}
    calls = fake.calls
    assert torch.equal(other(x), other.layer(x))
    assert fake.calls == calls + 1


def test_a_forward_on_the_instance_is_covered(fakes):
    model = Net()
    model.forward = lambda x: F.linear(x, w)
    amdtune.tuned(amdtune.tuned(model, backends=["stock"]))(x)
    assert only_row(model).op == "linear"


@pytest.mark.parametrize("target", [Net, lambda: lambda x: F.linear(x, w)])
def test_decorating_again_replaces_the_policy(fakes, target):
    fakes.add()
    decorated = amdtune.tuned(amdtune.tuned(target(), backends=["stock"]), backends=["fake"])
    decorated(x)
    assert only_row(decorated).backend == "fake"
