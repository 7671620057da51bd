"""Fixtures for tests that compile. Inductor's C++ builds take seconds each, so most tests run without them."""

import pytest
import torch

from amdtune import _private
from amdtune.inductor import worth
from amdtune.integrations.inductor import backend


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def on_the_gpu_if_any(monkeypatch):
    """`torch.randn` and new modules go there. A default device would be a function mode, which Dynamo traces."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        # Dynamo would put a module's floats in tensors there too, and could then not read them.
        monkeypatch.setattr(torch._dynamo.config, "specialize_float", True)
    yield
    if torch.cuda.is_available():
        torch.set_default_tensor_type(torch.FloatTensor)


@pytest.fixture(name="graphs")
def without_inductor(monkeypatch):
    """AOTAutograd traces each graph as for Inductor, and it then runs eagerly. This lists the graphs."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    seen = []

    def compile_(graph, inputs, settings, edit=None):
        def inner(aten_graph, _):
            if edit:
                edit(aten_graph)
            seen.append(aten_graph)
            return make_boxed_func(aten_graph)

        return aot_autograd(fw_compiler=inner, keep_inference_input_mutations=True)(graph, inputs)

    monkeypatch.setattr(_private, "compile_with_inductor", compile_)
    return seen


@pytest.fixture(name="winners_get_sites")
def inductor_ties(monkeypatch):
    """Inductor ties with stock, and memory is as fast as can be."""
    monkeypatch.setattr(_private, "compile_alone", lambda function, _: lambda *args: None)
    monkeypatch.setattr(worth, "seconds_to_copy_a_byte", lambda _: 0.0)


def compiled(function, dynamic=None, **options):
    options = {"backends": ["fake"], **options}
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def sites_in(graphs):
    """The op of each."""
    nodes = (node for graph in graphs for node in graph.graph.nodes)
    return [node.args[1].split()[0] for node in nodes if str(node.target) == "amdtune.serve.default"]
