"""A program that runs aiter's real Triton entry points through our adapters, on a machine with no GPU.

With TRITON_INTERPRET=1 it checks their results. Without, it compiles them for the chip. It prints a line of JSON for
each candidate and case.
"""

import contextlib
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
    torch.cuda.current_device = lambda: CPU.index
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=chip.cus)


def mend_the_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    interpreter.InterpreterBuilder.create_assume = lambda *_: None  # its GEMMs assume a positive stride, and pass 0
    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    dtypes["fp8e5"] = torch.float8_e5m2

    def converted(array, source, target, _):  # its own rounding to FP8 loses the carry into the exponent
        values = torch.frombuffer(bytearray(array.tobytes()), dtype=dtypes[source.name]).to(dtypes[target.name])
        return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(array.shape)

    def tensors(*bounds):  # a loop's variable is a tensor in compiled code
        return (tl.full([], each, tl.int32) for each in range(*bounds))

    interpreter._convert_float = converted
    for name in ("aiter.ops.triton._triton_kernels.gmm", "aiter.ops.triton.gmm"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name).range = tensors


def checked(candidate, op, sample):
    """And then with the second operand, or attention's values, zeroed in place. Nothing may be stale, or NaN."""
    error = verify(candidate, op, sample).error
    if op == "conv2d" or "sage" in candidate.name:
        args = [each.clone() if torch.is_tensor(each) else each for each in sample.args]
        kernel = candidate.build(sample.result, *args)
        kernel(*args)
        args[1 if op == "conv2d" else 2].zero_()
        assert torch.equal(kernel(*args), OPS[op].stock(*args))
    assert "TRITON_PRINT_AUTOTUNING" not in os.environ
    return {"error": error}


def interpreting(chip):
    mend_the_interpreter()
    scaled = OPS["scaled_mm"]
    scaled.stock = lambda *args: scaled.reference(*args).to(args[6])  # a CPU's stock lacks some of these forms
    cases = cases_for("aiter", CPU, dtypes=[HALF, "int8"]) + cases_for(
        "aiter", CPU, ["rms_norm", "layer_norm"], ["float32"]
    )
    for case in cases_in(*chip.fp8_dtypes) if "float8_e4m3fn" in chip.fp8_dtypes else []:
        bias = case.specs[4] and spec(HALF, *case.specs[4].shape)
        options = (None, f"torch.{HALF}", False) if case.op == "scaled_mm" else (f"torch.{HALF}",)
        cases.append(case._replace(specs=(*case.specs[:4], bias, *options)))
    cases = [case for case in cases if case.op == "int_mm" or not case.name.startswith("long")]  # they take minutes
    return cases, checked


def compiling(chip):
    binaries, launch = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: binaries.append(launch(*args, **{**options, "warmup": True}))

    def compile_only(candidate, op, sample):
        binaries.clear()
        candidate.build(sample.result, *sample.args)(*sample.args)
        code = "".join(each.asm["amdgcn"] for each in binaries)
        spills = max(map(int, re.findall(r"\.vgpr_spill_count:\s+(\d+)", code)))
        lds = max(each.metadata.shared for each in binaries)
        return {"lds": lds, "spills": spills, "matrix": bool(re.search("v_(mfma|wmma)", code))}

    def attention(head):
        heads = spec(HALF, 1, 2, 256, head)
        return Case("scaled_dot_product_attention", str(head), (heads, heads, heads, None, 0.0, True, None, False))

    def products(rows):
        x, experts = spec(HALF, rows, 512), spec(HALF, 4, 512, 256, order=(0, 2, 1))
        yield Case("linear", str(rows), (x, spec(HALF, 256, 512), None))
        yield Case("grouped_mm", str(rows), (x, experts, spec("int32", 4)))
        yield Case("int_mm", str(rows), (spec("int8", rows, 512), spec("int8", 512, 256, order=(1, 0))))

    others = [
        each
        for each in cases_in(HALF)
        if (each.op, each.name) in [("conv2d", "same"), ("attention_backward", "causal")]
    ]
    return [*products(24), *products(256), attention(128), attention(256), *others], compile_only


@contextlib.contextmanager
def on_a_gpu_by_its_own_account():
    """Some of aiter's functions assert that their tensors are on one."""
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith("aiter."))
    yield
    del torch.Tensor.is_cuda


def main(folder, arch, *ops):
    chip = amd_chip(CPU, arch, 4)
    import_only_its_python(Path(folder), chip)
    release.find = lambda: release.Release(Path(folder), "real", triton_only=True)
    aiter.chip_of = lambda _: chip
    own_kernels.LEAST_ELEMENTS = own_kernels.LEAST_MULTIPLY_ADDS = 0
    cases, check = (interpreting if os.environ.get("TRITON_INTERPRET") == "1" else compiling)(chip)
    for case in [each for each in cases if each.op in ops or not ops]:
        sample = sample_of(case, CPU)
        for candidate in aiter.candidates(case.op, sample.args):
            if candidate.refusal(sample.args) is None:
                print(case, candidate.name, file=sys.stderr)
                outcome = check(candidate, case.op, sample)
                print(json.dumps({"op": case.op, "case": case.name, "name": candidate.name, **outcome}), flush=True)


if __name__ == "__main__":
    with torch.no_grad(), on_a_gpu_by_its_own_account():
        main(*sys.argv[1:])
