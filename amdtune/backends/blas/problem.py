"""A call of linear, matmul or scaled_mm in BLAS's terms.

BLAS is column-major, so it computes the transpose: its first operand is torch's second, and its `m` is torch's N.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from amdtune.kernels.views import as_rows, broadcast_strides, is_contiguous
from amdtune.ops import OPS, Args, TensorSpec
from amdtune.ops.spec import ALIGNMENT

ANY_ADDRESS = 256  # stands for a tensor in a query, which looks at addresses and reads nothing
_LARGEST = 2**31 - 1


class Matrix(NamedTuple):
    dtype: str
    transposed: bool
    ld: int
    batch_stride: int
    alignment: int = ALIGNMENT  # of its address, in bytes


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    a: Matrix
    b: Matrix
    out: Matrix
    bias: str | None = None  # the dtype of a bias that an epilogue can read
    addend: bool = False  # any other bias: the result starts as a copy of it
    scales: Literal["tensor", "row"] | None = None
    fast_accum: bool = False
    tf32: bool = False

    @property
    def pitches(self) -> tuple[int, int]:
        return self.a.ld, self.b.ld


def problem_of(op: str, specs: Args, tf32: bool = False) -> Problem | str:
    """The problem, or why BLAS cannot read these operands in place."""
    left, right, shape = specs[0], specs[1], OPS[op].result_shape(*specs)
    if op == "linear":
        right = TensorSpec(right.shape[::-1], right.strides[::-1], right.dtype, right.offset)
    if left.shape[-1] != right.shape[-2] or (op != "scaled_mm" and left.dtype != right.dtype):
        return "the operands do not fit each other"
    batch = shape[:-2]
    if right.ndim == 2 and (rows := as_rows(left)):
        left, batch = TensorSpec((rows.height, rows.width), (rows.pitch, 1), left.dtype, left.offset), ()
    if left.ndim < 2 or not (a := _matrix(right, batch)) or not (b := _matrix(left, batch)):
        return "BLAS cannot address an operand's layout"
    m, (n, k) = right.shape[-1], left.shape[-2:]
    if max(left.span, right.span, math.prod(shape)) > _LARGEST:
        return "a tensor is too large for 32-bit offsets"
    dtype = specs[6].removeprefix("torch.") if op == "scaled_mm" else left.dtype
    problem = Problem(m, n, k, math.prod(batch), a, b, Matrix(dtype, False, m, m * n if batch else 0))
    if op == "scaled_mm":
        return _scaled(problem, specs[2], specs[3], specs[4], specs[7])
    problem = problem._replace(tf32=tf32 and dtype == "float32")
    if (bias := specs[2]) is None:
        return problem
    fits_epilogue = _is_vector_of(m, bias) and bias.dtype == dtype and not batch
    return problem._replace(bias=dtype) if fits_epilogue else problem._replace(addend=True)


def _scaled(
    problem: Problem, left: TensorSpec, right: TensorSpec, bias: TensorSpec | None, fast_accum: bool
) -> Problem | str:
    per_tensor = left.numel == right.numel == 1
    if not per_tensor and not all(is_contiguous(scale) and not scale.offset for scale in (left, right)):
        return "the scales are not dense and aligned"
    if bias and not _is_vector_of(problem.m, bias):
        return "the bias is not a dense, aligned vector"
    scales: Literal["tensor", "row"] = "tensor" if per_tensor else "row"
    return problem._replace(bias=bias.dtype if bias else None, scales=scales, fast_accum=fast_accum)


def _is_vector_of(length: int, spec: TensorSpec) -> bool:
    return spec.shape[-1:] == (length,) and spec.numel == length and is_contiguous(spec) and not spec.offset


def _matrix(spec: TensorSpec, batch: Sequence[int]) -> Matrix | None:
    """A row-major matrix is its own transpose in column-major order, which is what the product needs."""
    steps = zip(batch, broadcast_strides(spec, len(batch) + 2), strict=False)
    dims = [(size, step) for size, step in steps if size > 1]
    if any(outer != size * step for (_, outer), (size, step) in itertools.pairwise(dims)):
        return None
    batch_stride, alignment = dims[-1][1] if dims else 0, math.gcd(spec.offset, ALIGNMENT)
    rows, columns = zip(spec.shape[-2:], spec.strides[-2:], strict=True)
    for transposed, (lines, pitch), (length, step) in [(False, rows, columns), (True, columns, rows)]:
        if (step == 1 or length == 1) and (pitch >= length or lines == 1):
            return Matrix(spec.dtype, transposed, pitch if lines > 1 else length, batch_stride, alignment)
    return None
