"""PyTorch's process-wide switches that change what stock does. They are part of a call's key."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from amdtune import _private

_cuda = torch.backends.cuda


@dataclass(frozen=True)
class Switch:
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]  # only for a process of our own, which rebuilds a recorded call
    default: bool | str
    peek: Callable[[], Any] | None  # what a hit calls to see that the switch is unchanged

    def value(self) -> bool | str:
        value = self.read()
        return value if isinstance(value, (bool, str)) else str(value.name).lower()


def _switch(name: str, read: Callable[[], Any], write: Callable[[Any], object], default: bool | str) -> Switch:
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


DETERMINISTIC = _switch("deterministic", _private.deterministic, torch.use_deterministic_algorithms, False)
REDUCED_FP32 = {
    (device_type, op): _reduced_fp32(library, op)
    for device_type, library in [("cuda", "cuda"), ("cpu", "mkldnn")]
    for op in ("matmul", "conv")
}
MKLDNN = _flag("mkldnn", _private.mkldnn_enabled, torch.backends.mkldnn, "enabled", True)
# It changes stock's speed and not its answer, and is slow to read: so only a call's first sight looks.
BLAS = Switch("blas", _private.preferred_blas, _cuda.preferred_blas_library, "", None)
HALF_GEMM = {
    torch.float16: [
        _reduction("fp16", _private.fp16_reduction),
        _flag("fp16_accumulation", _private.fp16_accumulation, _cuda.matmul, "allow_fp16_accumulation", False),
    ],
    torch.bfloat16: [_reduction("bf16", _private.bf16_reduction)],
}
CUDNN = [
    _flag("cudnn", _private.cudnn_enabled, torch.backends.cudnn, "enabled", True),
    _flag("cudnn.benchmark", _private.cudnn_benchmark, torch.backends.cudnn, "benchmark", False),
    _flag("cudnn.deterministic", _private.cudnn_deterministic, torch.backends.cudnn, "deterministic", False),
]
_NHWC = "PYTORCH_MIOPEN_SUGGEST_NHWC"  # decides the layout of MIOpen's results
MIOPEN_NHWC = _switch("miopen.nhwc", partial(os.getenv, _NHWC, ""), partial(os.environ.__setitem__, _NHWC), "")
ATTENTION = [
    _switch("sdp.flash", _private.flash_sdp_enabled, _cuda.enable_flash_sdp, True),
    _switch("sdp.efficient", _private.efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp, True),
    _switch("sdp.cudnn", _private.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp, True),
    _switch("sdp.math", _private.math_sdp_enabled, _cuda.enable_math_sdp, True),
]
