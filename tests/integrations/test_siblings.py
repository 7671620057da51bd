"""Linear layers of one input, which the backend of `torch.compile` runs as one product."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import results_at
from amdtune.inductor import worth
from amdtune.ops import OPS
from tests.compiling import compiled, fresh_dynamo, on_the_gpu_if_any, without_inductor  # noqa: F401
from tests.fakes import STOCK_SECONDS


@pytest.fixture(autouse=True)
def linear(fakes, monkeypatch):
    """Every product takes the same time, and a copy next to none."""
    monkeypatch.setattr(worth, "seconds_between_kernels", lambda _: 0.0)
    monkeypatch.setattr(worth, "seconds_to_copy_a_byte", lambda _: 1e-12)
    with torch.no_grad():
        fakes.add("scaled_dot_product_attention", cost=2)
        yield fakes.add(cost=2)


def operands(tokens=40):
    return torch.randn(2, tokens, 8), *(torch.randn(8, 8) / 3 for _ in range(3)), torch.randn(8)


def count(graphs, *verbs):
    return sum(str(node.target).startswith(tuple(f"aten.{verb}." for verb in verbs)) for node in graphs[0].graph.nodes)


def attend(*projections):
    heads = (each.view(len(each), -1, 2, 4).transpose(1, 2) for each in projections)
    return F.scaled_dot_product_attention(*heads)


def gated(y, z, x, a, b):
    return y * z + F.linear(x, a) * F.linear(x, b)


# Each with the number of products that are left.
PROGRAMS = {
    "attention": (lambda x, a, b, c, v: attend(F.linear(x, a, v), F.linear(x, b, v), F.linear(x, c, v)), 1),
    "scaled query": (lambda x, a, b, c, v: attend(F.linear(x, a) * 0.5, F.linear(x, b), F.linear(x, c)), 1),
    "other query": (lambda x, a, b, c, v: attend(F.linear(-x, a), F.linear(x, b), F.linear(x, c)), 2),
    "gate": (lambda x, a, b, c, v: F.silu(F.linear(x, a)) * F.linear(x, b), 1),
    "result changed": (lambda x, a, b, c, v: (F.linear(x, a).neg_().view(-1), F.linear(x, b).abs_()), 1),
    "two in a row": (lambda x, a, b, c, v: gated(y := F.linear(x, a), F.linear(x, b), y, b, c), 2),
    "one bias": (lambda x, a, b, c, v: F.linear(x, a, v) * F.linear(x, b), 2),
    "returned": (lambda x, a, b, c, v: (F.linear(x, a), F.linear(x, b)), 2),
    "product between": (lambda x, a, b, c, v: F.linear(x, a) * F.linear(-x, c) * F.linear(x, b), 3),
    "input changed": (lambda x, a, b, c, v: F.linear(x, a) * (x[0].neg_(), F.linear(x, b))[1], 2),
    "weight changed": (lambda x, a, b, c, v: F.linear(x, a) * (b[0].neg_(), F.linear(x, b))[1], 2),
    "computed weight": (lambda x, a, b, c, v: F.linear(x, a) * F.linear(x, b + c), 2),
}


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_which_layers_are_joined(graphs, name, grad_mode):
    (function, products), args = PROGRAMS[name], operands()
    copies = [each.clone() for each in args]
    with grad_mode():
        torch.testing.assert_close((compiled(function)(*args), args), (function(*copies), copies), check_stride=True)
    assert count(graphs, "mm", "addmm") == products


def test_attention_reads_the_slices_where_they_lie(fakes, graphs, results):
    pitches = []

    def attention(*args):
        pitches.append([each.stride(2) for each in args[:3]])
        return OPS["scaled_dot_product_attention"].stock(*args)

    fakes.add("scaled_dot_product_attention", attention)
    compiled(PROGRAMS["attention"][0])(*operands())
    assert pitches[-1] == [3 * 8] * 3
    assert len([key for _, key in results_at(results).entries if "attention" in key]) == 2  # dense, and as foreseen
    assert count(graphs, "clone") == 0


def test_layers_stay_apart_where_the_winner_of_attention_takes_no_slice(fakes, graphs, monkeypatch):
    monkeypatch.setattr(worth, "seconds_between_kernels", lambda _: 0.5 * STOCK_SECONDS)  # so a join gains half of one
    fakes.add("scaled_dot_product_attention", cost=0.1, supports=lambda query, *_: query.stride(2) == 8)
    compiled(PROGRAMS["attention"][0])(*operands())
    assert count(graphs, "addmm") == 3


def test_a_join_leaves_no_call_without_trials(graphs):
    function, args = PROGRAMS["attention"][0], operands()
    with amdtune.tuned(backends=["fake"]):
        function(*args)
        F.linear(args[0], torch.cat(args[1:4]), args[4].repeat(3))
    torch.testing.assert_close(compiled(function, on_miss="error")(*args), function(*args))


def test_layers_stay_apart_where_the_copy_of_their_weights_costs_more(graphs, monkeypatch):
    args = operands()
    monkeypatch.setattr(worth, "seconds_to_copy_a_byte", lambda _: 0.6 * STOCK_SECONDS / args[1].nbytes)
    compiled(PROGRAMS["gate"][0])(*args)
    assert count(graphs, "mm") == 2


def test_a_few_rows_bring_no_race_of_joined_weights(graphs, linear):
    compiled(PROGRAMS["gate"][0])(*operands(tokens=1))
    assert linear.last_shapes[1] == (8, 8)


def test_a_gradient_keeps_layers_apart(graphs):
    def function(x, a, b):
        frozen = F.linear(x, a)
        with torch.no_grad():
            return frozen * F.linear(x, b), frozen + 1

    x, a, b, *_ = operands()
    with torch.enable_grad():
        assert not any(each.requires_grad for each in compiled(function)(x, a, b.requires_grad_()))
    assert count(graphs, "mm") == 2


def test_inductor_follows_new_sizes_and_new_weights(results):
    diffusers = pytest.importorskip("diffusers.models.attention_processor")
    layer = diffusers.Attention(16, heads=2, dim_head=8, bias=True)
    function = compiled(layer, dynamic=True)
    for tokens in (40, 57):
        x = torch.randn(2, tokens, 16)
        torch.testing.assert_close(function(x), layer(x), check_stride=True)
        layer.to_k.weight.neg_()
    assert (48, 16) in [entry.call.args[1].shape for entry in results_at(results).entries.values()]
