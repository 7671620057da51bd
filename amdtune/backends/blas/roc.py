"""Listing and running single solutions of rocBLAS."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from amdtune.backends.blas.problem import ANY_ADDRESS, Matrix, Problem
from amdtune.kernels.libraries import bind
from amdtune.kernels.views import allocator
from amdtune.ops import TensorSpec

CONSTANTS = {
    "rocblas_operation_none": 111,
    "rocblas_operation_transpose": 112,
    "rocblas_datatype_f16_r": 150,
    "rocblas_datatype_f32_r": 151,
    "rocblas_datatype_bf16_r": 168,
    "rocblas_gemm_algo_solution_index": 1,
    "rocblas_gemm_flags_none": 0,
}
_MATRIX = (c_void_p, c_int, c_int, c_int64)  # address, type, leading dimension, batch stride
_PROBLEM = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX * 2, c_int, c_int, c_int)
FUNCTIONS = {
    "rocblas_gemm_strided_batched_ex": (*_PROBLEM, c_int, c_uint32),
    "rocblas_gemm_strided_batched_ex_get_solutions": (*_PROBLEM, c_uint32, c_void_p, c_void_p),
}
_DTYPES = {
    "float16": CONSTANTS["rocblas_datatype_f16_r"],
    "bfloat16": CONSTANTS["rocblas_datatype_bf16_r"],
    "float32": CONSTANTS["rocblas_datatype_f32_r"],
}
_OPERATIONS = CONSTANTS["rocblas_operation_none"], CONSTANTS["rocblas_operation_transpose"]
_NO_FLAGS = CONSTANTS["rocblas_gemm_flags_none"]


class Library:
    """The library on one device. It borrows torch's handle, on which torch has set the current stream, that
    stream's workspace, and whether atomics are allowed."""

    def __init__(self, library: ctypes.CDLL, device: torch.device) -> None:
        self.device = device
        self.gemm, self.get_solutions = (bind(library, name, parameters) for name, parameters in FUNCTIONS.items())


def _handle() -> int:
    return torch.cuda.current_blas_handle()  # type: ignore[no-any-return]


class _Arguments:
    """What both functions take, up to the choice of a solution."""

    def __init__(self, problem: Problem) -> None:
        def described(matrix: Matrix) -> tuple[int, int, int]:
            return _DTYPES[matrix.dtype], matrix.ld, matrix.batch_stride

        operations = _OPERATIONS[problem.a.transposed], _OPERATIONS[problem.b.transposed]
        self._head = *operations, problem.m, problem.n, problem.k, byref(c_float(1))
        self._a, self._b, self._out = map(described, (problem.a, problem.b, problem.out))
        self._beta = byref(c_float(problem.addend))
        self._tail = problem.batch, _DTYPES["float32"], CONSTANTS["rocblas_gemm_algo_solution_index"]

    def at(self, a: int, b: int, out: int) -> tuple[Any, ...]:
        result = out, *self._out
        return _handle(), *self._head, a, *self._a, b, *self._b, self._beta, *result, *result, *self._tail


@functools.lru_cache(maxsize=512)
def solutions(library: Library, problem: Problem) -> tuple[int, ...]:
    """The indices of all that can solve exactly this problem. rocBLAS does not rank them."""
    count = c_int()
    with torch.cuda.device(library.device):
        query = _Arguments(problem).at(ANY_ADDRESS, 2 * ANY_ADDRESS, 3 * ANY_ADDRESS)
        library.get_solutions(*query, _NO_FLAGS, None, byref(count))
        indices = (c_int * count.value)()
        if indices:
            library.get_solutions(*query, _NO_FLAGS, indices, byref(count))
    return tuple(sorted(set(indices[: count.value]) - {0}))  # 0 leaves the choice to the library, as stock does


class Gemm:
    """One solution of one problem. Call it with the arguments of linear or matmul."""

    def __init__(self, library: Library, problem: Problem, index: int, result: TensorSpec) -> None:
        self._gemm, self._arguments, self._index = library.gemm, _Arguments(problem), index
        self._new_result = allocator(TensorSpec.contiguous(result.shape, result.dtype), library.device)

    def __call__(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        out = self._new_result()
        if bias is not None:
            out.copy_(bias)
        self._gemm(*self._arguments.at(right.data_ptr(), left.data_ptr(), out.data_ptr()), self._index, _NO_FLAGS)
        return out
