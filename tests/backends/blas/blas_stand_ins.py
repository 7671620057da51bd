"""Stand-ins for hipBLASLt and rocBLAS: not the libraries, but their C interfaces and documented rules, on a CPU.

They are reached through real C calls and raw addresses, and know nothing of the bindings' own tables.
"""

import ctypes
import itertools
from ctypes import CFUNCTYPE, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch

P = c_void_p
INVALID_VALUE = 3


def column_major(address, dtype, rows, columns, ld, batch=1, batch_stride=0):
    assert ld >= rows, "a leading dimension is below the number of rows"
    span = (batch - 1) * batch_stride + (columns - 1) * ld + rows
    memory = torch.frombuffer((ctypes.c_char * (span * dtype.itemsize)).from_address(address), dtype=dtype)
    return memory.as_strided((batch, rows, columns), (batch_stride, 1, ld))


class CLibrary:
    """Looks like a `ctypes.CDLL`. A broken rule is a status for the caller, and an entry in `violations`."""

    def __init__(self):
        self.violations, self.launches = [], []

    def __getitem__(self, symbol):
        method = getattr(
            self, "getIndex" if "getIndexFromAlgo" in symbol else "isSupported" if "IsAlgo" in symbol else symbol
        )

        def checked(*args):
            try:
                with torch._C._DisableTorchDispatch():
                    return method(*args) or 0
            except Exception as error:
                self.violations.append(f"{symbol}: {error!r}")
                return INVALID_VALUE

        return CFUNCTYPE(c_int, *method.parameters)(checked)


def takes(*parameters):
    def declare(method):
        method.parameters = parameters
        return method

    return declare


class HipBlasLt(CLibrary):
    """Has ten solutions. The odd ones need a workspace, and number 9 an even `n`. Its ranking depends on `n`."""

    DTYPES = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16, 28: torch.float8_e4m3fn, 29: torch.float8_e5m2}  # noqa: RUF012
    WORKSPACE = 4096

    def __init__(self):
        super().__init__()
        self.objects, self._ids, self.streams = {}, itertools.count(1), {}

    def _new(self, out, **fields):
        P.from_address(out).value = name = next(self._ids)
        self.objects[name] = fields

    def _setter(sizes):
        @takes(P, c_int, P, c_size_t)
        def set_attribute(self, name, attribute, value, size):
            field, expected_size = sizes[attribute]
            assert size == expected_size, f"{field} has {expected_size} bytes"
            self.objects[name][field] = int.from_bytes(ctypes.string_at(value, size), "little")

        return set_attribute

    hipblasLtMatrixLayoutSetAttribute = _setter({0: ("batch", 4), 1: ("batch_stride", 8)})
    hipblasLtMatmulPreferenceSetAttribute = _setter({1: ("workspace", 8)})
    hipblasLtMatmulDescSetAttribute = _setter(
        {0: ("op_a", 4), 1: ("op_b", 4), 2: ("epilogue", 4), 3: ("bias", 8), 4: ("bias_type", 4)}
        | {5: ("scale_a", 8), 6: ("scale_b", 8), 31: ("mode_a", 4), 32: ("mode_b", 4)}
    )

    @takes(P)
    def hipblasLtCreate(self, out):
        self._new(out)

    @takes(P)
    def hipblasLtMatrixLayoutDestroy(self, name):
        del self.objects[name]

    hipblasLtMatmulPreferenceCreate = hipblasLtCreate
    hipblasLtMatmulDescDestroy = hipblasLtMatmulPreferenceDestroy = hipblasLtMatrixLayoutDestroy

    @takes(P, c_int, c_uint64, c_uint64, c_int64)
    def hipblasLtMatrixLayoutCreate(self, out, dtype, rows, columns, ld):
        self._new(out, dtype=self.DTYPES[dtype], rows=rows, columns=columns, ld=ld)

    @takes(P, c_int, c_int)
    def hipblasLtMatmulDescCreate(self, out, compute_type, scale_type):
        assert (compute_type, scale_type) == (2, 0)
        self._new(out)

    def _solves(self, index, out):
        return index in range(9) or (index == 9 and self.objects[out]["columns"] % 2 == 0)

    @takes(*[P] * 7, c_int, P, P)
    def hipblasLtMatmulAlgoGetHeuristic(self, handle, desc, a, b, c, d, preference, most, results, count):
        left_out = self.objects[d]["columns"] % 9
        indices = [index for index in range(10) if index != left_out and self._solves(index, d)][:most]
        for place, index in enumerate(indices):  # a result has 56 bytes: the index leads, the workspace limit is at 16
            c_int.from_address(results + 56 * place).value = index
            c_size_t.from_address(results + 56 * place + 16).value = self.objects[preference]["workspace"]
        c_int.from_address(count).value = len(indices)

    @takes(P)
    def getIndex(self, algo):
        return c_int.from_address(algo).value

    @takes(*[P] * 10)
    def isSupported(self, handle, desc, alpha, a, b, beta, c, d, algo, workspace):
        index, desc = self.getIndex(algo), self.objects[desc]
        assert desc.get("epilogue") != 4 or desc.get("bias"), "a bias epilogue needs an address"
        c_size_t.from_address(workspace).value = self.WORKSPACE * (index % 2)
        return 0 if self._solves(index, d) else INVALID_VALUE

    @takes(*[P] * 14, c_size_t, P)
    def hipblasLtMatmul(self, handle, desc, alpha, a, la, b, lb, beta, c, lc, d, ld, algo, workspace, size, stream):
        index, desc = self.getIndex(algo), self.objects[desc]
        assert self._solves(index, ld), "the real library would launch this solution all the same"
        assert index % 2 == 0 or (workspace and size >= self.WORKSPACE), "the workspace is too small"
        assert len({self.objects[layout].get("batch", 1) for layout in (la, lb, lc, ld)}) == 1
        self.streams.setdefault(handle, set()).add(stream)
        a, b, c, d = (column_major(at, **self.objects[layout]) for at, layout in [(a, la), (b, lb), (c, lc), (d, ld)])
        a, b = ({111: matrix, 112: matrix.mT}[desc[op]].double() for matrix, op in [(a, "op_a"), (b, "op_b")])
        (m, n), out = d.shape[1:], c_float.from_address(alpha).value * a @ b
        if desc.get("scale_a"):
            per_row = desc.get("mode_a") == desc.get("mode_b") == 3
            out *= column_major(desc["scale_a"], torch.float32, m if per_row else 1, 1, m)
            out *= column_major(desc["scale_b"], torch.float32, 1, n if per_row else 1, 1)
        if c_float.from_address(beta).value:
            out += c_float.from_address(beta).value * c
        if desc.get("epilogue") == 4:  # one value for each row of D
            out += column_major(desc["bias"], self.DTYPES[desc["bias_type"]], m, 1, m)
        assert out.shape == d.shape
        d.copy_(out)
        self.launches.append(index)


class RocBlas(CLibrary):
    """Has `indices` as its solutions, in no order. Those above 100 need an even `n`."""

    DTYPES = {150: torch.float16, 151: torch.float32, 168: torch.bfloat16}  # noqa: RUF012
    HANDLE = 0x7F00_0000_0010
    MATRIX = P, c_int, c_int, c_int64
    PROBLEM = P, c_int, c_int, c_int, c_int, c_int, P, *MATRIX, *MATRIX, P, *MATRIX, *MATRIX, c_int, c_int, c_int

    def __init__(self):
        super().__init__()
        self.indices = [104, *range(12, 0, -1), -7]

    def _solutions(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        a, b, _, c, d, (_, compute_type, algo) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:17], rest[17:]
        assert (handle, compute_type, algo) == (self.HANDLE, 151, 1)
        assert all(matrix[0] for matrix in (a, b, c, d)), "a null pointer"
        assert a[2] >= {111: m, 112: k}[op_a]
        assert b[2] >= {111: k, 112: n}[op_b]
        assert c[0] != d[0] or c == d, "C and D overlap, and differ"
        return [index for index in self.indices if index <= 100 or n % 2 == 0]

    @takes(*PROBLEM, c_uint32, P, P)
    def rocblas_gemm_strided_batched_ex_get_solutions(self, *args):
        *problem, _, array, size = args
        found, size = self._solutions(*problem), c_int.from_address(size)
        if array:
            (c_int * size.value).from_address(array)[: len(found)] = found
        size.value = len(found)

    @takes(*PROBLEM, c_int, c_uint32)
    def rocblas_gemm_strided_batched_ex(self, *args):
        *problem, index, flags = args
        assert index in self._solutions(*problem)
        assert flags == 0
        _, op_a, op_b, m, n, k, alpha, *rest = problem

        def matrix(place, rows, columns, op=111):
            address, dtype, ld, stride = rest[place : place + 4]
            shape = (rows, columns) if op == 111 else (columns, rows)
            stored = column_major(address, self.DTYPES[dtype], *shape, ld, rest[17], stride)
            return stored if op == 111 else stored.mT

        out = c_float.from_address(alpha).value * matrix(0, m, k, op_a).double() @ matrix(4, k, n, op_b).double()
        beta = c_float.from_address(rest[8]).value
        matrix(13, m, n).copy_(out + beta * matrix(9, m, n) if beta else out)
        self.launches.append(index)
