"""Compiling and launching through hipRTC and HIP's module API, or through NVIDIA's, which they mirror."""

import contextlib
import ctypes
import functools
import hashlib
import tempfile
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_longlong, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.folders import cache_folder
from amdtune.kernels import libraries
from amdtune.kernels.chip import Chip
from amdtune.kernels.once import once

SOURCE = Path(__file__).with_name("kernels.hip")


class Compiler:
    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._library, self._prefix = library, prefix
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.version = f"{prefix} {major.value}.{minor.value}"

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, self._prefix + name)(*args):
            raise RuntimeError(f"{self._prefix}{name} failed with status {status}")

    def _read(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def compile(self, source: str, arch: str) -> bytes:
        """Returns a code object."""
        amd = self._prefix == "hiprtc"
        options = [f"--offload-arch={arch}", "-O3"] if amd else [f"--gpu-architecture={arch}"]
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), SOURCE.name.encode(), 0, None, None)
        try:
            try:
                self._call(
                    "CompileProgram", program, len(options), (c_char_p * len(options))(*map(str.encode, options))
                )
            except RuntimeError as error:
                raise RuntimeError(f"{error}: {self._read(program, 'ProgramLog').decode(errors='replace')}") from None
            return self._read(program, "Code" if amd else "CUBIN")
        finally:
            self._call("DestroyProgram", byref(program))


@functools.cache
def compiler() -> Compiler:
    name = "hiprtc" if torch.version.hip else "nvrtc"
    return Compiler(libraries.load(name), name)


def specialised_source(defines: Sequence[tuple[str, object]]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in defines) + SOURCE.read_text("utf-8")


def code_object(source: str, arch: str) -> bytes:
    """From the disk cache if it is there. An entry starts with its digest, so a damaged one is compiled again."""
    identity = "\n".join([compiler().version, str(torch.version.hip), arch, source])
    path = cache_folder() / "hip" / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    code = compiler().compile(source, arch)
    with contextlib.suppress(OSError):  # without a cache, the next process compiles too
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        Path(draft.name).replace(path)
    return code


def _driver(hip_name: str, cuda_name: str) -> Callable[..., None]:
    library, symbol = ("amdhip64", hip_name) if torch.version.hip else ("cuda", cuda_name)
    return libraries.bind(libraries.load(library), symbol)


@once
def _module(chip: Chip, defines: tuple[tuple[str, object], ...]) -> c_void_p:
    code, module = code_object(specialised_source(defines), chip.arch), c_void_p()
    with torch.cuda.device(chip.device):
        torch.cuda.mem_get_info()  # gives this thread the device's context
        _driver("hipModuleLoadData", "cuModuleLoadData")(byref(module), code)
    return module


class Launch:
    """A kernel with its grid and scalars fixed. Call it with the tensors, which come first in its signature."""

    def __init__(
        self, chip: Chip, name: str, defines: dict[str, Any], grid: tuple[int, int], tensors: int, *scalars: float
    ) -> None:
        self._function = c_void_p()
        module = _module(chip, tuple(defines.items()))
        _driver("hipModuleGetFunction", "cuModuleGetFunction")(byref(self._function), module, name.encode())
        self._launch = _driver("hipModuleLaunchKernel", "cuLaunchKernel")
        self._geometry = (*grid, 1, defines["THREADS"], 1, 1, 0)
        self._scalars = [c_float(value) if isinstance(value, float) else c_longlong(value) for value in scalars]
        self._scalar_addresses = [ctypes.addressof(scalar) for scalar in self._scalars]
        self._pointers, self._parameters = c_void_p * tensors, c_void_p * (tensors + len(scalars))
        self._stream = _private.stream_getter(chip.device)

    def __call__(self, *tensors: Tensor | None) -> None:
        pointers = self._pointers(*[None if tensor is None else tensor.data_ptr() for tensor in tensors])
        first = ctypes.addressof(pointers)
        parameters = self._parameters(*range(first, first + 8 * len(tensors), 8), *self._scalar_addresses)
        self._launch(self._function, *self._geometry, c_void_p(self._stream()), parameters, None)
