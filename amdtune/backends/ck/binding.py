"""The Python side of binding.cpp: a part's instances by name, CK's check of a problem, and a launch."""

import ctypes
import functools
import zlib
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from amdtune import _private

DTYPES = ("float16", "bfloat16", "float32")


class Problem(NamedTuple):
    """A convolution, or a group norm with its pixels as `input`. Channels and filters are those of one group."""

    dtype: int
    dims: int
    batch: int
    groups: int
    channels: int
    filters: int = 0
    input: tuple[int, ...] = ()
    window: tuple[int, ...] = ()
    output: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    eps: float = 0.0


class CProblem(ctypes.Structure):
    _fields_ = tuple(zip(Problem._fields, [c_int32] * 6 + [c_int32 * 3] * 6 + [c_double], strict=True))


class Instance(NamedTuple):
    index_here: int  # means nothing in another build, or on another chip
    workspace_bytes: int


class Binding:
    def __init__(self, library: ctypes.CDLL, device: torch.device) -> None:
        self.library, self.device = library, device
        library.amdtune_ck_text.restype = c_char_p
        for function in ("count", "name", "workspace", "run"):
            getattr(library, f"amdtune_ck_{function}").restype = c_int64
        library.amdtune_ck_run.argtypes = c_void_p, c_int32, *[c_void_p] * 6
        self.accepting = functools.lru_cache(maxsize=512)(self._accepting)
        self.names = functools.cache(self._names)

    def text(self) -> str:
        return str(self.library.amdtune_ck_text().decode(errors="replace"))

    def _names(self, dtype: int, dims: int) -> list[str]:
        kind, names = byref(CProblem(dtype, dims)), []
        if (count := self.library.amdtune_ck_count(kind)) < 0:
            raise RuntimeError(self.text())
        for index in range(count):
            self.library.amdtune_ck_name(kind, index)
            name, _, cpp_type = self.text().rpartition("\n")
            names.append(f"{''.join(name.split())}#{zlib.crc32(cpp_type.encode()):08x}")
        return names

    def _accepting(self, problem: Problem) -> dict[str, Instance]:
        """The instances that pass CK's own support check, by name."""
        found, described = {}, byref(CProblem(*problem))
        with torch.cuda.device(self.device):  # both the list and the check depend on the current device
            for index, name in enumerate(self.names(problem.dtype, problem.dims)):
                if (size := self.library.amdtune_ck_workspace(described, index)) >= 0:
                    found[name] = Instance(index, size)
        return found


class Launch:
    """One instance on one problem. Call it with dense, channels-last tensors."""

    def __init__(self, binding: Binding, problem: Problem, name: str) -> None:
        self._binding, self._problem = binding, byref(CProblem(*problem))
        self._index, self._workspace_bytes = binding.accepting(problem)[name]
        self._stream = _private.stream_getter(binding.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        workspace = out.new_empty(self._workspace_bytes, dtype=torch.uint8) if self._workspace_bytes else None
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in (x, weight, bias, out, workspace)]
        if self._binding.library.amdtune_ck_run(self._problem, self._index, *addresses, self._stream()):
            raise RuntimeError(f"Composable Kernel failed: {self._binding.text()}")
