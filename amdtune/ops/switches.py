"""PyTorch's process-wide switches that change what stock does. They are part of a call's key."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from amdtune import _private

_cuda = torch.backends.cuda


@dataclass(frozen=True)
class Switch:
    name: str
    read: Callable[[], Any]
    # Only for a process of our own, which rebuilds a recorded call: a setter, or the variable that it must start with.
    write: Callable[[Any], object] | str
    default: bool | str
    peek: Callable[[], Any] | None  # what a hit calls to see that the switch is unchanged

    def value(self) -> bool | str:
        value = self.read()
        return value if isinstance(value, (bool, str)) else str(value.name).lower()


def _switch(name: str, read: Callable[[], Any], write: Callable[[Any], object] | str, default: bool | str) -> Switch:
    return Switch(name, read, write, default, read)


def _flag(name: str, read: Callable[[], Any], owner: object, attribute: str, default: bool) -> Switch:
    return _switch(name, read, partial(setattr, owner, attribute), default)


def _reduction(dtype: str, peek: Callable[[], Any]) -> Switch:
    name = f"allow_{dtype}_reduced_precision_reduction"
    read, write = partial(getattr, _cuda.matmul, name), partial(setattr, _cuda.matmul, name)
    return Switch(name, read, write, True, peek)


def _reduced_fp32(library: str, op: str) -> Switch:
    read, write = partial(_private.reduced_fp32, library, op), partial(_private.set_reduced_fp32, library, op)
    return Switch(f"{library}.{op}.reduced_fp32", read, write, False, _private.fp32_precision_reader(library, op))


def _variable(name: str, variable: str, default: str = "", meanings: Mapping[str, str] = {}) -> Switch:
    """One that ROCm's libraries read once, so that no hit needs to. `meanings` unifies the ways to write a value."""

    def read() -> str:
        value = os.getenv(variable, "").upper() if torch.version.hip else ""
        return meanings.get(value, value) or default

    return Switch(name, read, variable, default, None)


def _chosen_blas() -> Any:
    return "default" if (library := _private.preferred_blas()) == _private.default_blas() else library


def _flash_library() -> str:
    return "ck" if _private.prefers_ck_attention() else "aotriton"


def _math_precision() -> str:
    return "reduced" if _cuda.fp16_bf16_reduction_math_sdp_allowed() else "fp32"


def _set_math_precision(precision: str) -> None:
    _cuda.allow_fp16_bf16_reduction_math_sdp(precision == "reduced")


DETERMINISTIC = _switch("deterministic", _private.deterministic, torch.use_deterministic_algorithms, False)
REDUCED_FP32 = {
    (device_type, op): _reduced_fp32(library, op)
    for device_type, library in [("cuda", "cuda"), ("cpu", "mkldnn")]
    for op in ("matmul", "conv")
}
MKLDNN = _flag("mkldnn", _private.mkldnn_enabled, torch.backends.mkldnn, "enabled", True)
BLAS = Switch("blas", _private.preferred_blas, _cuda.preferred_blas_library, "", _private.preferred_blas_number)
TUNABLEOP = _switch("tunableop", _private.tunableop_enabled, torch.cuda.tunable.enable, False)
_BEHIND_BLAS = [
    TUNABLEOP,
    _variable("rocblas.hipblaslt", "ROCBLAS_USE_HIPBLASLT"),
    _variable("hipblaslt.selection", "TENSILE_SOLUTION_SELECTION_METHOD", meanings={"0": ""}),
]
# For ops whose stock may be made of matrix products. Their keys name the library only if it is not torch's default.
INNER_GEMM = [replace(BLAS, read=_chosen_blas, default="default"), *_BEHIND_BLAS]
_GEMM_PRECISION = {
    torch.float16: [
        _reduction("fp16", _private.fp16_reduction),
        _flag("fp16_accumulation", _private.fp16_accumulation, _cuda.matmul, "allow_fp16_accumulation", False),
    ],
    torch.bfloat16: [_reduction("bf16", _private.bf16_reduction)],
    torch.float32: [REDUCED_FP32["cuda", "matmul"]],
}
_ANY_GEMM = [*_BEHIND_BLAS, _variable("addmm.unfused", "DISABLE_ADDMM_CUDA_LT", meanings={"0": ""})]
# In no key, as it changes no time. But candidates may decline a backward pass, so a hit must tell the two apart.
_BACKWARD = Switch("backward", bool, bool, False, _private.is_rocm_backward_pass if torch.version.hip else None)
GEMM = {
    torch.float16: [*_GEMM_PRECISION[torch.float16], *_ANY_GEMM, _BACKWARD],
    torch.bfloat16: [*_GEMM_PRECISION[torch.bfloat16], *_ANY_GEMM],
    torch.float32: _ANY_GEMM,
    torch.float64: _ANY_GEMM,
}
_FIND_MODES = {"1": "NORMAL", "2": "FAST", "3": "HYBRID", "5": "", "DYNAMIC_HYBRID": ""}
MIOPEN_FIND_MODE = _variable("miopen.find_mode", "MIOPEN_FIND_MODE", meanings=_FIND_MODES)
MIOPEN_FIND_ENFORCE = _variable("miopen.find_enforce", "MIOPEN_FIND_ENFORCE", meanings={"1": "", "NONE": ""})
MIOPEN_IMMEDIATE = Switch(
    "miopen.immediate",
    lambda: bool(torch.version.hip and _private.miopen_immediate()),
    _private.set_miopen_immediate,
    False,
    _private.miopen_immediate if torch.version.hip else None,
)
CUDNN_ENABLED = _flag("cudnn", _private.cudnn_enabled, torch.backends.cudnn, "enabled", True)
CUDNN = [
    CUDNN_ENABLED,
    _flag("cudnn.benchmark", _private.cudnn_benchmark, torch.backends.cudnn, "benchmark", False),
    _flag("cudnn.deterministic", _private.cudnn_deterministic, torch.backends.cudnn, "deterministic", False),
    MIOPEN_FIND_MODE,
    MIOPEN_FIND_ENFORCE,
    MIOPEN_IMMEDIATE,
    *(
        _variable(f"miopen.{algorithm.lower()}", f"MIOPEN_DEBUG_CONV_{algorithm}", meanings={"1": ""})
        for algorithm in ("DIRECT", "FFT", "GEMM", "IMPLICIT_GEMM", "WINOGRAD")
    ),
]
BATCH_NORM = [CUDNN_ENABLED, _variable("miopen.nhwc_batch_norm", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM")]
_NHWC = "PYTORCH_MIOPEN_SUGGEST_NHWC"  # decides the layout of MIOpen's results
MIOPEN_NHWC = _switch("miopen.nhwc", partial(os.getenv, _NHWC, ""), _NHWC, "")
SDP_KERNELS = [
    _switch("sdp.flash", _private.flash_sdp_enabled, _cuda.enable_flash_sdp, True),
    _switch("sdp.efficient", _private.efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp, True),
    _switch("sdp.cudnn", _private.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp, True),
    _switch("sdp.math", _private.math_sdp_enabled, _cuda.enable_math_sdp, True),
]
ATTENTION = [
    *SDP_KERNELS,
    Switch("sdp.math_precision", _math_precision, _set_math_precision, "fp32", None),
]
ROCM_ATTENTION = [
    Switch("sdp.flash_library", _flash_library, _cuda.preferred_rocm_fa_library, "aotriton", None),
    _variable("sdp.aotriton_experimental", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "0"),
    *INNER_GEMM,  # for the math kernel
]


def miopen_searches() -> bool:
    """Whether each new problem sets MIOpen compiling and timing its kernels. That can take minutes, and cannot be
    interrupted."""
    is_fast = MIOPEN_FIND_MODE.value() == "FAST" and not MIOPEN_FIND_ENFORCE.value()
    return bool(torch.version.hip and CUDNN_ENABLED.value()) and not (is_fast or MIOPEN_IMMEDIATE.value())


def _without_dnn(switch: Switch) -> Switch:
    return replace(switch, read=lambda: switch.default if _private.cudnn_enabled() else switch.read())


@cache
def _of_unfolded_convolution(dtype: torch.dtype) -> list[Switch]:
    """With MIOpen off, stock is a matrix product."""
    return [_without_dnn(switch) for switch in (*INNER_GEMM, *_GEMM_PRECISION.get(dtype, []))]


def of_convolution(device_type: str, dtype: torch.dtype) -> list[Switch]:
    unfolded = _of_unfolded_convolution(dtype)
    found = {"cuda": [*CUDNN, *[MIOPEN_NHWC] * bool(torch.version.hip), *unfolded], "cpu": [MKLDNN]}
    if device_type in found and dtype == torch.float32:
        return [*found[device_type], REDUCED_FP32[device_type, "conv"]]
    return found.get(device_type, [])
