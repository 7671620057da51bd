"""Settings and circumstances that cost speed and say nothing of it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.backends import cuda

from amdtune import _private
from amdtune.backends.torch.dnn import miopen_searches

# A variable, the values at which it costs speed (None for any but 0), and why.
_VARIABLES: list[tuple[str, tuple[str, ...] | None, str]] = [
    ("AMDTUNE_DISABLE", None, "turns every scope off"),
    ("TRITON_INTERPRET", None, "runs Triton kernels in Python"),
    ("HIP_LAUNCH_BLOCKING", None, "waits for every kernel"),
    ("CUDA_LAUNCH_BLOCKING", None, "waits for every kernel"),
    ("AMD_SERIALIZE_KERNEL", None, "waits for every kernel"),
    ("AMD_LOG_LEVEL", ("3", "4", "5"), "logs every HIP call"),
    ("PYTORCH_NO_HIP_MEMORY_CACHING", None, "asks the driver for every tensor's memory"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", None, "asks the driver for every tensor's memory"),
    ("PYTORCH_TUNABLEOP_ENABLED", None, "makes stock search GEMM solutions too, inside amdtune's budget"),
    ("DISABLE_ADDMM_CUDA_LT", None, "stops stock from fusing a bias into its GEMM"),
    ("MIOPEN_FIND_ENFORCE", ("3", "4", "SEARCH", "SEARCH_DB_UPDATE"), "can search for minutes at each new convolution"),
    ("MIOPEN_DISABLE_CACHE", None, "compiles MIOpen's kernels again in every process"),
    ("HSA_OVERRIDE_GFX_VERSION", None, "makes every library choose kernels that were tuned for another chip"),
]
_AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_NHWC = "PYTORCH_MIOPEN_SUGGEST_NHWC"
_INSTINCT = ("gfx908", "gfx90a", "gfx94", "gfx95")
_NUMA_BALANCING = Path("/proc/sys/kernel/numa_balancing")


def advice_for(device: torch.device) -> Iterator[str]:
    for name, costly, effect in _VARIABLES:
        value = os.environ.get(name, "")
        if value in costly if costly else value not in ("", "0"):
            yield f"{name}={value} {effect}. Unset it unless you need it."
    if device.type == "cuda":
        yield from _attention(device)
        yield from _rocm(device) if torch.version.hip else ()
    elif not torch.cuda.is_available():
        yield _why_no_gpu()


def _why_no_gpu() -> str:
    if not torch.version.hip:
        return "No GPU is in use: this torch is not built for ROCm. For an AMD GPU, install ROCm's build of torch."
    if sys.platform == "win32":
        return (
            "No GPU is in use: ROCm sees none. Check HIP_VISIBLE_DEVICES, that AMD's Adrenalin driver is the version "
            "that this torch's release notes name, and that this torch is built for your card."
        )
    return (
        "No GPU is in use: ROCm sees none. Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that you may "
        "open /dev/kfd and /dev/dri (the render group, or a container's --device options)."
    )


def _attention(device: torch.device) -> Iterator[str]:
    if not has_fused_attention(device):
        may_opt_in = torch.version.hip and os.environ.get(_AOTRITON) != "1"
        remedy = f"Set {_AOTRITON}=1, or let" if may_opt_in else "Let"
        yield (
            "Stock attention falls back to the math kernel, which is slow and holds every score in memory. "
            f"{remedy} amdtune race the triton backend's kernel."
        )


def has_fused_attention(device: torch.device) -> bool:
    heads = torch.empty(1, 8, 256, 64, dtype=torch.float16, device=device)
    call = cuda.SDPAParams(heads, heads, heads, None, 0.0, False, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def _rocm(device: torch.device) -> Iterator[str]:
    is_instinct = torch.cuda.get_device_properties(device).gcnArchName.startswith(_INSTINCT)
    if miopen_searches(device):
        yield (
            "MIOpen searches for a kernel at each new size of convolution, which can take minutes. "
            "MIOPEN_FIND_MODE=FAST skips that, and lets amdtune race more ways through MIOpen. "
            "Stock may then get a slower kernel, so time your job both ways."
        )
    if not _private.miopen_keeps_channels_last(4):
        risk = "It can be slower too" if is_instinct else "It has made Radeons much slower"
        yield (
            f"Stock copies channels-last tensors to NCHW for every convolution. {_NHWC}=1 stops that. "
            f"{risk}, so time your job both ways."
        )
    elif not is_instinct:
        yield f"MIOpen gets channels-last tensors, which has made Radeons much slower. Try {_NHWC}=0 too."
    if is_instinct and _NUMA_BALANCING.exists() and _NUMA_BALANCING.read_text().strip() == "1":
        yield "Automatic NUMA balancing is on, which can stall Instinct GPUs. Run `sysctl kernel.numa_balancing=0`."
