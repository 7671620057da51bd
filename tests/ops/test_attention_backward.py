"""Attention's backward pass gives stock's gradients, whoever serves it."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import amdtune
from amdtune import _private
from amdtune.ops import attention_backward, attention_training, training
from tests.fakes import calls_in

FORMS = {
    "plain": (40, {}),
    "causal": (24, {"is_causal": True, "scale": 0.4}),
    "masked": (32, {"attn_mask": torch.arange(24 * 32).view(24, 32) % 37 > 31}),
    "grouped": (24, {"enable_gqa": True}),
}


@pytest.mark.parametrize("winner", ["torch", "stock"])
@pytest.mark.parametrize("form", FORMS)
def test_the_gradients_are_stocks(fakes, however_small, monkeypatch, device, form, winner):
    if form == "grouped" and device.type == "cpu" and torch.__version__ < "2.10":
        pytest.skip("stock may take the math kernel")
    monkeypatch.setattr("amdtune.choice.beats_stock", lambda trial: trial.backend == winner != "stock")
    monkeypatch.setattr(attention_backward, "_SCORES_AT_ONCE", 2000)
    (keys, options), heads = FORMS[form], 2 if form == "grouped" else 4
    options = {name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()}
    dtype, error = (torch.float32, 1e-4) if device.type == "cpu" else (torch.float16, 2e-2)

    def gradients(batch):
        torch.manual_seed(batch)
        shapes = (batch, 4, 24, 16), *[(batch, heads, keys, 16)] * 2
        operands = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return torch.autograd.grad(F.scaled_dot_product_attention(*operands, **options).sin().sum(), operands)

    with amdtune.tuned(intercept="dispatch", ops=["attention_backward"]) as scope:
        results = [gradients(batch) for batch in (2, 2, 3)]  # a miss, a hit, and a size that borrows
    expected = [gradients(batch) for batch in (2, 2, 3)]
    torch.testing.assert_close(results, expected, rtol=0, atol=error, check_stride=device.type == "cpu")
    assert [row.backend for row in scope.report().rows] == [winner] * 2


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_gpus_operators_are_read_and_called_by_their_schemas(kernel):
    """On meta tensors, which check the arguments and give results of the right shapes."""
    operator = getattr(_private, f"{kernel}_backward").default
    query, key, value = (torch.empty(2, 4, 32, 16, dtype=torch.float16, device="meta") for _ in range(3))
    out, sums = attention_training.fused_forward(kernel, query, key, value, None, True, 0.5)[:2]
    given = {"query": query, "key": key, "value": value, "out": out, "logsumexp": sums, "is_causal": True}
    given |= {"grad_out": (grad := out.clone()), "grad_out_": grad, "grad_input_mask": [True] * 3 + [False]}
    args = [given.get(each.name) for each in _private.schema_of(operator).arguments if not each.kwarg_only]
    call = training.STEPS[id(operator)](*args, scale=0.5).args
    assert list(map(id, call[:6])) == list(map(id, (grad, query, key, value, out, sums)))
    assert call[6:] == (None, True, 0.5, kernel)
    assert attention_backward.ATTENTION_BACKWARD.stock(*call).shape == (2, 4, 3 * math.prod(query.shape[2:]))


@pytest.mark.parametrize("form", ["plain", "causal", "grouped"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_stocks_backward_pass_follows_a_winners_forward_pass(fakes, device, form, checkpointed):
    if form == "grouped" and device.type == "cpu" and torch.__version__ < "2.10":
        pytest.skip("stock may take the math kernel")
    fake, inference = fakes.add("attention_training"), fakes.add("scaled_dot_product_attention")
    (keys, options), heads = FORMS[form], 2 if form == "grouped" else 4
    dtype, error = (torch.float32, 1e-4) if device.type == "cpu" else (torch.float16, 2e-2)
    attend = partial(F.scaled_dot_product_attention, **options)
    attend = partial(checkpoint, attend, use_reentrant=False) if checkpointed else attend

    def results(batch):
        torch.manual_seed(batch)
        shapes = (batch, 4, 24, 16), *[(batch, heads, keys, 16)] * 2
        operands = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        return (out := attend(*operands)), torch.autograd.grad(out.sin().sum(), operands)

    with amdtune.tuned(intercept="dispatch", backends=["fake"]) as scope:
        ours = [results(batch) for batch in (2, 2, 3)]
        assert calls_in(fake, lambda: results(2)) == 1 + checkpointed
    torch.testing.assert_close(ours, [results(batch) for batch in (2, 2, 3)], rtol=0, atol=error, check_stride=True)
    assert (inference.calls, [row.backend for row in scope.report().rows][:2]) == (0, ["fake"] * 2)


@pytest.mark.parametrize(
    ("rewrite", "expected"),
    [
        (lambda sums: sums / math.log(2), (math.log(2), 1, 3)),
        (lambda sums: F.pad(sums, (0, -sums.shape[2] % 32), value=math.inf), (1, 32, 3)),
        (lambda sums: sums[..., None], (1, 1, 4)),
        (lambda sums: -sums, None),
    ],
    ids=["base_2", "padded", "column", "unknown"],
)
def test_a_kernels_way_to_write_the_log_sum_exp_is_learnt_from_it(monkeypatch, rewrite, expected):
    forward = attention_training.fused_forward
    monkeypatch.setattr(attention_training, "fused_forward", lambda *args: (None, rewrite(forward(*args)[1])))
    dialect = attention_training.dialect_of.__wrapped__("flash", torch.float32, torch.device("cpu"))
    assert (dialect and dialect[:3]) == expected
    if dialect:
        natural = torch.randn(2, 3, 40)
        torch.testing.assert_close(dialect.write(natural), rewrite(natural))
        torch.testing.assert_close(dialect.read(rewrite(natural), 40), natural)
