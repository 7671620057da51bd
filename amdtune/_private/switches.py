"""Readers of process-wide switches. The public properties cost ten times as much, and every hit reads some."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


deterministic = _C._get_deterministic_algorithms
cudnn_enabled = _C._get_cudnn_enabled
cudnn_benchmark = _C._get_cudnn_benchmark
cudnn_deterministic = _C._get_cudnn_deterministic
mkldnn_enabled = _C._get_mkldnn_enabled
preferred_blas = _C._get_blas_preferred_backend
fp16_accumulation = _C._get_cublas_allow_fp16_accumulation
fp16_reduction = _C._get_cublas_allow_fp16_reduced_precision_reduction
bf16_reduction = _C._get_cublas_allow_bf16_reduced_precision_reduction
flash_sdp_enabled = _C._get_flash_sdp_enabled
efficient_sdp_enabled = _C._get_mem_efficient_sdp_enabled
cudnn_sdp_enabled = _C._get_cudnn_sdp_enabled
math_sdp_enabled = _C._get_math_sdp_enabled
# These are missing from some builds and versions of torch, in which they cannot be on.
tunableop_enabled = getattr(_C, "_cuda_tunableop_is_enabled", bool)
miopen_immediate = getattr(_C, "_get_miopen_immediate", bool)
set_miopen_immediate = getattr(_C, "_set_miopen_immediate", bool)
is_rocm_backward_pass = getattr(_C, "_rocm_is_backward_pass", bool)


def preferred_blas_number() -> int:
    """Comparing two of torch's enums costs more than reading one."""
    return preferred_blas().value  # type: ignore[no-any-return]


@functools.cache
def default_blas() -> Any:
    """What `preferred_blas` gives if nobody has chosen."""
    if hasattr(_C, "_get_blas_default_backend"):
        return _C._get_blas_default_backend()
    chips = [torch.cuda.get_device_properties(index).gcnArchName for index in range(torch.cuda.device_count())]
    prefers_lt = chips and all(chip.startswith(("gfx90a", "gfx942", "gfx950", "gfx120")) for chip in chips)
    return _C._BlasBackend.Cublaslt if prefers_lt else _C._BlasBackend.Cublas


def prefers_ck_attention() -> bool:
    return bool(_C._get_rocm_fa_preferred_backend() == _C._ROCmFABackend.Ck)


def loaded_dnn_version() -> int:
    """Of MIOpen or cuDNN, without torch's check that it is the version that torch was built for."""
    return int(_C._cudnn.getVersionInt())


def miopen_keeps_channels_last(ndim: int) -> bool:
    """Torch's own decision, which depends on its build and on a variable. A real convolution would start a search."""
    last = torch.empty([2] * ndim, device="meta").movedim(-1, 1)
    layout = _C._conv_determine_backend_memory_format(last, last, _C._ConvBackend.Miopen)
    return bool(layout != torch.contiguous_format)


def reduced_fp32(library: str, op: str) -> bool:
    """Whether "cuda" or "mkldnn" may run an fp32 "matmul" or "conv" in TF32 or bf16."""
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9, where the older readers may raise
        return _C._get_fp32_precision_getter(library, op) in ("tf32", "bf16")
    if library == "cuda":
        return bool(_C._get_cublas_allow_tf32() if op == "matmul" else _C._get_cudnn_allow_tf32())
    return op == "matmul" and torch.get_float32_matmul_precision() == "medium"


def fp32_precision_reader(library: str, op: str) -> Callable[[], Any]:
    """Changes its answer whenever `reduced_fp32` does, at half the cost."""
    return functools.partial(getattr(_C, "_get_fp32_precision_getter", reduced_fp32), library, op)


def set_reduced_fp32(library: str, op: str, reduced: bool) -> None:
    if hasattr(_C, "_set_fp32_precision_setter"):
        lower = "tf32" if library == "cuda" else "bf16"
        _C._set_fp32_precision_setter(library, op, lower if reduced else "ieee")
    elif op == "conv":
        _C._set_cudnn_allow_tf32(reduced)
    else:
        torch.set_float32_matmul_precision(("high" if library == "cuda" else "medium") if reduced else "highest")
