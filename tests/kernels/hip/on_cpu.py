"""The HIP kernels on a CPU: g++ takes hipRTC's place, and hip_on_cpu.hpp the driver's."""

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from amdtune import _private
from amdtune.backends import hip
from amdtune.kernels.chip import amd_chip
from amdtune.kernels.hip import runtime

CPU = torch.device("cpu")
_HEADERS = "hip_on_cpu.hpp", "amd_instructions.hpp"


@functools.cache
def _library(chip, program):
    source = "".join(Path(__file__).with_name(name).read_text() for name in _HEADERS) + program.source()
    source += "".join(f"ENTRY({name})\n" for name in re.findall(r"^(?:KERNEL |GATED\()(\w+)", source, re.MULTILINE))
    flags = ["-std=c++20", "-Og", "-w", "-Wno-psabi", "-fno-strict-aliasing"]
    flags += shlex.split(os.environ.get("CXXFLAGS", ""))  # such as sanitizers
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *flags, "-shared", "-fPIC", f"-DLANES={chip.wave_size}", "-xc++", "-", "-o", f"{folder}/k.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


class _Driver:
    def __init__(self):
        self._libraries = {}

    def hipModuleGetFunction(self, function, library, name):
        address = ctypes.cast(library[f"enter_{name.decode()}"], ctypes.c_void_p).value
        ctypes.cast(function, ctypes.POINTER(ctypes.c_void_p))[0] = address
        self._libraries[address] = library

    def hipModuleLaunchKernel(self, function, *others):
        self._libraries[function.value].hipModuleLaunchKernel(function, *others)


@pytest.fixture
def on_cpu(monkeypatch, however_small):
    """Gives the candidates of a chip that take a call."""
    if not shutil.which("g++"):
        pytest.skip("needs g++ 12 or later")
    driver = _Driver()
    monkeypatch.setattr(runtime, "_module", _library)
    monkeypatch.setattr(runtime, "_driver", lambda name, _: getattr(driver, name))
    monkeypatch.setattr(_private, "stream_getter", lambda _: lambda: 0)

    def takers(arch, op, args):
        return [each for each in hip.candidates_on(amd_chip(CPU, arch, 2), op, args, "") if not each.refusal(args)]

    return takers
