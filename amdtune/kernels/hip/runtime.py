"""Compiling and launching through hipRTC and HIP's module API, or through NVIDIA's, which they mirror."""

import contextlib
import ctypes
import functools
import hashlib
import tempfile
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_longlong, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from amdtune import _private
from amdtune.folders import cache_folder
from amdtune.kernels import libraries
from amdtune.kernels.chip import Chip
from amdtune.kernels.once import once

C_TYPES = {"float32": "float", "float16": "half_t", "bfloat16": "bfloat_t"}
MOST_THREADS = 2**32  # HIP's limit along a grid's x
MOST_BLOCKS = MOST_THREADS // 1024
MOST_BLOCKS_ALONG_Y = 65535

Scalar: TypeAlias = int | float | tuple[int, ...]  # a tuple is a struct of 32-bit integers


class Program(NamedTuple):
    """What is compiled into one binary. No size that changes between calls may be among the defines."""

    files: tuple[str, ...]
    defines: tuple[tuple[str, object], ...]
    threads: int

    @classmethod
    def of(cls, *files: str, threads: int, **defines: object) -> "Program":
        return cls(("common.hip", *files), (*defines.items(), ("THREADS", threads)), threads)

    def source(self) -> str:
        head = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        return head + "".join(Path(__file__).with_name(file).read_text("utf-8") for file in self.files)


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
        self._call("CreateProgram", byref(program), source.encode(), b"program.hip", 0, None, None)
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
def _module(chip: Chip, program: Program) -> c_void_p:
    code, module = code_object(program.source(), chip.arch), c_void_p()
    with torch.cuda.device(chip.device):
        torch.cuda.mem_get_info()  # gives this thread the device's context
        _driver("hipModuleLoadData", "cuModuleLoadData")(byref(module), code)
    return module


def _in_c(value: Scalar) -> Any:
    """An integer has 64 bits. A narrower parameter gets its low bytes, which come first."""
    if isinstance(value, tuple):
        return (c_int * len(value))(*value)
    return c_float(value) if isinstance(value, float) else c_longlong(value)


class Launch:
    """A kernel with its grid and scalars fixed. Call it with the tensors, which come first in its signature."""

    def __init__(
        self, chip: Chip, name: str, program: Program, grid: tuple[int, int], tensors: int, *scalars: Scalar
    ) -> None:
        self._function = c_void_p()
        module = _module(chip, program)
        _driver("hipModuleGetFunction", "cuModuleGetFunction")(byref(self._function), module, name.encode())
        self._launch = _driver("hipModuleLaunchKernel", "cuLaunchKernel")
        self._geometry = (*grid, 1, program.threads, 1, 1, 0)
        self._scalars = list(map(_in_c, scalars))
        self._scalar_addresses = [ctypes.addressof(scalar) for scalar in self._scalars]
        self._pointers, self._parameters = c_void_p * tensors, c_void_p * (tensors + len(scalars))
        self._stream = _private.stream_getter(chip.device)

    def __call__(self, *tensors: Tensor | None) -> None:
        pointers = self._pointers(*[None if tensor is None else tensor.data_ptr() for tensor in tensors])
        first = ctypes.addressof(pointers)
        parameters = self._parameters(*range(first, first + 8 * len(tensors), 8), *self._scalar_addresses)
        self._launch(self._function, *self._geometry, c_void_p(self._stream()), parameters, None)
