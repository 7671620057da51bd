"""int_mm(a, b): the product of two int8 matrices, in int32. A candidate must be exact."""

from typing import Any

from torch import Tensor

from amdtune import _private
from amdtune.ops.base import Bound, Cases, Op, spells
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, with_free_rows
from amdtune.ops.gemm import MATMUL
from amdtune.ops.pieces import Piece, Share

EXACT_TERMS = 2**10  # products of two int8 numbers, whose sum fp32 still holds exactly


class IntMatmul(Op):
    """Its rows have no buckets. A race would try stock at an odd number of them, which libraries may reject."""

    def takes(self, dtype: str) -> bool:
        return dtype == "int8"

    def reference(self, *args: Any) -> Tensor:
        product: Tensor = args[0].double() @ args[1].double()
        return product

    def piece(self, share: Share, *args: Any) -> Piece:
        piece = MATMUL.piece(share, *args, None)
        return piece._replace(args=piece.args[:2])

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return specs[0].shape[0], specs[1].shape[1]

    def obstacle(self, *specs: Any) -> str | None:
        a, b = specs
        if not (a.ndim == b.ndim == 2 and a.dtype == b.dtype == "int8" and a.shape[1] == b.shape[0]):
            return "the operands are not int8 matrices that fit"
        return "a sum could overflow" if a.shape[1] >= 2**17 else None

    def kin(self, *specs: Any) -> Kin:
        return with_free_rows(specs[0], 1, specs[1])

    def condition(self, *args: Any) -> None:
        for operand in args:
            operand.mul_(63).sub_(2)  # it wraps around, and reaches -128

    def work(self, *specs: Any) -> int:
        return MATMUL.work(*specs, None)

    def awkward_cases(self, t: str) -> Cases:
        yield "long", spec(t, 64, 2080), spec(t, 2080, 48, order=(1, 0))
        yield "row_major", spec(t, 96, 64), spec(t, 64, 32)


INT_MM = IntMatmul("int_mm", _private.int_mm)


@spells(*_private.int_mm_spellings)
def _int_mm(input: Tensor, mat2: Tensor) -> Bound:
    return Bound(INT_MM, (input, mat2))
