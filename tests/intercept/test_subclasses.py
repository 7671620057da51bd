"""Weights that a tensor subclass holds, and torch's causal masks, which are a subclass too."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import amdtune
from amdtune.intercept.subclasses import ITS_OWN_KERNELS
from tests.fakes import calls_in, only_row

aten = torch.ops.aten
x, w, bias = torch.randn(2, 16, 32), torch.randn(48, 32), torch.randn(48)
GRAD_MODES = pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])


class Quantised(torch.Tensor):
    """Built as ComfyUI's fp8 tensors are: it has no memory of its own, and works inside the dispatcher."""

    @staticmethod
    def __new__(cls, data, scale):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.float32, device=data.device)

    def __init__(self, data, scale):
        self.packed, self.scale = data, scale

    @classmethod
    def of(cls, tensor):
        return cls((tensor * 8).to(torch.float8_e4m3fn), torch.tensor(1 / 8))

    def unpacked(self):
        return self.packed.float() * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.t.default:
            return cls(args[0].packed.t(), args[0].scale)
        if func in (aten.mm.default, aten.linear.default) and all(isinstance(each, cls) for each in args):
            a, b = args[0], args[1] if func is aten.mm.default else cls(args[1].packed.t(), args[1].scale)
            return cls.multiply(a, b)
        return func(*tree_map_only(cls, cls.unpacked, args), **kwargs or {})

    @staticmethod
    def multiply(a, b):
        return torch._scaled_mm(a.packed, b.packed, a.scale, b.scale, out_dtype=torch.float32)


class Tagged(torch.Tensor):
    """Built as GGUF's tensors are: its memory is plain."""


@GRAD_MODES
@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("linear", lambda: (x, Quantised.of(w), bias)),
        ("scaled_mm", lambda: (Quantised.of(x[0]), Quantised.of(w))),
        ("linear", lambda: (x, w.as_subclass(Tagged), bias.as_subclass(Tagged))),
    ],
    ids=["unpacked", "fp8", "plain_memory"],
)
def test_the_product_inside_a_subclass_is_tuned(fakes, intercept, grad_mode, op, operands):
    seen, stock = set(), amdtune.ops.OPS[op].stock
    fake = fakes.add(op, lambda *args: seen.update(map(type, filter(torch.is_tensor, args))) or stock(*args))
    with grad_mode():
        args = operands()
        expected = F.linear(*args)
        with amdtune.tuned(intercept=intercept, backends=["fake"]) as scope:
            result = F.linear(*args)
            assert calls_in(fake, lambda: F.linear(*args)) == 1
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected)
    assert (only_row(scope).op, only_row(scope).calls, seen) == (op, 2, {torch.Tensor})


def test_a_weight_that_changes_inside_its_subclass_is_read_anew(fakes, intercept):
    fakes.add()
    weight = Quantised.of(w)
    with amdtune.tuned(intercept=intercept):
        before = F.linear(x, weight)
        weight.scale = weight.scale * 2
        torch.testing.assert_close(F.linear(x, weight), 2 * before)


def test_gradients_pass_through_a_quantised_layer(fakes, intercept):
    fakes.add()
    fakes.add("matmul")
    rows, weight = x.clone().requires_grad_(), Quantised.of(w)
    with amdtune.tuned(intercept=intercept):
        F.linear(rows, weight).sum().backward()
    torch.testing.assert_close(rows.grad, weight.unpacked().sum(0).expand_as(rows))


@GRAD_MODES
def test_the_report_names_a_subclass_that_has_its_own_kernel(monkeypatch, intercept, grad_mode):
    monkeypatch.setattr(Quantised, "multiply", lambda a, b: (a.unpacked()[:, :, None] * b.unpacked()).sum(1))
    with grad_mode(), amdtune.tuned(intercept=intercept) as scope:
        for _ in range(3):
            F.linear(Quantised.of(x[0]), Quantised.of(w))
    assert [(each.reason, each.calls) for each in scope.report().passed_on] == [(ITS_OWN_KERNELS, 3)]


def test_another_mode_still_sees_the_call_on_the_subclass(fakes):
    fake = fakes.add()
    with amdtune.tuned(), FlopCounterMode(display=False) as counter:
        F.linear(x, Quantised.of(w))
    assert (counter.get_total_flops(), fake.calls) == (2 * x.numel() * len(w), 0)


def attend(device, queries, keys, variant="causal_lower_right", **options):
    from torch.nn.attention import bias

    torch.manual_seed(keys)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    query, key, value = (torch.randn(2, 4, n, 32, dtype=dtype, device=device) for n in (queries, keys, keys))
    return F.scaled_dot_product_attention(query, key, value, getattr(bias, variant)(queries, keys), **options)


@pytest.mark.parametrize(
    ("op", "queries", "variant"),
    [
        ("attention_lower_right", 5, "causal_lower_right"),
        ("scaled_dot_product_attention", 5, "causal_upper_left"),
        ("scaled_dot_product_attention", 40, "causal_lower_right"),
    ],
)
def test_torchs_causal_masks_are_tuned(fakes, intercept, device, op, queries, variant):
    """A dispatch mode sees the kernel that torch chooses, which on a CPU gets the mask written out."""
    op = "scaled_dot_product_attention" if (intercept, device.type) == ("dispatch", "cpu") else op
    fakes.add(op)
    with torch.no_grad(), amdtune.tuned(intercept=intercept, backends=["fake"]) as scope:
        results = [attend(device, queries, 40, variant, scale=0.3) for _ in range(2)]
    expected = attend(device, queries, 40, variant, scale=0.3)
    torch.testing.assert_close(results, [expected] * 2, rtol=2e-3, atol=2e-3)
    assert (only_row(scope).op, only_row(scope).backend) == (op, "fake")


def test_a_candidate_of_plain_attention_never_gets_the_lower_right_mask(fakes, device):
    plain = fakes.add("scaled_dot_product_attention")
    fakes.add("attention_lower_right")
    with amdtune.tuned(backends=["fake"]) as scope:
        results = [attend(device, 20, keys) for keys in (40, 100)]
    torch.testing.assert_close(results, [attend(device, 20, keys) for keys in (40, 100)])
    assert (plain.calls, sorted(row.borrowed for row in scope.report().rows)) == (0, [False, True])


@pytest.mark.filterwarnings("ignore:Lower right")
def test_what_stock_makes_of_an_odd_causal_mask_stays(fakes, device):
    fake = fakes.add("attention_lower_right")
    with amdtune.tuned():
        torch.testing.assert_close(attend(device, 9, 4).shape, (2, 4, 9, 32))
        with pytest.raises(ValueError, match="causal=True"):
            attend(device, 4, 9, is_causal=True)
    assert not fake.calls
