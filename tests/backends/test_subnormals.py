"""On gfx90a, only stock keeps fp16 gradients that are subnormal."""

import dataclasses

import pytest
import torch

import amdtune
from amdtune import _private
from amdtune.backends import offers, subnormals
from amdtune.backends.torch.routes import ROUTES
from amdtune.kernels.chip import amd_chip
from amdtune.ops import OPS, switches
from amdtune.ops.cases import cases
from tests.contract import sample_of
from tests.pretend import CPU


def in_backward():
    return torch._C._current_graph_task_id() >= 0


@pytest.fixture
def chip(monkeypatch, however_small):
    monkeypatch.setattr(subnormals, "why_not_rocm", lambda _: None)
    monkeypatch.setattr(_private, "is_rocm_backward_pass", in_backward)
    return lambda arch: monkeypatch.setattr(subnormals, "chip_of", lambda device: amd_chip(device, arch, 104))


@pytest.mark.parametrize(("arch", "served"), [("gfx90a", 1), ("gfx942", 3)])
def test_a_forward_winner_does_not_serve_the_same_product_in_backward(chip, arch, served, fakes, monkeypatch):
    chip(arch)
    fast = fakes.add("matmul")
    fast.handle.remove()
    for op in ("matmul", "linear"):
        monkeypatch.setitem(ROUTES, op, [])
    ROUTES["matmul"].append(amdtune.backends.Candidate.of(fast, "torch", "fast", "1"))
    (backward,) = (each for each in switches.GEMM[torch.float16] if each.name == "backward")
    monkeypatch.setattr(OPS["matmul"], "switches", lambda *_: [dataclasses.replace(backward, peek=in_backward)])
    a, b = torch.randn(2, 8, 8).half()

    def product(*_):
        torch.mm(a, b)

    with amdtune.tuned(intercept="dispatch", backends=["torch"]):
        product()
        before, leaf = fast.calls, torch.ones((), requires_grad=True)
        leaf.register_hook(product)
        leaf.backward()
        product()
        leaf.backward()
    assert fast.calls - before == served


@pytest.mark.parametrize(
    ("arch", "dtype", "is_raced"),
    [("gfx90a", "float16", False), ("gfx90a", "bfloat16", True), ("gfx942", "float16", True)],
)
@pytest.mark.parametrize("op", ["conv_backward_input", "conv_backward_weight"])
def test_a_convolutions_gradients_are_left_to_stock(chip, op, arch, dtype, is_raced):
    chip(arch)
    args = sample_of(next(case for case in cases(dtype) if (case.op, case.name) == (op, "same")), CPU).args
    assert any(each.refusal(args) is None for each in offers("torch", op, args)[0]) == is_raced


@pytest.mark.parametrize("backward", [False, True])
def test_a_scaled_product_is_left_to_stock_in_backward(chip, backward, monkeypatch):
    chip("gfx90a")
    monkeypatch.setattr(_private, "is_rocm_backward_pass", lambda: backward)
    args = sample_of(next(case for case in cases("float16") if case.op == "addmm"), CPU).args
    assert all(each.refusal(args) for each in offers("torch", "addmm", args)[0]) == backward
