"""hipBLASLt's C API and cuBLASLt's, which it mirrors. All that differs between the two is in this file."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any, ClassVar

from amdtune.kernels.libraries import StatusError, bind

_P = c_void_p
_SET_ATTRIBUTE = (_P, c_int, _P, c_size_t)
_SHARED_FUNCTIONS = {
    "Create": (_P,),
    "MatrixLayoutCreate": (_P, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutSetAttribute": _SET_ATTRIBUTE,
    "MatrixLayoutDestroy": (_P,),
    "MatmulDescCreate": (_P, c_int, c_int),
    "MatmulDescSetAttribute": _SET_ATTRIBUTE,
    "MatmulDescDestroy": (_P,),
    "MatmulPreferenceCreate": (_P,),
    "MatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
    "MatmulPreferenceDestroy": (_P,),
    "MatmulAlgoGetHeuristic": (*[_P] * 7, c_int, _P, _P),
    "Matmul": (*[_P] * 14, c_size_t, _P),
}
_SHARED_CONSTANTS = {
    "EPILOGUE_BIAS": 4,
    "MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "MATMUL_DESC_A_SCALE_MODE": 31,
    "MATMUL_DESC_B_SCALE_MODE": 32,
    "MATMUL_MATRIX_SCALE_OUTER_VEC_32F": 3,  # from ROCm 7.0 and CUDA 12.9. Older libraries decline it
}
_SHARED_DTYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29}


def _result_fields(algo: Any) -> list[tuple[str, Any]]:
    rest = [("workspaceSize", c_size_t), ("state", c_int), ("wavesCount", c_float), ("reserved", c_int * 4)]
    return [("algo", algo), *rest]


class Api:
    """A loaded library. Constants and functions go by their names in the header, without the vendor's prefix."""

    prefix: ClassVar[str]
    functions: ClassVar[dict[str, tuple[Any, ...]]]
    constants: ClassVar[dict[str, int]]
    dtypes: ClassVar[dict[str, int]]
    operations: ClassVar[tuple[int, int]]  # as it is, transposed
    compute_types: ClassVar[tuple[int, int]]  # fp32, TF32
    workspace_bytes: ClassVar[int]
    Algo: ClassVar[Any]
    Result: ClassVar[Any]

    def __init__(self, library: ctypes.CDLL) -> None:
        self.call: dict[str, Callable[..., None]] = {
            name: bind(library, self.prefix + name, parameters) for name, parameters in self.functions.items()
        }

    def identify(self, algo: Any) -> str:
        """What tells this solution from the library's others, in every process."""
        raise NotImplementedError

    def workspace_for(self, algo: Any, handle: c_void_p, desc: c_void_p, layouts: Any, beta: c_float) -> int:
        """Raises StatusError if the solution cannot solve this problem."""
        raise NotImplementedError


class _HipAlgo(ctypes.Structure):
    _fields_ = (("data", c_uint8 * 16), ("max_workspace_bytes", c_size_t))


class _HipResult(ctypes.Structure):
    _fields_ = _result_fields(_HipAlgo)


# Two functions of the C++ namespace hipblaslt_ext, whose references are pointers to a C caller.
LINUX_NAMES = (
    "_ZN13hipblaslt_ext16getIndexFromAlgoER22_hipblasLtMatmulAlgo_t",
    "_ZN13hipblaslt_ext21matmulIsAlgoSupportedEPvP27hipblasLtMatmulDescOpaque_tPKv"
    "P29hipblasLtMatrixLayoutOpaque_tS6_S4_S6_S6_R22_hipblasLtMatmulAlgo_tRm",
)
WINDOWS_NAMES = (
    "?getIndexFromAlgo@hipblaslt_ext@@YAHAEAU_hipblasLtMatmulAlgo_t@@@Z",
    "?matmulIsAlgoSupported@hipblaslt_ext@@YA?AW4hipblasStatus_t@@PEAXPEAUhipblasLtMatmulDescOpaque_t@@PEBX"
    "PEAUhipblasLtMatrixLayoutOpaque_t@@3233AEAU_hipblasLtMatmulAlgo_t@@AEA_K@Z",
)


class HipApi(Api):
    prefix = "hipblasLt"
    functions = _SHARED_FUNCTIONS
    GET_INDEX, IS_SUPPORTED = WINDOWS_NAMES if sys.platform == "win32" else LINUX_NAMES
    constants: ClassVar = {
        **_SHARED_CONSTANTS,
        "MATRIX_LAYOUT_BATCH_COUNT": 0,
        "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 1,
        "MATMUL_DESC_TRANSA": 0,
        "MATMUL_DESC_TRANSB": 1,
        "MATMUL_DESC_EPILOGUE": 2,
        "MATMUL_DESC_BIAS_POINTER": 3,
        "MATMUL_DESC_BIAS_DATA_TYPE": 4,
        "MATMUL_DESC_A_SCALE_POINTER": 5,
        "MATMUL_DESC_B_SCALE_POINTER": 6,
    }
    dtypes: ClassVar = {**_SHARED_DTYPES, "float8_e4m3fnuz": 1000, "float8_e5m2fnuz": 1001}
    operations = 111, 112
    compute_types = 2, 6
    workspace_bytes = 2**27
    Algo, Result = _HipAlgo, _HipResult

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        self._index = library[self.GET_INDEX]
        self._is_supported = bind(library, self.IS_SUPPORTED, [_P] * 10)

    def identify(self, algo: Any) -> str:
        return str(self._index(byref(algo)))  # the number in TunableOp's Gemm_Hipblaslt_<index>

    def workspace_for(self, algo: Any, handle: c_void_p, desc: c_void_p, layouts: Any, beta: c_float) -> int:
        (a, b, out), alpha, size = layouts, c_float(1), c_size_t()
        self._is_supported(handle, desc, byref(alpha), a, b, byref(beta), out, out, byref(algo), byref(size))
        return size.value


class _CudaAlgo(ctypes.Structure):
    _fields_ = (("data", c_uint64 * 8),)


class _CudaResult(ctypes.Structure):
    _fields_ = _result_fields(_CudaAlgo)


class CudaApi(Api):
    prefix = "cublasLt"
    functions: ClassVar = {
        **_SHARED_FUNCTIONS,
        "MatmulAlgoCheck": (_P,) * 8,
        "MatmulAlgoConfigGetAttribute": (_P, c_int, _P, c_size_t, _P),
    }
    constants: ClassVar = {
        **_SHARED_CONSTANTS,
        "MATRIX_LAYOUT_BATCH_COUNT": 5,
        "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
        "MATMUL_DESC_TRANSA": 3,
        "MATMUL_DESC_TRANSB": 4,
        "MATMUL_DESC_EPILOGUE": 7,
        "MATMUL_DESC_BIAS_POINTER": 8,
        "MATMUL_DESC_A_SCALE_POINTER": 17,
        "MATMUL_DESC_B_SCALE_POINTER": 18,
        "MATMUL_DESC_FAST_ACCUM": 25,
        "MATMUL_DESC_BIAS_DATA_TYPE": 26,
        "MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
        "MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
        "MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
        "REDUCTION_SCHEME_COMPUTE_TYPE": 2,
        "ALGO_CONFIG_CLUSTER_SHAPE_ID": 8,
    }
    dtypes = _SHARED_DTYPES
    operations = 0, 1
    compute_types = 68, 77
    workspace_bytes = 2**25
    Algo, Result = _CudaAlgo, _CudaResult

    def identify(self, algo: Any) -> str:
        """Its nine settings, from the kernel's number to the cluster shape."""
        read, settings = self.call["MatmulAlgoConfigGetAttribute"], []
        for attribute in range(self.constants["ALGO_CONFIG_CLUSTER_SHAPE_ID"] + 1):
            value, size = c_uint64(), c_size_t()
            read(byref(algo), attribute, None, 0, byref(size))
            read(byref(algo), attribute, byref(value), size.value, byref(size))
            settings.append(str(value.value))
        return ".".join(settings)

    def workspace_for(self, algo: Any, handle: c_void_p, desc: c_void_p, layouts: Any, beta: c_float) -> int:
        (a, b, out), result = layouts, self.Result()
        self.call["MatmulAlgoCheck"](handle, desc, a, b, out, out, byref(algo), byref(result))
        if result.state:
            raise StatusError(f"cublasLtMatmulAlgoCheck gave state {result.state}")
        return int(result.workspaceSize)
