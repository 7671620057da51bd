"""Listing and running single solutions of hipBLASLt, or of cuBLASLt on an NVIDIA card."""

import functools
import threading
import weakref
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends.blas.lt_api import Api
from amdtune.backends.blas.problem import ANY_ADDRESS, Matrix, Problem
from amdtune.backends.native import require_no_capture, require_room
from amdtune.kernels.libraries import StatusError
from amdtune.kernels.views import allocator
from amdtune.ops import TensorSpec

_MOST_SOLUTIONS = 256  # from the top of the library's own ranking


class Library:
    """The library on one device."""

    def __init__(self, api: Api, device: torch.device) -> None:
        self.api, self.device = api, device
        # Creating a handle allocates, which graph capture forbids: this one serves captures, and queries.
        self.spare_handle = self._new_handle()
        self._handles: dict[int, c_void_p] = {}

    def _new_handle(self) -> c_void_p:
        """hipBLASLt exits if it cannot allocate and clear its memory."""
        require_no_capture()
        require_room(self.device)
        handle = c_void_p()
        with torch.cuda.device(self.device):
            self.api.call["Create"](byref(handle))
        return handle

    def handle_on(self, stream: int) -> c_void_p:
        """hipBLASLt's kernels keep counters in their handle's memory, so two streams must not share one."""
        if stream not in self._handles:
            if torch.cuda.is_current_stream_capturing():
                return self.spare_handle
            self._handles[stream] = self._new_handle()
        return self._handles[stream]


class _Object:
    """One of the library's descriptors."""

    def __init__(self, api: Api, kind: str, *args: int) -> None:
        self.pointer, self._constants, self._set = c_void_p(), api.constants, api.call[f"{kind}SetAttribute"]
        api.call[f"{kind}Create"](byref(self.pointer), *args)
        weakref.finalize(self, api.call[f"{kind}Destroy"], self.pointer).atexit = False

    def set(self, name: str, value: Any) -> None:
        self._set(self.pointer, self._constants[name], byref(value), sizeof(value))


class _Descriptors:
    """A problem as the library sees it. A call writes addresses into it, so threads cannot share one."""

    def __init__(self, api: Api, problem: Problem) -> None:
        self._api, self._batch = api, problem.batch
        m, n, k = problem[:3]
        self._layouts = self._layout(problem.a, m, k), self._layout(problem.b, k, n), self._layout(problem.out, m, n)
        self.layouts = [layout.pointer for layout in self._layouts]
        self.desc = desc = _Object(api, "MatmulDesc", api.compute_types[problem.tf32], api.dtypes["float32"])
        desc.set("MATMUL_DESC_TRANSA", c_int(api.operations[problem.a.transposed]))
        desc.set("MATMUL_DESC_TRANSB", c_int(api.operations[problem.b.transposed]))
        if problem.bias:
            desc.set("MATMUL_DESC_EPILOGUE", c_uint32(api.constants["EPILOGUE_BIAS"]))
            desc.set("MATMUL_DESC_BIAS_DATA_TYPE", c_int(api.dtypes[problem.bias]))
            desc.set("MATMUL_DESC_BIAS_POINTER", c_void_p(ANY_ADDRESS))
        for side in "AB" if problem.scales else "":
            desc.set(f"MATMUL_DESC_{side}_SCALE_POINTER", c_void_p(ANY_ADDRESS))
            if problem.scales == "row":
                desc.set(f"MATMUL_DESC_{side}_SCALE_MODE", c_int(api.constants["MATMUL_MATRIX_SCALE_OUTER_VEC_32F"]))
        if problem.fast_accum and "MATMUL_DESC_FAST_ACCUM" in api.constants:
            desc.set("MATMUL_DESC_FAST_ACCUM", c_int8(1))

    def _layout(self, matrix: Matrix, rows: int, columns: int) -> _Object:
        stored = (columns, rows) if matrix.transposed else (rows, columns)
        layout = _Object(self._api, "MatrixLayout", self._api.dtypes[matrix.dtype], *stored, matrix.ld)
        if self._batch > 1:
            layout.set("MATRIX_LAYOUT_BATCH_COUNT", c_int(self._batch))
            layout.set("MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", c_int64(matrix.batch_stride))
        return layout


def _preference(api: Api, problem: Problem) -> _Object:
    preference = _Object(api, "MatmulPreference")
    preference.set("MATMUL_PREF_MAX_WORKSPACE_BYTES", c_uint64(api.workspace_bytes))
    if "MATMUL_PREF_REDUCTION_SCHEME_MASK" in api.constants:
        # Partial sums stay in fp32, whatever torch's flags allow, and add up in a fixed order.
        preference.set("MATMUL_PREF_REDUCTION_SCHEME_MASK", c_uint32(api.constants["REDUCTION_SCHEME_COMPUTE_TYPE"]))
        preference.set("MATMUL_PREF_MIN_ALIGNMENT_A_BYTES", c_uint32(problem.a.alignment))
        preference.set("MATMUL_PREF_MIN_ALIGNMENT_B_BYTES", c_uint32(problem.b.alignment))
    return preference


@functools.lru_cache(maxsize=512)
def solutions(library: Library, problem: Problem) -> dict[str, bytes]:
    """The algorithms that the library proposes, by their identity. There are none if it declines the problem."""
    api, count = library.api, c_int()
    results = (api.Result * _MOST_SOLUTIONS)()
    try:
        described, preference = _Descriptors(api, problem), _preference(api, problem)
        a, b, out = described.layouts
        query = library.spare_handle, described.desc.pointer, a, b, out, out, preference.pointer
        with torch.cuda.device(library.device):
            api.call["MatmulAlgoGetHeuristic"](*query, len(results), results, byref(count))
    except StatusError:
        return {}
    return {api.identify(result.algo): bytes(result.algo) for result in results[: count.value] if not result.state}


@functools.lru_cache(maxsize=2**14)
def workspace_for(library: Library, problem: Problem, algo: bytes) -> int | None:
    """The bytes that a solution needs for exactly this problem. None if the library says that it cannot solve it."""
    api = library.api
    try:
        described = _Descriptors(api, problem)
        query = library.spare_handle, described.desc.pointer, described.layouts, c_float(problem.addend)
        with torch.cuda.device(library.device):
            size = api.workspace_for(api.Algo.from_buffer_copy(algo), *query)
    except StatusError:
        return None
    return size if size <= api.workspace_bytes else None


class Matmul:
    """One solution of one problem. Call it with the arguments of linear, matmul or scaled_mm."""

    def __init__(self, library: Library, problem: Problem, algo: bytes, result: TensorSpec) -> None:
        self._library, self._problem = library, problem
        self._workspace_bytes = workspace_for(library, problem, algo) or 0
        self._algo = byref(library.api.Algo.from_buffer_copy(algo))
        self._alpha, self._beta = byref(c_float(1)), byref(c_float(problem.addend))
        self._new_result = allocator(TensorSpec.contiguous(result.shape, result.dtype), library.device)
        self._stream = _private.stream_getter(library.device)
        self._matmul = library.api.call["Matmul"]
        self._per_thread = threading.local()

    def __call__(self, left: Tensor, right: Tensor, *rest: Any) -> Tensor:
        problem, out, stream = self._problem, self._new_result(), self._stream()
        try:
            described = self._per_thread.described
        except AttributeError:
            described = self._per_thread.described = _Descriptors(self._library.api, problem)
        desc, bias = described.desc, rest[2 if problem.scales else 0]
        if problem.scales:
            desc.set("MATMUL_DESC_A_SCALE_POINTER", c_void_p(rest[1].data_ptr()))
            desc.set("MATMUL_DESC_B_SCALE_POINTER", c_void_p(rest[0].data_ptr()))
        if problem.bias:
            desc.set("MATMUL_DESC_BIAS_POINTER", c_void_p(bias.data_ptr()))
        elif problem.addend:
            out.copy_(bias)
        # From torch's allocator on each call, which makes it safe across streams and in a graph.
        workspace = out.new_empty(self._workspace_bytes, dtype=torch.uint8) if self._workspace_bytes else None
        (a, b, c), address = described.layouts, out.data_ptr()
        self._matmul(
            self._library.handle_on(stream), desc.pointer,
            self._alpha, right.data_ptr(), a, left.data_ptr(), b,
            self._beta, address, c, address, c,
            self._algo, None if workspace is None else workspace.data_ptr(), self._workspace_bytes, stream,
        )  # fmt: skip
        return out
