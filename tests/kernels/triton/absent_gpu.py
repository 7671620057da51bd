"""Compiling for a chip that is not here."""

import torch

from amdtune.kernels.chip import Chip, amd_chip
from amdtune.kernels.once import once

PROCESSORS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "gfx1100": 48, "gfx1151": 20, "gfx1201": 32}


class AbsentGpu:
    """Stands in for Triton's driver, which is asked for nothing but the target while compiling."""

    def __init__(self, chip):
        self.chip = chip

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        if self.chip.family == "nvidia":
            return GPUTarget("cuda", int(self.chip.arch[3:]), 32)
        return GPUTarget("hip", self.chip.arch, self.chip.wave_size)

    def get_current_device(self):
        return self

    def get_current_stream(self, device):
        return 0


def absent_chip(arch, monkeypatch):
    """For the rest of the test Triton compiles for it, and no binary is in memory yet."""
    import triton

    from amdtune.kernels.triton import launch

    cpu = torch.device("cpu")
    chip = Chip(cpu, arch, 132, 227 * 1024) if arch == "sm_90" else amd_chip(cpu, arch, PROCESSORS.get(arch, 40))
    for name in ("active", "_active"):  # in Triton 3.4, and later
        monkeypatch.setitem(vars(triton.runtime.driver), name, AbsentGpu(chip))
    monkeypatch.setattr(launch, "_binary", once(launch._binary.__wrapped__))
    return chip
