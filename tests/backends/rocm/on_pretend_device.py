"""A program that drives a backend's real ROCm library, with pretend_device.cpp loaded in place of a GPU.

The library lists, checks and launches its kernels, and none runs. It prints a line of JSON for each case.
"""

import contextlib
import ctypes
import importlib
import json
import os
import struct
import sys

import torch

from amdtune import _private
from amdtune.backends import own_kernels
from amdtune.kernels import libraries
from amdtune.kernels.chip import amd_chip
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.cases import Case, spec
from amdtune.ops.cases import cases as cases_in
from amdtune.ops.spec import DTYPES, scalar_value
from amdtune.tuning.selftest.examine import cases_for

CPU = torch.device("cpu")
STREAM = 0x7F00_1234_5678
MOST_LAUNCHED = 40  # of the solutions for a case
RUNTIME = ctypes.CDLL(None)


def model_cases():
    """The heaviest calls of the SDXL, HunyuanVideo and Wan decoders, and OPT-125m's products."""

    def conv(name, t, channels, filters, *size, padding):
        ones = (1,) * len(size)
        specs = spec(t, 1, channels, *size), spec(t, filters, channels, *[3] * len(size)), spec(t, filters)
        return Case(f"conv{len(size)}d", name, (*specs, ones, padding, ones, 1))

    def norm(name, t, channels, *size):
        return Case("group_norm", name, (spec(t, 1, channels, *size), 32, spec(t, channels), spec(t, channels), 1e-6))

    for t in ("float16", "bfloat16"):
        for channels, filters, side in [(512, 512, 128), (512, 256, 512), (128, 128, 1024), (128, 3, 1024)]:
            yield conv(f"sdxl_{channels}_{filters}", t, channels, filters, side, side, padding=(1, 1))
        yield conv("hunyuan_512", t, 512, 512, 7, 66, 66, padding=(0, 0, 0))
        yield conv("hunyuan_128", t, 128, 128, 19, 258, 258, padding=(0, 0, 0))
        yield conv("wan_96", t, 96, 96, 6, 482, 834, padding=(0, 0, 0))
        yield norm("sdxl_128", t, 128, 1024, 1024)
        yield norm("hunyuan_512", t, 512, 5, 64, 64)
    for outer, inner in [(768, 768), (3072, 768), (768, 3072)]:
        yield Case("linear", f"opt_{outer}_{inner}", (spec(t, 128, inner), spec(t, outer, inner), spec(t, outer)))


def untouched(arg):
    """Memory that nothing reads costs nothing."""
    if not isinstance(arg, TensorSpec):
        return scalar_value(arg)
    skip = arg.offset // DTYPES[arg.dtype].itemsize
    return torch.empty(skip + arg.span, dtype=DTYPES[arg.dtype]).as_strided(arg.shape, arg.strides, skip)


def pretend(backend, chip):
    torch.version.hip = None if backend.__name__.endswith("ck") else "7"  # then any ROCm suits the binding
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.is_current_stream_capturing = lambda: False
    _private.stream_getter = lambda _: lambda: STREAM
    own_kernels.LEAST_ELEMENTS = own_kernels.LEAST_MULTIPLY_ADDS = 0
    backend.chip_of = lambda _: chip
    if backend.__name__.endswith("rocblas"):  # what torch does for its own handle
        rocblas, handle = libraries.load("rocblas"), ctypes.c_void_p()
        assert not rocblas.rocblas_create_handle(ctypes.byref(handle))
        assert not rocblas.rocblas_set_stream(handle, ctypes.c_void_p(STREAM))
        torch.cuda.current_blas_handle = lambda: handle.value


def launch(candidate, case, args):
    """Checks that a kernel goes to the current stream. Returns whether its arguments hold the tensors' addresses."""
    launches, size = ctypes.c_int.in_dll(RUNTIME, "launches"), ctypes.c_size_t.in_dll(RUNTIME, "last_arguments_size")
    launches.value = size.value = 0
    dtype = case.specs[6].removeprefix("torch.") if case.op == "scaled_mm" else case.specs[0].dtype
    result = TensorSpec.contiguous(OPS[case.op].result_shape(*case.specs), dtype)
    out = candidate.build(result, *args)(*args)
    assert out.shape == result.shape
    assert launches.value, candidate.name
    assert ctypes.c_void_p.in_dll(RUNTIME, "last_stream").value == STREAM
    passed = (ctypes.c_char * size.value).in_dll(RUNTIME, "last_arguments").raw
    tensors = [out, *args[: 4 if case.op == "scaled_mm" else 2]]
    return all(struct.pack("P", tensor.data_ptr()) in passed for tensor in tensors)


def main(name):
    backend, chip = importlib.import_module(f"amdtune.backends.{name}"), amd_chip(CPU, os.environ["PRETEND_ARCH"], 48)
    pretend(backend, chip)
    backend.load(CPU)
    cases = [*model_cases(), *cases_for(name, CPU), *(cases_in(*chip.fp8_dtypes) if chip.fp8_dtypes else ())]
    for case in (case for case in cases if case.op in backend.SERVES):
        args = tuple(map(untouched, case.specs))
        accepting = [candidate for candidate in backend.candidates(case.op, args) if not candidate.refusal(args)]
        most = 1 if case.specs[0].numel > 2**20 else MOST_LAUNCHED
        unaddressed = [candidate.name for candidate in accepting[:most] if not launch(candidate, case, args)]
        names = [candidate.name for candidate in accepting]
        print(json.dumps({"case": str(case), "names": names, "unaddressed": unaddressed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
