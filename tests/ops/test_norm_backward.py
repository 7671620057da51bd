"""The norms' backward passes give stock's gradients, whoever serves them."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune import _private
from amdtune.ops import OPS, norm_backward
from tests.fakes import only_row, trial_of

NORMS = {
    "group_norm": lambda x, weight, bias: F.group_norm(x, 4, weight, bias),
    "batch_norm": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x.movedim(1, -1), (8,), weight, bias),
    "rms_norm": lambda x, weight, bias: F.rms_norm(x.movedim(1, -1), (8,), weight) + bias,
}
TRAINED = {"all": (0, 1, 2), "input": (0,), "input_and_bias": (0, 2)}


def gradients(norm, device, trained=(0, 1, 2), batch=2, layout=torch.contiguous_format, **options):
    torch.manual_seed(batch)
    x = torch.randn(batch, 8, 5, 6, device=device).contiguous(memory_format=layout)
    operands = [x, *torch.randn(2, 8, device=device)]
    leaves = [operands[place].requires_grad_() for place in trained]
    loss = NORMS[norm](*operands).sin().sum()
    return torch.autograd.grad(loss, leaves, **options), leaves


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("trained", TRAINED.values(), ids=TRAINED)
@pytest.mark.parametrize("norm", NORMS)
def test_the_gradients_are_stocks(fakes, however_small, monkeypatch, device, norm, trained, layout):
    """On a GPU our kernels serve. Elsewhere, a candidate that leaves the parameters to amdtune."""
    if norm == "rms_norm" and not (device.type == "cuda" and _private.fused_rms_norm_backward):
        pytest.skip("stock writes it out in pointwise ops")
    op, winner = f"{norm}_backward", "triton" if device.type == "cuda" else "fake"
    fakes.add(op)
    monkeypatch.setattr("amdtune.choice.beats_stock", lambda trial: trial.backend == winner)
    monkeypatch.setattr(norm_backward, "_ELEMENTS_AT_ONCE", 200)
    with amdtune.tuned(intercept="dispatch", ops=[op], backends=[winner]) as scope:
        results = [gradients(norm, device, trained, batch, layout)[0] for batch in (2, 2, 3)]  # miss, hit, borrowed
    expected = [gradients(norm, device, trained, batch, layout)[0] for batch in (2, 2, 3)]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    assert [row.backend for row in scope.report().rows] == [winner] * 2, scope.report().rows[0].trials


@pytest.mark.parametrize("norm", ["group_norm", "batch_norm", "layer_norm"])
def test_a_gradient_can_be_differentiated_again(fakes, device, norm):
    def second():
        first, leaves = gradients(norm, device, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    fakes.add(f"{norm}_backward")
    with amdtune.tuned(intercept="dispatch", ops=[f"{norm}_backward"], backends=["fake"]):
        result = second()
    torch.testing.assert_close(result, second(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("factor", "winner"), [(1, "mine"), (1.01, "stock")])
def test_a_candidates_own_parameter_gradients_are_checked(fakes, factor, winner):
    op = OPS["group_norm_backward"]
    fake = fakes.add(op.name, backend="mine", name="fused")
    fake.with_statistics = lambda *args: (fake(*args), *(factor * each for each in op.statistics(*args)))
    with amdtune.tuned(intercept="dispatch", ops=[op.name]) as scope:
        gradients("group_norm", "cpu")
    assert only_row(scope).backend == winner
    assert (trial_of(only_row(scope), "fused").error > 1e-3) == (winner == "stock")


def test_the_report_says_why_a_backward_pass_is_left_to_stock():
    x, ones = torch.randn(2, 8, 5, requires_grad=True), torch.ones(8)
    with amdtune.tuned(intercept="dispatch", ops=["batch_norm_backward", "group_norm_backward"]) as scope:
        F.batch_norm(x, ones, ones).sum().backward()
        F.group_norm(x.detach(), 2, ones.clone().requires_grad_()).sum().backward()
    assert {row.note for row in scope.report().rows} == {"its statistics are frozen", "the input needs no gradient"}
