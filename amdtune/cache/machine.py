"""The machine that a measurement holds for."""

import functools
import platform
import re
from pathlib import Path

import msgspec
import torch

from amdtune import _private


class Machine(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a measurement holds for: a kind of device, and the libraries behind stock."""

    device: str
    arch: str
    torch: str
    runtime: str = ""
    dnn: str = ""  # the version of the MIOpen or cuDNN that is loaded

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.device} ({self.arch})", f"torch {self.torch}", self.runtime]))

    def differences(self, here: "Machine") -> list[str]:
        pairs = zip(self.__struct_fields__, msgspec.structs.astuple(self), msgspec.structs.astuple(here), strict=True)
        return [f"{name} {theirs or 'none'}, not {ours or 'none'}" for name, theirs, ours in pairs if theirs != ours]


@functools.cache
def machine_of(device: torch.device) -> Machine:
    version = str(torch.__version__)
    if device.type == "cpu":
        return Machine(_cpu_name(), torch.backends.cpu.get_cpu_capability(), version)
    if device.type != "cuda":
        return Machine(device.type, platform.machine(), version)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    runtime = f"hip {torch.version.hip}" if torch.version.hip else f"cuda {torch.version.cuda}"
    return Machine(f"{gpu.name}, {gpu.multi_processor_count} CUs", arch, version, runtime, _dnn_version())


def _dnn_version() -> str:
    try:
        return str(torch.backends.cudnn.version() or "")
    except RuntimeError:  # torch was built for another version, which does not stop its convolutions
        return str(_private.loaded_dnn_version())


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return model[1] if model else platform.processor() or platform.machine()
