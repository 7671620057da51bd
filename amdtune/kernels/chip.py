"""What a kernel's schedule needs to know of the processor."""

import functools
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

Family: TypeAlias = Literal["cdna", "rdna", "nvidia"]
Multiplier: TypeAlias = Family | Literal["vector"]

_PROGRAMS_PER_CU = 2


@dataclass(frozen=True)
class Chip:
    device: torch.device
    arch: str  # "gfx942", "sm_90"
    cus: int
    shared_bytes: int  # LDS for one workgroup

    @property
    def family(self) -> Family:
        return "nvidia" if self.arch.startswith("sm_") else "cdna" if self.arch.startswith("gfx9") else "rdna"

    @property
    def multiplier(self) -> Multiplier:
        """What multiplies matrices: the family's matrix units, or the vector units of Vega, RDNA and RDNA2."""
        has_none = self.arch.startswith(("gfx90", "gfx10")) and self.arch not in ("gfx908", "gfx90a")
        return "vector" if has_none else self.family

    @property
    def wave_size(self) -> int:
        return 64 if self.family == "cdna" else 32

    @property
    def has_tf32(self) -> bool:
        return self.arch == "gfx942" or (self.family == "nvidia" and int(self.arch[3:]) >= 80)

    @property
    def fp8_dtypes(self) -> tuple[str, ...]:
        """Those that its matrix units multiply."""
        if self.arch == "gfx942":
            return "float8_e4m3fnuz", "float8_e5m2fnuz"
        if self.arch.startswith(("gfx95", "gfx12")) or (self.family == "nvidia" and int(self.arch[3:]) >= 89):
            return "float8_e4m3fn", "float8_e5m2"
        return ()

    def split(self, rows: int, width: int, granule: int, per_cu: int = _PROGRAMS_PER_CU) -> tuple[int, int]:
        """Split each row until the grid covers the chip about twice. Many rows stay at one program each.

        Returns the programs for each row, and the elements for each program: a multiple of `granule`.
        """
        granules = max(1, cdiv(width, granule))
        share = cdiv(granules, max(1, min(granules, round(per_cu * self.cus / max(1, rows)))))
        return cdiv(granules, share), share * granule


@functools.cache
def chip_of(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    if not torch.version.hip:
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Chip(device, f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, shared_bytes)
    arch = gpu.gcnArchName.partition(":")[0]
    return amd_chip(device, arch, gpu.multi_processor_count)


def amd_chip(device: torch.device, arch: str, processors: int) -> Chip:
    # On RDNA, HIP counts workgroup processors, each of which is two compute units.
    cus = processors if arch.startswith("gfx9") else 2 * processors
    return Chip(device, arch, cus, (160 if arch == "gfx950" else 64) * 1024)


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()
