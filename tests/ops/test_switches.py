"""Whatever changes stock's speed is in the key, and only where it does."""

import json

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune import _private
from amdtune.ops import OPS, switches
from amdtune.ops.base import switched, switches_of
from tests.fakes import run_python

ATTENTION = "scaled_dot_product_attention"
AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def in_keys(dtype=torch.float16):
    ops = ATTENTION, "batch_norm", "conv2d", "linear"
    return {op: set(switched(switches_of(OPS[op], "cuda", dtype))) for op in ops}


def added(before, after):
    return {op: dict(after[op] - before[op]) for op in before if after[op] != before[op]}


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        (AOTRITON, "1", {ATTENTION: {"sdp.aotriton_experimental": "1"}}),
        (AOTRITON, "0", {}),
        ("MIOPEN_FIND_MODE", "2", {"conv2d": {"miopen.find_mode": "FAST"}}),
        ("MIOPEN_FIND_MODE", "fast", {"conv2d": {"miopen.find_mode": "FAST"}}),
        ("MIOPEN_FIND_MODE", "DYNAMIC_HYBRID", {}),
        ("MIOPEN_FIND_ENFORCE", "3", {"conv2d": {"miopen.find_enforce": "3"}}),
        ("MIOPEN_DEBUG_CONV_WINOGRAD", "0", {"conv2d": {"miopen.winograd": "0"}}),
        ("MIOPEN_DEBUG_CONV_DIRECT", "1", {}),
        ("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "1", {"batch_norm": {"miopen.nhwc_batch_norm": "1"}}),
        ("TENSILE_SOLUTION_SELECTION_METHOD", "2", {op: {"hipblaslt.selection": "2"} for op in ("linear", ATTENTION)}),
        ("ROCBLAS_USE_HIPBLASLT", "0", {op: {"rocblas.hipblaslt": "0"} for op in ("linear", ATTENTION)}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("hip", ["7.0.0", None])
def test_a_variable_of_rocms_enters_the_keys_of_its_ops(variable, value, expected, dtype, hip, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.delenv(variable, raising=False)
    before = in_keys(dtype)
    monkeypatch.setenv(variable, value)
    assert added(before, in_keys(dtype)) == (expected if hip else {})


def test_torchs_settings_enter_the_keys_and_a_worker_can_restore_them():
    prelude = """
import json, types, torch
state = types.SimpleNamespace(tunable=False, flash=torch._C._ROCmFABackend.Default, immediate=False)
torch.version.hip, torch.cuda.device_count = "7.0.0", lambda: 0
for getter, setter, name in [
    ("_cuda_tunableop_is_enabled", "_cuda_tunableop_enable", "tunable"),
    ("_get_rocm_fa_preferred_backend", "_set_rocm_fa_preferred_backend", "flash"),
    ("_get_miopen_immediate", "_set_miopen_immediate", "immediate"),
]:
    setattr(torch._C, getter, lambda name=name: getattr(state, name))
    setattr(torch._C, setter, lambda value, name=name: setattr(state, name, value))
"""
    code = """
        from tests.ops.test_switches import OPS, added, in_keys, switches_of
        before = in_keys()
        torch.cuda.tunable.enable()
        torch.backends.cuda.preferred_rocm_fa_library("ck")
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        state.immediate = True
        print(json.dumps(changed := added(before, in_keys())))
        for op, names in changed.items():
            for switch in switches_of(OPS[op], "cuda", torch.float16):
                if switch.name in names:
                    switch.write(switch.default)
        assert in_keys() == before
    """
    assert json.loads(run_python(code, prelude=prelude)) == {
        ATTENTION: {"sdp.flash_library": "ck", "sdp.math_precision": "reduced", "tunableop": True},
        "conv2d": {"miopen.immediate": True},
        "linear": {"tunableop": True},
    }


@pytest.fixture
def prefer_hipblaslt(monkeypatch):
    """A CPU's torch will not set it."""
    library = [_private.default_blas()]
    monkeypatch.setattr(_private, "preferred_blas", lambda: library[-1])
    monkeypatch.setattr(_private.switches, "preferred_blas", lambda: library[-1])
    return lambda: library.append(torch._C._BlasBackend.Cublaslt)


@pytest.mark.parametrize("miopen", [True, False])
def test_without_miopen_a_convolution_is_a_matrix_product(miopen, prefer_hipblaslt, monkeypatch, request):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", miopen)
    before = in_keys()
    assert (before["conv2d"], before[ATTENTION]) == (set() if miopen else {("cudnn", False)}, set())  # as in 0.1.0
    assert before["batch_norm"] == before["conv2d"]
    prefer_hipblaslt()
    monkeypatch.setenv("ROCBLAS_USE_HIPBLASLT", "1")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    changed, libraries = added(before, in_keys()), {"blas": "cublaslt", "rocblas.hipblaslt": "1"}
    assert changed[ATTENTION] == libraries
    assert changed.get("conv2d") == (None if miopen else {**libraries, "fp16_accumulation": True})


def test_a_hit_notices_another_blas_library(fakes, prefer_hipblaslt, monkeypatch):
    monkeypatch.setattr(OPS["linear"], "switches", lambda *_: switches.INNER_GEMM)
    fake, x = fakes.add(), torch.randn(4, 8)
    with amdtune.tuned() as scope:
        F.linear(x, x), F.linear(x, x)
        prefer_hipblaslt()
        fake.cost = 2
        F.linear(x, x)
    assert sorted((row.backend, row.calls) for row in scope.report().rows) == [("fake", 2), ("stock", 1)]
