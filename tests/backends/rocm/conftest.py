import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import ROOT


@pytest.fixture(scope="session")
def hipcc():
    """Runs the compiler on host code, and fails the test with its errors."""
    if os.environ.get("AMDTUNE_TEST_ROCM") != "1":
        pytest.skip("takes minutes: run `tox -e rocm`, or set AMDTUNE_TEST_ROCM=1")
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    compiler = shutil.which("hipcc") or shutil.which("hipcc", path=f"{rocm}/bin")
    if not compiler:
        pytest.skip("needs ROCm's hipcc")

    def run(*arguments):
        command = [compiler, "-x", "c++", "-std=c++20", "-D__HIP_PLATFORM_AMD__", "-w", *map(str, arguments)]
        compiled = subprocess.run(command, capture_output=True, text=True)
        assert compiled.returncode == 0, compiled.stderr[-5000:]

    def require(header):
        if not (Path(compiler).resolve().parent.parent / "include" / header).exists():
            pytest.skip(f"needs {header}")

    run.require = require
    return run


@pytest.fixture(scope="session")
def on_pretend_device(hipcc, tmp_path_factory):
    """What `on_pretend_device.py` finds for a backend and a chip, by case."""
    library = tmp_path_factory.mktemp("device") / "pretend_device.so"
    hipcc("-shared", "-fPIC", Path(__file__).with_name("pretend_device.cpp"), "-o", library)

    def run(backend, arch):
        environment = {**os.environ, "LD_PRELOAD": str(library), "PRETEND_ARCH": arch}
        command = [sys.executable, "-m", "tests.backends.rocm.on_pretend_device", backend]
        child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr[-5000:]
        lines = [json.loads(line) for line in child.stdout.splitlines() if line.startswith("{")]
        return {line["case"]: line for line in lines}

    return run
