"""Settings and circumstances that cost speed and say nothing of it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.backends import cuda

from amdtune import _private
from amdtune.backends.torch.dnn import miopen_searches

_TIME_IT = "so time your job both ways"
_SLOWER_STOCK = f"Without it stock may get a slower kernel, {_TIME_IT}."
_UNSET = "Unset it unless you need it."
# A variable, the values at which it costs speed (None for any but 0), why, and what unsetting it would do.
_VARIABLES: list[tuple[str, tuple[str, ...] | None, str, str]] = [
    ("AMDTUNE_DISABLE", None, "turns every scope off", _UNSET),
    ("TRITON_INTERPRET", None, "runs Triton kernels in Python", _UNSET),
    ("HIP_LAUNCH_BLOCKING", None, "waits for every kernel", _UNSET),
    ("CUDA_LAUNCH_BLOCKING", None, "waits for every kernel", _UNSET),
    ("AMD_SERIALIZE_KERNEL", None, "waits for every kernel", _UNSET),
    ("AMD_LOG_LEVEL", ("3", "4", "5"), "logs every HIP call", _UNSET),
    ("PYTORCH_NO_HIP_MEMORY_CACHING", None, "asks the driver for every tensor's memory", _UNSET),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", None, "asks the driver for every tensor's memory", _UNSET),
    ("MIOPEN_DISABLE_CACHE", None, "compiles MIOpen's kernels again in every process", _UNSET),
    ("DISABLE_ADDMM_CUDA_LT", None, "stops stock from fusing a bias into its GEMM", _SLOWER_STOCK),
    (
        "MIOPEN_FIND_ENFORCE",
        ("3", "4", "SEARCH", "SEARCH_DB_UPDATE"),
        "can search for minutes at each new convolution",
        _SLOWER_STOCK,
    ),
]
_AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_AOTRITON_CHIPS = ("gfx95", "gfx11", "gfx12")  # for some of which it has kernels that are off by default
_NHWC = "PYTORCH_MIOPEN_SUGGEST_NHWC"
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_INSTINCT = ("gfx908", "gfx90a", "gfx94", "gfx95")
_NUMA_BALANCING = Path("/proc/sys/kernel/numa_balancing")
_WSL_DEVICE = Path("/dev/dxg")


def advice_for(device: torch.device) -> Iterator[str]:
    for name, costly, effect, remedy in _VARIABLES:
        value = os.environ.get(name, "")
        if value.upper() in costly if costly else value not in ("", "0"):
            yield f"{name}={value} {effect}. {remedy}"
    if os.environ.get("PYTORCH_TUNABLEOP_ENABLED") == "1" and os.environ.get("PYTORCH_TUNABLEOP_TUNING") != "0":
        yield f"PYTORCH_TUNABLEOP_ENABLED=1 makes stock search at each new size of GEMM. {_SLOWER_STOCK}"
    if device.type == "cuda":
        arch = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0] if torch.version.hip else ""
        if arch:
            yield from _chip(device, arch)
            yield from _convolutions(device, arch.startswith(_INSTINCT))
        yield from _attention(device, arch)
    elif not torch.cuda.is_available():
        yield _why_no_gpu()


def _why_no_gpu() -> str:
    if not torch.version.hip:
        page = f"docs/install-{'windows' if sys.platform == 'win32' else 'linux'}.md"
        return f"No GPU is in use: this torch is not built for ROCm. For an AMD GPU, see {page}."
    if sys.platform == "win32":
        return (
            "No GPU is in use: ROCm sees none. Check HIP_VISIBLE_DEVICES, that AMD's Adrenalin driver is the version "
            "that this torch's release notes name, and that this torch is built for your card."
        )
    if _WSL_DEVICE.exists():
        return "No GPU is in use: ROCm sees none. Under WSL it needs AMD's packages for WSL, and Windows' own driver."
    return (
        "No GPU is in use: ROCm sees none. Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that you may "
        "open /dev/kfd and /dev/dri (the render group, or a container's --device options)."
    )


def _chip(device: torch.device, arch: str) -> Iterator[str]:
    built_for = [each.partition(":")[0] for each in torch.cuda.get_arch_list()]
    if built_for and arch not in built_for and not any("generic" in each or "spirv" in each for each in built_for):
        yield f"This torch has kernels for {', '.join(built_for)}, and none for {arch}. Install a build that has."
    if os.environ.get(_OVERRIDE) and sys.platform != "win32":  # which ignores it
        yield (
            f"{_OVERRIDE} makes every library choose its kernels for {arch}, whatever the chip is. "
            "Unset it only if this torch is built for your own chip: otherwise the GPU stops working."
        )
    if arch.startswith(_INSTINCT):
        if _NUMA_BALANCING.exists() and _NUMA_BALANCING.read_text().strip() == "1":
            yield (
                "Automatic NUMA balancing is on, which can stall Instinct GPUs. `sysctl kernel.numa_balancing=0` "
                "turns it off for the whole host, where it can slow programs that run on the CPU."
            )
    elif torch.cuda.get_device_properties(device).is_integrated:
        yield _about_an_apu(device)


def _about_an_apu(device: torch.device) -> str:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if card := next((f"cuda:{index}, {gpu.name}" for index, gpu in enumerate(gpus) if not gpu.is_integrated), None):
        return (
            f"This is the processor's own GPU, and the machine also has a card: {card}. HIP_VISIBLE_DEVICES picks "
            f"the one that programs use. A card with too little memory for your model can be slower, {_TIME_IT}."
        )
    setting = "Variable Graphics Memory in AMD's Adrenalin app, or the BIOS" if sys.platform == "win32" else "amd-ttm"
    return (
        f"This APU's GPU may use {gpus[device.index].total_memory / 2**30:.0f} GiB of the system's memory, and a race "
        f"that does not fit there waits. That limit is set with {setting}. "
        "What the GPU takes, the CPU loses, and a system that swaps is much slower."
    )


def _attention(device: torch.device, arch: str) -> Iterator[str]:
    if has_fused_attention(device):
        return
    advice = (
        "Stock attention falls back to the math kernel, which is slow and holds every score in memory. "
        "amdtune races its own kernels against it."
    )
    if arch.startswith(_AOTRITON_CHIPS) and os.environ.get(_AOTRITON) != "1":
        advice += (
            f" {_AOTRITON}=1 lets stock use fused kernels, if this torch has them for {arch}. "
            f"They are experimental, and can be slower or wrong, {_TIME_IT} and check its output."
        )
    yield advice


def has_fused_attention(device: torch.device) -> bool:
    heads = torch.empty(1, 8, 256, 64, dtype=torch.float16, device=device)
    call = cuda.SDPAParams(heads, heads, heads, None, 0.0, False, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def _convolutions(device: torch.device, is_instinct: bool) -> Iterator[str]:
    if miopen_searches(device):
        yield (
            "MIOpen searches for a kernel at each new size of convolution, which can take minutes. "
            "MIOPEN_FIND_MODE=FAST skips that, and lets amdtune race more ways through MIOpen. "
            f"Stock may then get a slower kernel, {_TIME_IT}."
        )
    if not _private.miopen_keeps_channels_last(4):
        risk = "It can be slower too" if is_instinct else "It has made Radeons much slower"
        yield (
            f"Stock copies channels-last tensors to NCHW for every convolution. {_NHWC}=1 stops that. "
            f"{risk}, {_TIME_IT}."
        )
    elif not is_instinct:
        yield (
            f"MIOpen gets channels-last tensors, which has made Radeons much slower. {_NHWC}=0 stops that. "
            f"It can be slower too, {_TIME_IT}."
        )
