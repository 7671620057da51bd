"""Every HIP kernel, compiled for AMD's chips by the real hipRTC."""

import ctypes
import os
import re

import msgspec
import pytest
import torch

from amdtune.kernels.chip import amd_chip
from amdtune.kernels.hip import runtime
from tests.kernels.hip.hip_cases import DTYPES, all_cases, programs_of

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201"]
SPILLS = ".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"


@pytest.fixture(scope="module")
def hiprtc():
    if not (path := os.environ.get("AMDTUNE_TEST_HIPRTC")):
        pytest.skip("set AMDTUNE_TEST_HIPRTC to the path of libhiprtc.so")
    return runtime.Compiler(ctypes.CDLL(path), "hiprtc")


def kernels_in(code):
    """From the ELF note of type 32 and name AMDGPU, which holds MessagePack."""
    note = re.search(rb"\x07\0\0\0(....)\x20\0\0\0AMDGPU\0\0", code, re.DOTALL)
    return msgspec.msgpack.decode(code[note.end() :][: int.from_bytes(note[1], "little")])["amdhsa.kernels"]


@pytest.mark.usefixtures("however_small")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_compiles_and_stays_in_registers(hiprtc, arch, dtype):
    if arch == "gfx950" and "hip63" in os.environ["AMDTUNE_TEST_HIPRTC"]:
        pytest.skip("HIP 6.3 does not know gfx950")
    chip, names, faults = amd_chip(torch.device("cpu"), arch, 1), set(), []
    for program in programs_of(arch, all_cases(dtype)):
        for kernel in kernels_in(hiprtc.compile(program.source(), arch)):
            names.add(kernel[".name"])
            assert kernel[".wavefront_size"] == chip.wave_size
            assert kernel[".group_segment_fixed_size"] <= chip.shared_bytes
            spills = [kernel[key] for key in SPILLS]
            faults += [(kernel[".name"], program.defines, spills)] * any(spills)
    assert not faults
    assert names >= {"convolve", "stage", "normalise", "resample", "group_norm", "rms_norm", "silu_and_mul"}
    assert ("softmax" in names) == (dtype != "float32")
