"""The BLAS bindings against real headers, and against the real libraries on a stand-in for a device."""

import ctypes

import pytest

from amdtune.backends.blas import roc
from amdtune.backends.blas.lt_api import HipApi
from tests.backends import c_declarations as c

HIPBLASLT, ROCBLAS = "hipblaslt/hipblaslt-ext.hpp", "rocblas/rocblas.h"


def test_hipblaslts_constants_structs_and_symbols(hipcc, tmp_path):
    hipcc.require(HIPBLASLT)
    lines = c.lt_api(HipApi, "HIP")
    lines += c.function("hipblaslt_ext::getIndexFromAlgo", [ctypes.c_void_p])
    lines += c.function("hipblaslt_ext::matmulIsAlgoSupported", [ctypes.c_void_p] * 10)
    lines += ["void* used[] = {(void*)hipblaslt_ext::getIndexFromAlgo, (void*)hipblaslt_ext::matmulIsAlgoSupported};"]
    hipcc("-S", c.write(tmp_path / "check.cpp", HIPBLASLT, lines), "-o", assembly := tmp_path / "check.s")
    assert {HipApi.GET_INDEX, HipApi.IS_SUPPORTED} <= set(assembly.read_text().split())


def test_rocblass_constants_and_signatures(hipcc, tmp_path):
    hipcc.require(ROCBLAS)
    lines = c.constants(roc.CONSTANTS) + [line for each in roc.FUNCTIONS.items() for line in c.function(*each)]
    hipcc("-fsyntax-only", "-DROCBLAS_BETA_FEATURES_API", c.write(tmp_path / "check.cpp", ROCBLAS, lines))


@pytest.mark.parametrize(
    "wrong",
    [c.constants({"rocblas_operation_none": 0}), c.function("rocblas_set_stream", [ctypes.c_void_p, ctypes.c_int])],
    ids=["constant", "signature"],
)
def test_the_check_can_fail(wrong, hipcc, tmp_path):
    hipcc.require(ROCBLAS)
    with pytest.raises(AssertionError, match="static assertion failed"):
        hipcc("-fsyntax-only", c.write(tmp_path / "check.cpp", ROCBLAS, wrong))


@pytest.mark.parametrize(
    ("backend", "arch"),
    [
        *(("hipblaslt", arch) for arch in ("gfx90a", "gfx1100", "gfx1201")),
        *(("rocblas", arch) for arch in ("gfx90a", "gfx942", "gfx1100", "gfx1201")),
    ],
)
def test_the_real_library_lists_accepts_and_launches_solutions(backend, arch, hipcc, on_pretend_device):
    hipcc.require(HIPBLASLT if backend == "hipblaslt" else ROCBLAS)
    found = on_pretend_device(backend, arch)
    # That one of rocBLAS's is launched in another way, in which the stand-in cannot see the arguments.
    assert {name for line in found.values() for name in line["unaddressed"]} <= {"solution:-9"}
    assert {case for case, line in found.items() if not line["names"] and "broadcast" not in case} == set()
    assert all(len(line["names"]) > 1 for case, line in found.items() if "opt" in case)
    assert any(case.startswith("scaled_mm") for case in found) == ((backend, arch) == ("hipblaslt", "gfx1201"))
