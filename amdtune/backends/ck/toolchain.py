"""Finding hipcc and Composable Kernel, and building the binding with them into the cache."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from amdtune.folders import cache_folder
from amdtune.kernels import libraries

SOURCE = Path(__file__).with_name("binding.cpp")
PARTS = ("conv", "norm")
_INSTANCES = "libdevice_conv_operations"


def build_folder() -> Path:
    return cache_folder() / "ck"


@dataclass(frozen=True)
class Toolchain:
    hipcc: Path
    root: Path  # holds include/ck

    def _macro(self, header: str, name: str) -> str:
        found = re.search(rf"#define {name} +(\S+)", (self.root / "include" / header).read_text("utf-8"))
        return found[1] if found else "unknown"

    @property
    def hip_major(self) -> str:
        return self._macro("hip/hip_version.h", "HIP_VERSION_MAJOR")

    @functools.cached_property
    def instances(self) -> Path | None:
        """CK's library of convolutions, static or shared."""
        patterns = (f"{folder}/{_INSTANCES}.{kind}" for folder in ("lib*", "lib/*") for kind in ("so", "a"))
        return next((path for pattern in patterns for path in sorted(self.root.glob(pattern))), None)

    @functools.cached_property
    def version(self) -> str:
        """CK's version number seldom changes, so the builds of HIP, of its instances and of our source count too."""
        hip = [self._macro("hip/hip_version.h", f"HIP_VERSION_{part}") for part in ("MAJOR", "MINOR", "PATCH")]
        identity = hip, self.instances and self.instances.stat().st_size, SOURCE.read_text("utf-8")
        return f"{self._macro('ck/version.h', 'CK_VERSION')}+{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"

    def path_of(self, part: str, arch: str) -> Path:
        name = f"{part}-{arch}-{self.version}-hip{torch.version.hip}.so"
        return build_folder() / name

    def why_unbuilt(self, part: str, arch: str) -> str:
        log = self.path_of(part, arch).with_suffix(".log")
        if not os.path.exists(log):  # `Path.exists` raises in a folder that cannot be read
            return "the binding is not built. Run `amdtune selftest --backend ck`"
        lines = log.read_text("utf-8", "replace").splitlines()
        return f"the binding failed to build (see {log}): {next((line for line in lines if 'error' in line), '')}"

    def build(self, part: str, arch: str) -> None:
        """Leaves the library at `path_of`, whole or not at all, and the compiler's output beside it."""
        target = self.path_of(part, arch)
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"), tempfile.TemporaryDirectory(dir=target.parent) as folder:
            if target.exists():
                return
            with target.with_suffix(".log").open("w") as log:
                for command in self._commands(part, arch):
                    if subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False).returncode:
                        return
            Path(folder, "binding.so").replace(target)

    def _commands(self, part: str, arch: str) -> list[list[str]]:
        hipcc = [str(self.hipcc), f"--offload-arch={arch}"]
        compiling = [*hipcc, "-std=c++20", "-O3", "-fPIC", f"-DPART_{part}", f"-I{self.root / 'include'}"]
        linking = [*hipcc, "-shared", "binding.o", "-no-hip-rt", "-Wl,--no-undefined", "-o", "binding.so"]
        needed = [libraries.file_of("amdhip64")]  # torch's own: to a second copy, its streams would mean nothing
        if part == "conv":  # its kernels are in CK's library, so it has no device code of its own
            compiling.append("--offload-host-only")
            needed.insert(0, self.instances or self.root / "lib" / f"{_INSTANCES}.a")
        linking += [f"-Wl,{library},-rpath,{library.parent}" for library in needed]
        return [[*compiling, "-c", str(SOURCE), "-o", "binding.o"], linking]


@functools.cache
def find() -> Toolchain | str:
    """The toolchain, or why there is none."""
    if sys.platform == "win32":
        return "amdtune's binding to Composable Kernel needs Linux"
    on_path = shutil.which("hipcc")
    roots = [os.environ.get("ROCM_PATH"), on_path and Path(on_path).resolve().parent.parent, "/opt/rocm"]
    with_hipcc = [Path(root) for root in roots if root and Path(root, "bin/hipcc").exists()]
    if not with_hipcc:
        return "hipcc was not found. Install ROCm's development packages, or set ROCM_PATH"
    root = next((root for root in with_hipcc if (root / "include/ck/ck.hpp").exists()), None)
    if root is None:
        return f"{with_hipcc[0]} has no headers of Composable Kernel. Install composablekernel-dev"
    toolchain = Toolchain(root / "bin/hipcc", root)
    if torch.version.hip and toolchain.hip_major != (wanted := torch.version.hip.partition(".")[0]):
        return f"{root} has HIP {toolchain.hip_major}, and torch has HIP {wanted}. Set ROCM_PATH to a ROCm {wanted}"
    return toolchain
