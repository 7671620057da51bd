"""Triton kernels compiled to real AMD code objects. Nothing here runs them.

The quick tests take each kernel's first schedule on the calls of real models, each for every other chip.
AMDTUNE_FULL_SWEEP=1 takes every schedule and chip, and the awkward cases too.
"""

import os
import re

import pytest
import torch

from amdtune import _private, functional
from amdtune.backends import own_kernels
from amdtune.backends.triton import _why_no_target
from amdtune.kernels.views import channels_last
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.cases import Case, cases, spec
from tests.contract import has_triton_kernel
from tests.kernels.triton.absent_gpu import PROCESSORS, absent_chip
from tests.platforms import FULL_SWEEP

triton = pytest.importorskip("triton")
HAS_LINKER = not triton.__version__.startswith("3.4.") or "TRITON_HIP_LLD_PATH" in os.environ
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces Triton's driver"),
    pytest.mark.skipif(not HAS_LINKER, reason="Triton 3.4 needs TRITON_HIP_LLD_PATH, the path of ld.lld"),
]

MATRIX_KERNELS = ("_tiled", "_skinny", "_grouped", "_implicit_gemm", "_attention")


def model_calls(t):
    image, vector, rows = spec(t, 1, 256, 256, 256), spec(t, 256), spec(t, 4096, 4096)
    video = channels_last(spec(t, 1, 128, 9, 130, 130))
    yield Case("linear", "square", (rows, rows, spec(t, 4096)))
    yield Case("linear_activation", "mlp", (rows, rows, spec(t, 4096), "gelu_tanh"))
    yield Case("linear", "skinny", (spec(t, 8, 4096), spec(t, 14336, 4096), None))
    yield Case("addmm", "scores", (spec(t, 8, 4096, 64), spec(t, 8, 64, 4096, order=(0, 2, 1)), None, 0.0, 0.125))
    experts = spec(t, 64, 2048, 1536, order=(0, 2, 1))
    yield Case("grouped_mm", "experts", (spec(t, 16384, 2048), experts, spec("int32", 64)))
    yield Case("conv2d", "vae", (image, spec(t, 256, 256, 3, 3), vector, (1, 1), (1, 1), (1, 1), 1))
    yield Case("conv3d", "vae", (video, spec(t, 128, 128, 3, 3, 3), None, (1, 1, 1), (0, 0, 0), (1, 1, 1), 1))
    yield Case("conv2d", "depthwise", (image, spec(t, 256, 1, 7, 7), vector, (1, 1), (3, 3), (1, 1), 256))
    yield Case("conv2d", "runs", (image, spec(t, 256, 1, 3, 3), vector, (1, 1), (1, 1), (1, 1), 256))
    cubes, ones = channels_last(spec(t, 128, 128, 3, 3, 3)), (1, 1, 1)
    plain, out = (video, cubes, spec(t, 128), ones, ones, ones, 1), channels_last(spec(t, 1, 128, 17, 260, 260))
    yield Case("fused_conv", "upsampled", (*plain, (0, 1, 1), "replicate", (2, 2, 2), out))
    last = channels_last(image)
    pointwise = last, spec(t, 256, 256, 1, 1), None, (1, 1), (0, 0), (1, 1), 1
    yield Case("conv_batch_norm", "resnet", (*pointwise, *[vector] * 4, 1e-5, "relu", last))
    for name, channels, filters in [("first", 3, 128), ("last", 128, 3)] * FULL_SWEEP:
        x, weight = (channels_last(spec(t, *shape)) for shape in [(1, channels, 512, 512), (filters, channels, 3, 3)])
        yield Case("conv2d", name, (x, weight, None, (1, 1), (1, 1), (1, 1), 1))
    yield Case("group_norm_silu", "vae", (video, 32, None, None, 1e-6))
    yield Case("channel_rms_norm_silu", "vae", (video, spec(t, 128), None, 1e-12))
    yield Case("interpolate", "planar", (image, (512, 512), None, "nearest", None, None, False))
    for heads, size, causal in [(16, 64, True), (16, 128, False), (1, 512, False)]:
        operand = spec(t, 1, heads, 4096, size)
        yield Case("scaled_dot_product_attention", f"head{size}", (*[operand] * 3, None, 0.0, causal, None, False))
    operand = spec(t, 1, 16, 4096, 64)
    yield Case("attention_training", "unet", (*[operand] * 3, None, 0.0, False, None, False, "flash"))
    query, cache = spec(t, 1, 32, 1, 64), spec(t, 1, 8, 4096, 64)
    yield Case("scaled_dot_product_attention", "decode", (query, cache, cache, None, 0.0, False, None, True))
    yield Case("group_norm", "vae", (image, 32, vector, vector, 1e-6))
    yield Case("layer_norm", "wide", (rows, (4096,), spec(t, 4096), spec(t, 4096), 1e-6))
    yield Case("layer_norm", "tokens", (spec(t, 2, 4096, 256, order=(0, 2, 1)), (256,), vector, vector, 1e-6))
    yield Case("batch_norm_training", "resnet", (image, *[vector] * 4, 0.1, 1e-5))
    groups, sums = spec(t, 1, 32), spec("float32", 4096, 1)
    for name, x in [("planar", image), ("last", channels_last(image))]:
        yield Case("group_norm_backward", name, (x, x, groups, groups, vector, True, 32))
    yield Case("layer_norm_backward", "wide", (rows, rows, sums, sums, spec(t, 4096), True, (4096,)))
    yield Case("normalize", "planar", (spec(t, 1, 96, 4, 480, 832), 1, 1e-12))
    yield Case("normalize", "last", (video, 1, 1e-12))
    yield Case("upsample_bilinear", "planar", (image, (512, 512), False, None, None))
    yield Case("gelu", "wide", (rows, "none"))
    yield Case("silu_and_mul", "wide", (rows,))
    yield Case("pad", "video", (video, (1, 1, 1, 1, 2, 0), "replicate", None))


@pytest.fixture(params=PROCESSORS)
def chip(request, monkeypatch):
    return absent_chip(request.param, monkeypatch)


@pytest.fixture
def compiled(chip, monkeypatch):
    """Yields each binary of a case's candidates, with the candidate's name."""
    from amdtune.backends.triton import offers

    binaries, compile_triton = [], _private.compile_triton
    monkeypatch.setattr(_private, "compile_triton", lambda *args: binaries.append(compile_triton(*args)))
    monkeypatch.setattr(own_kernels, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(own_kernels, "LEAST_MULTIPLY_ADDS", 0)

    def compile_case(case):
        dtype = "bfloat16" if OPS[case.op].takes_fp8 else case.specs[0].dtype
        result = TensorSpec.contiguous(OPS[case.op].result_shape(*case.specs), dtype)
        if case.op in functional.__all__ and case.specs[0].strides[1] == 1:
            result = channels_last(result)
        op = OPS[case.op].served_as or case.op
        accepting = [c for c in offers.candidates(op, case.specs, chip) if c.raced and not c.refusal(case.specs)]
        assert accepting
        first_of_each = {re.sub(r"_\d.*", "", c.name): c for c in reversed(accepting)}
        for candidate in accepting if FULL_SWEEP else first_of_each.values():
            candidate.build(result, *case.specs)
            yield from ((candidate.name, binary) for binary in binaries)
            binaries.clear()

    return compile_case


def faults(chip, name, binary, wants_matrix_instructions):
    assembly = binary.asm["amdgcn"]
    instruction = "v_mfma" if chip.family == "cdna" else "v_wmma"
    spills = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)[1])
    if spills and triton.__version__.startswith("3.6."):  # the schedules are fitted to this one's register allocation
        yield f"{name} spills {spills} registers in {binary.name}"
    if binary.metadata.shared > chip.shared_bytes:  # the compiler does not check this
        yield f"{name} needs {binary.metadata.shared} bytes of LDS"
    if wants_matrix_instructions and binary.name in MATRIX_KERNELS and instruction not in assembly:
        yield f"{name} has no {instruction}"


def chips_and_calls():
    calls = [case for t in ["bfloat16", "float16"][: 1 + FULL_SWEEP] for case in model_calls(t)]
    for number, case in enumerate(calls):
        yield from ((chip, case) for chip in (PROCESSORS if FULL_SWEEP else list(PROCESSORS)[number % 2 :: 2]))


@pytest.mark.parametrize(("chip", "case"), list(chips_and_calls()), indirect=["chip"], ids=str)
def test_kernels_use_matrix_units_fit_in_lds_and_do_not_spill(chip, compiled, case):
    assert [fault for name, binary in compiled(case) for fault in faults(chip, name, binary, True)] == []


@pytest.mark.parametrize("chip", ["gfx1010", "gfx1030"], indirect=True)
@pytest.mark.parametrize(
    "case", [c for c in model_calls("float16") if c.name in ("square", "skinny", "head64", "head512")], ids=str
)
def test_chips_without_matrix_units_get_tiles_that_do_not_spill(chip, compiled, case):
    if reason := _why_no_target(chip, _private.triton_version()):
        pytest.skip(reason)
    assert [fault for name, binary in compiled(case) for fault in faults(chip, name, binary, False)] == []


def test_fp32_stays_fp32(chip, compiled):
    rows = spec("float32", 1024, 1024)
    for name, binary in compiled(Case("linear", "", (rows, rows, None))):
        assert "xf32" not in binary.asm["amdgcn"], name
        assert binary.metadata.shared <= chip.shared_bytes, name


@pytest.mark.skipif(triton.__version__.startswith(("3.4.", "3.5.")), reason="it needs Triton 3.6")
@pytest.mark.parametrize("chip", PROCESSORS if FULL_SWEEP else ["gfx1201"], indirect=True)
def test_an_fp32_convolution_can_use_the_bf16_matrix_units(chip, compiled, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = (channels_last(spec("float32", *shape)) for shape in [(1, 128, 256, 256), (64, 128, 3, 3)])
    case = Case("conv2d", "", (*operands, None, (1, 1), (1, 1), (1, 1), 1))
    in_parts = {name: binary for name, binary in compiled(case) if name.startswith("bf16x6")}
    assert in_parts
    for name, binary in in_parts.items():
        assert list(faults(chip, name, binary, True)) == []
        assert re.search(r"v_(mfma|wmma)\w*bf16", binary.asm["amdgcn"]), name


def test_fp8_uses_matrix_units_where_the_chip_has_them(chip, compiled):
    if not chip.fp8_dtypes:
        pytest.skip("no FP8")
    a, b, one = (
        spec(chip.fp8_dtypes[0], 4096, 4096),
        spec(chip.fp8_dtypes[0], 4096, 4096, order=(1, 0)),
        spec("float32"),
    )
    for name, binary in compiled(Case("scaled_mm", "", (a, b, one, one, None, None, "torch.bfloat16", False))):
        assert list(faults(chip, name, binary, True)) == []
        assert re.search(r"v_(mfma|wmma)\w*(fp8|f8)", binary.asm["amdgcn"]), name


@pytest.mark.parametrize("rows", [16, 4096][not FULL_SWEEP :])
def test_block_scaled_fp8_uses_matrix_units_and_does_not_spill(chip, compiled, rows):
    if not chip.fp8_dtypes:
        pytest.skip("no FP8")
    a, b = spec(chip.fp8_dtypes[0], rows, 4096), spec(chip.fp8_dtypes[0], 4096, 4096, order=(1, 0))
    scales = (spec("float32", *shape, order=(1, 0)) for shape in [(rows, 32), (32, 32)])
    for name, binary in compiled(Case("block_scaled_mm", "", (a, b, *scales, None, "torch.bfloat16"))):
        assert list(faults(chip, name, binary, False)) == []
        assert re.search(r"v_(mfma|wmma)\w*(fp8|f8)", binary.asm["amdgcn"]), name


@pytest.mark.skipif(not FULL_SWEEP, reason="set AMDTUNE_FULL_SWEEP=1")
@pytest.mark.parametrize("case", [case for case in cases("float16") if has_triton_kernel(case)], ids=str)
def test_awkward_cases_compile_and_fit_in_lds(chip, compiled, case):
    assert [name for name, binary in compiled(case) if binary.metadata.shared > chip.shared_bytes] == []
