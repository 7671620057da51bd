"""The HIP kernels without a GPU: their logic on CPU threads, and real code objects from hipRTC."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from amdtune.backends import hip
from amdtune.kernels.chip import amd_chip
from amdtune.kernels.hip import plans, runtime
from amdtune.ops.cases import cases, spec
from tests.contract import sample_of, verify

CPU = torch.device("cpu")
CASES = [case for dtype in ("bfloat16", "float16", "float32") for case in cases(dtype) if case.op in hip._KERNELS]
ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]


@functools.cache
def built_for_the_cpu(wave_size, defines):
    source = Path(__file__).with_name("hip_on_cpu.hpp").read_text() + runtime.specialised_source(defines)
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-DWAVE={wave_size}", "-xc++", "-", "-o", f"{folder}/k.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def launch_on_cpu_threads(chip, name, defines, grid, _, *scalars):
    """Stands in for `runtime.Launch`."""
    library = built_for_the_cpu(chip.wave_size, tuple(defines.items()))
    values = [ctypes.c_float(value) if isinstance(value, float) else ctypes.c_longlong(value) for value in scalars]

    def launch(*tensors):
        pointers = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
        work_item = ctypes.CFUNCTYPE(None)(lambda: getattr(library, name)(*pointers, *values))
        library.launch(work_item, *grid, defines["THREADS"])

    return launch


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ 12 or later")
@pytest.mark.usefixtures("however_small")
@pytest.mark.parametrize(
    ("arch", "case"),
    [("gfx942", case) for case in CASES if case.specs[0].dtype == "bfloat16"]
    + [("gfx1100", case) for case in CASES if case.specs[0].dtype != "bfloat16" and case.name == "long_groups"],
    ids=str,
)
def test_logic_on_cpu_threads(monkeypatch, arch, case):
    monkeypatch.setattr(runtime, "Launch", launch_on_cpu_threads)
    monkeypatch.setattr(plans, "BLOCK_SIZES", {"cdna": (128,), "rdna": (64,)})
    sample = sample_of(case, CPU)
    (candidate,) = hip.candidates_on(amd_chip(CPU, arch, 2), case.op, "")
    if reason := candidate.refusal(sample.args):
        pytest.skip(reason)
    assert verify(candidate, case.op, sample).checks


def test_group_norm_has_one_module_for_all_image_sizes(monkeypatch):
    modules = set()
    monkeypatch.setattr(runtime, "Launch", lambda chip, name, defines, *_: modules.add(tuple(defines.items())))
    for size in [(64, 64), (125, 93), (26, 38), (25, 26)]:
        plans.GroupNorm(amd_chip(CPU, "gfx1100", 48), 128, spec("float16", 1, 320, *size), 32, None, None, 1e-5)
    assert [dict(defines)["VECTOR"] for defines in modules] == [8]


@pytest.fixture(scope="module")
def hiprtc():
    if not (path := os.environ.get("AMDTUNE_TEST_HIPRTC")):
        pytest.skip("set AMDTUNE_TEST_HIPRTC to the path of libhiprtc.so")
    return runtime.Compiler(ctypes.CDLL(path), "hiprtc")


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "vector"), [("bfloat_t", 8), ("half_t", 8), ("half_t", 1), ("float", 4)])
def test_hiprtc_compiles_without_spills(hiprtc, arch, dtype, vector):
    if arch == "gfx950" and "hip63" in os.environ["AMDTUNE_TEST_HIPRTC"]:
        pytest.skip("HIP 6.3 does not know gfx950")
    for threads in plans.BLOCK_SIZES[amd_chip(CPU, arch, 1).family]:
        defines = {"T": dtype, "W": dtype, "VECTOR": vector, "THREADS": threads}
        code = hiprtc.compile(runtime.specialised_source(tuple(defines.items())), arch)
        assert code.startswith(b"\x7fELF")
        # The metadata is MessagePack, in which a small number is one byte.
        assert re.findall(rb"\.vgpr_spill_count(.)", code, re.DOTALL) == [b"\0"] * 6
        assert set(re.findall(rb"\.wavefront_size(.)", code)) == {bytes([amd_chip(CPU, arch, 1).wave_size])}


def test_code_objects_are_cached_and_a_damaged_one_is_compiled_again(monkeypatch, tmp_path):
    class Counting:
        version, compiles = "1", 0

        def compile(self, source, arch):
            self.compiles += 1
            return f"{source} for {arch}".encode()

    compiler = Counting()
    monkeypatch.setattr(runtime, "compiler", lambda: compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert runtime.code_object("a", "gfx942") == runtime.code_object("a", "gfx942") == b"a for gfx942"
    (entry,) = (tmp_path / "amdtune" / "hip").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (runtime.code_object("a", "gfx942"), compiler.compiles) == (b"a for gfx942", 2)
