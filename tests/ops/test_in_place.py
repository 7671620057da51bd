"""An op that changes its arguments does so once for each call, whoever serves it."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import results_at
from amdtune.integrations.inductor import backend
from tests.compiling import sites_in, without_inductor  # noqa: F401
from tests.fakes import only_row


def unseen_by_autograd(x):
    """As a kernel of Triton's works."""
    x.data.copy_(F.silu(x))
    return x


def train_batch_norm(x, running_mean, running_var, weight, bias, momentum, eps):
    return F.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)


SILUS = {"in_place": unseen_by_autograd, "pure": F.silu, "wrong": lambda x: x.add_(1)}


@pytest.mark.parametrize("on_miss", ["tune", "later", "record"])
@pytest.mark.parametrize("cost", [0.5, 2])
@pytest.mark.parametrize("kind", SILUS)
def test_silu_changes_its_input_once(fakes, intercept, kind, cost, on_miss):
    fakes.add("silu_", SILUS[kind], cost=cost)
    with amdtune.tuned(intercept=intercept, on_miss=on_miss) as scope:
        for rows in [40] * 3 + [70] * 12:  # a miss, hits, and a size that borrows
            whole = torch.randn(2, rows, 8)
            x, expected = whole[1], torch.stack([whole[0], whole[1] * whole[1].sigmoid()])
            assert F.silu(x, inplace=True) is x
            torch.testing.assert_close(whole, expected)
            amdtune.tune_pending()
    wins = kind != "wrong" and cost < 1 and on_miss != "record"
    assert any(row.backend == "fake" for row in scope.report().rows) == wins


def test_backward_notices_the_change(fakes):
    fakes.add("silu_", unseen_by_autograd)
    weight = torch.ones(8, requires_grad=True)
    with amdtune.tuned() as scope:
        for _ in range(2):
            loss = (weight * (x := torch.randn(8))).sum()
            F.silu(x, inplace=True)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert only_row(scope).backend == "fake"


def test_silu_in_training(fakes):
    fakes.add("silu_", unseen_by_autograd)
    x = torch.randn(4, 8, requires_grad=True)
    expected = torch.autograd.grad(F.silu(x * 2).sum(), x)
    with amdtune.tuned(intercept="dispatch") as scope:
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(F.silu(x * 2, inplace=True).sum(), x), expected)
    assert only_row(scope).backend == "fake"


def test_what_stock_refuses_to_change_raises(fakes, intercept):
    fakes.add("silu_", unseen_by_autograd)
    with amdtune.tuned(intercept=intercept):
        with torch.inference_mode():
            frozen = F.silu(torch.randn(4, 8), inplace=True)
        for x in (frozen, torch.randn(8).expand(4, 8), torch.randn(4, 8, requires_grad=True)):
            with pytest.raises(RuntimeError, match=r"inference tensor|single memory location|leaf Variable"):
                F.silu(x, inplace=True)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("cost", [0.5, 2])
def test_batch_norm_updates_its_running_statistics_once(fakes, results, intercept, cost, momentum):
    fakes.add("batch_norm_training", train_batch_norm, cost=cost)
    ours, stocks = (torch.nn.BatchNorm2d(4, momentum=momentum) for _ in range(2))
    images = [torch.randn(2, 4, side, side) + 1 for side in [6] * 3 + [8] * 12]
    with torch.no_grad():
        with amdtune.tuned(intercept=intercept) as scope:
            outputs = list(map(ours, images))
        torch.testing.assert_close(outputs, list(map(stocks, images)))
    torch.testing.assert_close(ours.state_dict(), stocks.state_dict())
    assert {row.backend for row in scope.report().rows} == {"fake" if cost < 1 else "stock"}
    assert len(results_at(results).entries) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("winner", ["fake", "torch"])
def test_batch_norm_serves_a_training_step(fakes, monkeypatch, however_small, winner, dtype):
    fakes.add("batch_norm_training", train_batch_norm)
    monkeypatch.setattr("amdtune.choice.beats_stock", lambda trial: trial.backend == winner)
    images = torch.randn(2, 3, 4, 6, 6, dtype=dtype, requires_grad=True)

    def train(layer):
        """Both forward passes come first: the second must not spoil what the first has saved."""
        loss = sum(layer(each).float().sin().sum() for each in images)
        return torch.autograd.grad(loss, [images, *layer.parameters()]), layer.state_dict()

    with amdtune.tuned(intercept="dispatch") as scope:
        results = train(torch.nn.BatchNorm2d(4))
    error = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(results, train(torch.nn.BatchNorm2d(4)), rtol=error, atol=error)
    assert [row.backend for row in scope.report().rows if row.op == "batch_norm_training"] == [winner]


def test_compiled_code_keeps_the_changes(fakes, graphs):
    fakes.add("silu_", unseen_by_autograd, cost=0.01), fakes.add("batch_norm_training", train_batch_norm, cost=0.01)

    def step(x, mean, variance):
        F.silu(x, inplace=True)
        return F.batch_norm(x, mean, variance, training=True)

    ours = [torch.randn(2, 4, 6, 6), torch.zeros(4), torch.ones(4)]
    stocks = [each.clone() for each in ours]
    result = torch.compile(step, backend=backend, fullgraph=True, options={"backends": ["fake"]})(*ours)
    torch.testing.assert_close([result, *ours], [step(*stocks), *stocks])
    assert sites_in(graphs) == []
    torch.compiler.reset()
