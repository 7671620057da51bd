"""The cuBLASLt half of the binding against NVIDIA's header, which CUDA builds of torch bring along."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from amdtune.backends.blas.lt_api import CudaApi
from tests.backends import c_declarations

PACKAGES = Path(os.environ.get("AMDTUNE_TEST_NVIDIA", Path(torch.__file__).parent.parent))


def test_constants_structs_and_signatures(tmp_path):
    # NVIDIA's own packages lack the `crt` headers, which Triton's has.
    folders = [*PACKAGES.glob("nvidia/*/include"), *PACKAGES.glob("triton/backends/nvidia/include")]
    header = next((folder / "cublasLt.h" for folder in folders if (folder / "cublasLt.h").exists()), None)
    if not (header and shutil.which("c++")):
        pytest.skip("needs a C++ compiler, and a CUDA build of torch here or in AMDTUNE_TEST_NVIDIA")
    later = [name for name in CudaApi.constants if "SCALE_" in name and name not in header.read_text()]
    source = c_declarations.write(tmp_path / "check.cpp", header.name, c_declarations.lt_api(CudaApi, "CUDA", later))
    # The 16-bit types' headers need a whole CUDA toolkit, and only pointers to those types occur.
    (tmp_path / "halves.h").write_text("struct __half; struct __nv_bfloat16;")
    without_halves = ["-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-include", tmp_path / "halves.h"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *without_halves, *(f"-I{folder}" for folder in folders), source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr[-3000:]
