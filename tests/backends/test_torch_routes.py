"""The routes through torch that reshape a call, or work on it in parts, to keep their workspace small."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from amdtune.backends import offers
from amdtune.backends.torch import chunked_attention, conv, conv_taps
from amdtune.ops import OPS
from amdtune.ops.cases import Case, cases, spec
from amdtune.tuning.samples import random_args
from tests.contract import sample_of, verify

ATTENTION = "scaled_dot_product_attention"
CPU = torch.device("cpu")

pytestmark = pytest.mark.usefixtures("however_small")


def offered(name, case, device):
    sample = sample_of(case, device)
    (candidate,) = (each for each in offers("torch", case.op, sample.args)[0] if each.name == name)
    return candidate, sample


def assert_right(name, case, device):
    candidate, sample = offered(name, case, device)
    assert candidate.refusal(sample.args) is None
    verify(candidate, case.op, sample)


def attention(name, query, key, value_head=None, mask=None, causal=False, scale=None, grouped=False, dtype="float32"):
    value = (*key[:-1], value_head or key[-1])
    operands = (spec(dtype, *shape) for shape in (query, key, value))
    return Case(ATTENTION, name, (*operands, mask, 0.0, causal, scale, grouped))


UNFUSED = [
    attention("2d", (20, 12), (31, 12), mask=spec("bool", 20, 31)),
    attention("3d", (3, 40, 16), (3, 40, 16), causal=True, dtype="bfloat16"),
    attention("3d_masked", (3, 9, 16), (3, 14, 16), mask=spec("float32", 3, 1, 14)),
    attention("3d_grouped", (6, 9, 16), (2, 14, 16), mask=spec("bool", 6, 9, 14), grouped=True),
    attention("5d", (2, 3, 2, 9, 16), (2, 3, 2, 14, 16), mask=spec("bool", 2, 1, 1, 9, 14)),
    attention("5d_broadcast", (2, 3, 4, 9, 16), (2, 1, 2, 14, 16), grouped=True, dtype="float16"),
    attention("narrow_values", (1, 2, 50, 24), (1, 2, 17, 24), value_head=5, causal=True),
    attention("wide_values", (2, 2, 9, 6), (1, 1, 30, 6), value_head=20, causal=True),
]


@pytest.mark.parametrize("case", UNFUSED, ids=str)
def test_a_fused_kernel_takes_attention_once_it_is_reshaped(case):
    assert_right("flash_reshaped", case, CPU)


@pytest.mark.parametrize("scores", [1, 300, 5000])
@pytest.mark.parametrize("case", [*UNFUSED, *(case for case in cases("float32") if "decode" in case.name)], ids=str)
def test_attention_in_chunks_of_any_size(case, scores, device, monkeypatch):
    for limit in ("_CPU_SCORES", "_GPU_SCORES"):
        monkeypatch.setattr(chunked_attention, limit, scores)
    assert_right("chunked", case, device)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (attention("", (2, 3, 2, 9, 16), (2, 3, 2, 14, 16), mask=spec("bool", 2, 9, 14)), "copied for each head"),
        (attention("", (3, 9, 16), (3, 9, 16), causal=True, scale=-0.2), "positive scale"),
    ],
)
def test_what_does_not_suit_a_fused_kernel_is_left_to_chunks(case, reason):
    candidate, sample = offered("flash_reshaped", case, CPU)
    assert reason in candidate.refusal(sample.args)
    assert_right("chunked", case, CPU)


@pytest.mark.parametrize(
    ("kernel", "takers"), [(SDPBackend.MATH, {"chunked"}), (SDPBackend.FLASH_ATTENTION, set())], ids=["math", "flash"]
)
def test_the_users_choice_of_kernels_holds(kernel, takers):
    args = sample_of(UNFUSED[1], CPU).args
    with sdpa_kernel(kernel):
        assert {each.name for each in offers("torch", ATTENTION, args)[0] if not each.refusal(args)} == takers


def product(name, a, b, bias=None):
    return Case("matmul", name, (a, b, bias))


def expanded(batch, *shape):
    matrix = spec("float32", *shape)
    return type(matrix)((batch, *shape), (0, *matrix.strides), "float32")


@pytest.mark.parametrize(
    "case",
    [
        product("columns", spec("float32", 4, 6, 5), spec("float32", 7, 4, 5, 1)),
        product("rows", spec("bfloat16", 7, 4, 2, 5), spec("bfloat16", 1, 4, 5, 3)),
        product("both", spec("float32", 3, 1, 2, 5), spec("float32", 4, 5, 6)),
        product("matrix", spec("float32", 6, 1), spec("float32", 7, 1, 2)),
        product("expanded", expanded(7, 6, 5), spec("float32", 7, 5, 2), spec("float32", 7, 1, 2)),
        product("both_expanded", expanded(7, 1, 6, 5), expanded(7, 3, 5, 2)),
    ],
    ids=str,
)
def test_a_broadcast_batch_is_folded(case, device):
    assert_right("folded", case, device)


CONVOLUTIONS = [case for case in cases("float16") if case.op in conv.CONVS]


@pytest.mark.parametrize("workspace", [2**9, 2**15])
@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_a_convolution_in_parts(case, workspace, device, monkeypatch):
    monkeypatch.setattr(conv, "WORKSPACE_BYTES", workspace * (1 if case.op == "conv1d" else 8))
    for name in ["upcast", "gemm"] if case.specs[-1] == 1 else ["upcast"]:
        assert_right(name, case, device)


@pytest.mark.parametrize("workspace", [1, 2**13, 2**20])
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_shifted_products_in_bands(order, workspace, device, monkeypatch):
    monkeypatch.setattr(conv_taps, "WORKSPACE_BYTES", workspace)
    monkeypatch.setattr(torch.backends.cudnn if device.type == "cuda" else torch.backends.mkldnn, "enabled", False)
    operands = spec("float16", 3, 12, 17, 11, order=order), spec("float16", 5, 12, 3, 2), spec("float16", 5)
    assert_right("shifted_products", Case("conv2d", "", (*operands, (1, 1), (1, 3), (2, 3), 1)), device)


def test_outputs_that_see_only_padding_are_kept_from_onednn(monkeypatch):
    """In channels-last it would end the process."""
    monkeypatch.setattr(conv, "WORKSPACE_BYTES", 2**7)
    specs = spec("float16", 2, 16, 2, 1), spec("float16", 16, 16, 2, 1), None, (2, 2), (2, 3), (1, 2), 1
    args = random_args(OPS["conv2d"], specs, CPU)
    assert [each.name for each in offers("torch", "conv2d", args)[0] if not each.refusal(args)] == ["gemm"]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # with fp16 instructions, stock itself crashes
    assert_right("gemm", Case("conv2d", "", specs), CPU)


IMAGE = Case(
    "conv2d", "", (spec("float16", 1, 8, 256, 256), spec("float16", 2, 8, 3, 3), None, (1, 1), (1, 1), (1, 1), 1)
)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("flash_reshaped", attention("", (4, 1024, 8), (4, 1024, 8), causal=True)),
        ("chunked", attention("", (4, 1024, 8), (4, 1024, 8), mask=spec("bool", 1024, 1024))),
        ("folded", product("", spec("float32", 4, 48, 48), spec("float32", 512, 4, 48, 1))),
        ("upcast", IMAGE),
        ("gemm", IMAGE),
        ("shifted_products", IMAGE),
    ],
)
def test_no_allocation_is_large(name, case, monkeypatch):
    """All the scores, the copied matrices, the image in fp32 or its columns would each take 2 MiB or more."""
    monkeypatch.setattr(conv, "WORKSPACE_BYTES", 2**20)
    monkeypatch.setattr(conv_taps, "WORKSPACE_BYTES", 2**20)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", name != "shifted_products")
    monkeypatch.setattr(chunked_attention, "_CPU_SCORES", 2**18)
    candidate, sample = offered(name, case, CPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert candidate.refusal(sample.args) is None
        candidate.build(sample.result, *sample.args)(*sample.args)
    assert math.prod(sample.result.shape) < max(event.self_cpu_memory_usage for event in profile.events()) < 2**21
