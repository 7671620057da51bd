"""Whatever is decorated goes on doing all that it did."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import amdtune

x = torch.randn(4, 8)
record = functools.partial(amdtune.tuned, on_miss="record")  # it intercepts every call
DUPLICATES = {"deepcopy": copy.deepcopy, "pickle": lambda each: pickle.loads(pickle.dumps(each))}
duplicates = pytest.mark.parametrize("duplicate", DUPLICATES.values(), ids=DUPLICATES)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def intercepted(decorated, run=None):
    """How many tunable calls the decorator sees in one run."""
    before = sum(row.calls for row in amdtune.report(decorated).rows)
    (run or decorated)(x)
    return sum(row.calls for row in amdtune.report(decorated).rows) - before


@dataclasses.dataclass
class Projection:
    weight: torch.Tensor

    def __call__(self, x):
        return F.linear(x, self.weight)

    async def later(self, x):
        return self(x)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)

    def reconstruct(self, x):
        return self.layer(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [torch.jit.script, lambda layer: torch.jit.trace(layer, x)], ids=["script", "trace"])
def test_a_script_module_runs_and_is_copied_and_saved(make):
    layer = nn.Linear(8, 8)
    model = record(make(layer), intercept="dispatch")
    torch.jit.save(model, stream := io.BytesIO())
    for each in model, copy.deepcopy(model), torch.jit.load(io.BytesIO(stream.getvalue())):
        torch.testing.assert_close(each(x), layer(x))
    assert "linear" in str(model.graph)
    assert intercepted(model) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_decorated_module_can_be_scripted_and_traced():
    model = amdtune.tuned(nn.Sequential(nn.Linear(8, 8)))
    for each in torch.jit.script(model), torch.fx.symbolic_trace(model):
        torch.testing.assert_close(each(x), model[0](x))


@duplicates
def test_a_callable_with_no_hash_keeps_its_attributes_and_is_copied(fakes, duplicate):
    projection = Projection(torch.randn(8, 8))
    decorated = amdtune.tuned(amdtune.tuned(projection, backends=["stock"]))
    decorated.weight = weight = torch.randn(6, 8)
    assert decorated.weight is projection.weight is weight
    other = duplicate(decorated)
    other.weight.mul_(2)
    for _ in range(3):
        torch.testing.assert_close((decorated(x), other(x)), (x @ weight.t(), 2 * x @ weight.t()))
    for each in decorated, other:
        (whole_call,) = amdtune.report(each).whole_calls
        assert (whole_call.callable, [row.op for row in amdtune.report(each).rows]) == ("Projection", ["linear"])


def test_a_bound_coroutine_is_still_one():
    decorated = record(Projection(torch.randn(8, 8)).later)
    assert inspect.iscoroutinefunction(decorated)
    assert (decorated.__name__, list(inspect.signature(decorated).parameters)) == ("later", ["x"])
    assert intercepted(decorated, lambda x: asyncio.run(decorated(x))) == 1


def test_in_a_class_only_what_was_a_method_is_one():
    class Holder:
        by_object = record(Projection(torch.randn(8, 8)))
        by_builtin = record(torch.neg)
        cached = record(functools.cache(lambda self, x: (self, x)))

    holder = Holder()
    assert (holder.by_object(x).shape, holder.by_builtin(x).shape, holder.cached(1)) == (x.shape, x.shape, (holder, 1))


@pytest.mark.parametrize("decorate_first", [False, True])
def test_parametrizations_come_and_go(decorate_first):
    model = nn.Linear(8, 8)
    model = (
        parametrizations.weight_norm(record(model)) if decorate_first else record(parametrizations.weight_norm(model))
    )
    expected = model(x)
    assert intercepted(model) == intercepted(copy.deepcopy(model)) == 1
    parametrize.remove_parametrizations(model, "weight")
    torch.testing.assert_close(model(x), expected)
    assert (type(model).__name__, intercepted(model)) == ("Linear", 1)


def test_a_lazy_module_stays_decorated_when_it_takes_shape():
    model = record(nn.LazyLinear(8))
    assert [intercepted(model) for _ in range(2)] == [1, 1]
    assert type(model).__name__ == "Linear"


@duplicates
def test_a_graph_module_is_recompiled_and_copied(duplicate):
    layer = nn.Linear(8, 8)
    model = record(torch.fx.symbolic_trace(nn.Sequential(layer, nn.Identity())))
    model(x)
    last = [node for node in model.graph.nodes if node.op == "call_module"][-1]
    last.op, last.target = "call_function", torch.neg
    model.recompile()
    for each in model, duplicate(model):
        torch.testing.assert_close(each(x), -layer(x))
        assert intercepted(each) == 1


@duplicates
def test_a_compiled_module_is_copied(duplicate):
    layer = nn.Linear(8, 8)
    model = duplicate(amdtune.tuned(torch.compile(layer, backend="eager"), budget=7))
    torch.testing.assert_close(model(x), layer(x))
    assert len(amdtune.report(model).whole_calls) == 1


def test_a_decorated_module_compiles_whole():
    class Stateful(Autoencoder):
        def forward(self, x):
            self.last = self.decode(x)
            return self.last

        def decode(self, x):
            return self.layer(x)

    model = amdtune.tuned(Stateful())
    model.layer.forward = amdtune.tuned(model.layer.forward)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model.last)


@duplicates
def test_a_copy_with_a_decorated_method_runs_its_own_weights(duplicate):
    vae = Autoencoder()
    vae.reconstruct = record(vae.reconstruct)
    expected, other = vae.reconstruct(x), duplicate(vae)
    other.layer.weight.mul_(2)
    torch.testing.assert_close((vae.reconstruct(x), other.reconstruct(x)), (expected, 2 * expected))
    assert intercepted(other.reconstruct) == 1


@duplicates
@pytest.mark.parametrize("decorate_first", [False, True])
def test_a_decorator_outlives_offload_hooks(decorate_first, duplicate):
    """diffusers renews its hooks after each call of a pipeline."""
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(8, 8))
    _, hook = accelerate.cpu_offload_with_hook(record(model) if decorate_first else model, "cpu")
    record(model)
    for _ in range(3):
        assert intercepted(model) == 1
        hook.remove()
        assert intercepted(model) == 1
        _, hook = accelerate.cpu_offload_with_hook(model, "cpu")
    assert intercepted(record(model)) == 1
    hook.remove()
    other = duplicate(model)
    other[0].weight.zero_(), other[0].bias.zero_()
    assert (intercepted(other), other(x).any(), model(x).any()) == (1, False, True)


def test_a_patched_forward_makes_one_whole_call(fakes):
    model = amdtune.tuned(nn.Linear(8, 8))
    forward = model.forward
    model.forward = lambda x: F.gelu(forward(x))
    model(x)
    report = amdtune.report(model)
    assert ({row.op for row in report.rows}, len(report.whole_calls)) == ({"linear", "gelu"}, 1)
