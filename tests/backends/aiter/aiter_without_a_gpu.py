"""A program that runs aiter's real Triton entry points through our adapters, on a machine with no GPU.

With TRITON_INTERPRET=1 it checks their results. Without, it compiles them for the chip. It prints a line of JSON for
each candidate and case.
"""

import importlib.machinery
import importlib.util
import json
import logging
import os
import re
import sys
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from amdtune.backends import aiter, own_kernels
from amdtune.backends.aiter import release
from amdtune.kernels.chip import amd_chip
from amdtune.ops import OPS
from amdtune.ops.cases import Case, spec
from amdtune.ops.cases import cases as cases_in
from amdtune.tuning.selftest.examine import cases_for
from tests.contract import sample_of, verify

CPU = torch.device("cpu")
HALF = "float16"  # the interpreter's bf16 arithmetic is wrong


class Driver:
    """Tells Triton, and through it aiter, which chip this is."""

    def __init__(self, chip):
        self.get_current_target = lambda: GPUTarget("hip", chip.arch, chip.wave_size)
        self.get_current_device = lambda: chip.arch
        self.get_current_stream = lambda _: 0


def import_only_its_python(folder, chip):
    """aiter's `__init__` and its `dtypes` need ROCm and a GPU. The rest is imported as it is."""
    package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("aiter", None, is_package=True))
    package.__path__, package.logger = [str(folder)], logging.getLogger("aiter")
    package.dtypes = types.SimpleNamespace(fp8=torch.float8_e4m3fn)
    chip_info = types.SimpleNamespace(get_cu_num=lambda: chip.cus, get_gfx=lambda: chip.arch)
    stubs = {"aiter.jit.utils.chip_info": chip_info, "aiter.utility.dtypes": package.dtypes}
    sys.modules.update({"aiter": package, **stubs})
    triton.runtime.driver.set_active(Driver(chip))
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=chip.cus)


def interpreting(chip):
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_assume = lambda *_: None  # its GEMMs assume that a stride is positive, and then pass 0
    scaled = OPS["scaled_mm"]
    scaled.stock = lambda *args: scaled.reference(*args).to(args[6])  # a CPU's stock lacks some of these forms
    cases = cases_for("aiter", CPU, dtypes=[HALF]) + cases_for("aiter", CPU, ["rms_norm", "layer_norm"], ["float32"])
    for case in cases_in(*chip.fp8_dtypes) if "float8_e4m3fn" in chip.fp8_dtypes else []:
        bias = case.specs[4] and spec(HALF, *case.specs[4].shape)
        cases.append(case._replace(specs=(*case.specs[:4], bias, None, f"torch.{HALF}", False)))
    cases = [case for case in cases if not case.name.startswith("long")]  # minutes in the interpreter
    return cases, lambda candidate, op, sample: {"error": verify(candidate, op, sample).error}


def compiling(chip):
    binaries, launch = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: binaries.append(launch(*args, **{**options, "warmup": True}))

    def compile_only(candidate, op, sample):
        candidate.build(sample.result, *sample.args)(*sample.args)
        code = binaries[-1].asm["amdgcn"]
        spills = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1])
        return {"lds": binaries[-1].metadata.shared, "spills": spills, "matrix": bool(re.search("v_(mfma|wmma)", code))}

    def attention(head):
        heads = spec(HALF, 1, 2, 256, head)
        return Case("scaled_dot_product_attention", str(head), (heads, heads, heads, None, 0.0, True, None, False))

    products = [Case("linear", str(rows), (spec(HALF, rows, 512), spec(HALF, 256, 512), None)) for rows in (8, 256)]
    return [*products, attention(128), attention(256)], compile_only


def main(folder, arch):
    chip = amd_chip(CPU, arch, 4)
    import_only_its_python(Path(folder), chip)
    release.find = lambda: release.Release(Path(folder), "real", triton_only=True)
    aiter.chip_of = lambda _: chip
    own_kernels.LEAST_ELEMENTS = own_kernels.LEAST_MULTIPLY_ADDS = 0
    cases, check = (interpreting if os.environ.get("TRITON_INTERPRET") == "1" else compiling)(chip)
    for case in cases:
        sample = sample_of(case, CPU)
        for candidate in aiter.candidates(case.op, sample.args):
            if candidate.refusal(sample.args) is None:
                print(case, candidate.name, file=sys.stderr)
                outcome = check(candidate, case.op, sample)
                print(json.dumps({"op": case.op, "case": case.name, "name": candidate.name, **outcome}), flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
