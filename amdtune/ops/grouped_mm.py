"""grouped_mm(rows, weights, offsets): the product of a mixture of experts.

`weights[i]` multiplies the rows from `offsets[i - 1]` up to `offsets[i]`. Rows after the last offset have no result.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops import tokens
from amdtune.ops.base import Args, Bound, Cases, spells, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, with_free_rows
from amdtune.ops.gemm import Gemm
from amdtune.ops.pieces import Piece, Share
from amdtune.ops.spec import ALIGNMENT, DTYPES


class GroupedMatmul(Gemm):
    autocast = "varies"

    def reference(self, *args: Any) -> Tensor:
        rows, weights, offsets = args
        wide = wide_dtype(rows)
        out: Tensor = rows.new_full(self.result_shape(*args), math.nan, dtype=wide)
        for weight, (start, end) in zip(weights, itertools.pairwise([0, *offsets.tolist()]), strict=True):
            if start < end:
                out[start:end] = rows[start:end].to(wide) @ weight.to(wide)
        return out

    def piece(self, share: Share, *args: Any) -> Piece:
        rows, weights, offsets = args
        part = share(len(rows))
        return Piece(-2, part, (rows[part], weights, offsets.clamp(part.start, part.stop) - part.start))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return specs[0].shape[0], specs[1].shape[2]

    def obstacle(self, *specs: Any) -> str | None:
        rows, weights, offsets = specs
        if rows.ndim != 2 or weights.ndim != 3 or offsets is None:
            return "it is not rows in groups, times a batch of matrices"
        if rows.shape[1] != weights.shape[1] or (offsets.shape, offsets.dtype) != (weights.shape[:1], "int32"):
            return "the shapes or the offsets do not fit"
        if rows.strides[1] != 1 or rows.strides[0] * DTYPES[rows.dtype].itemsize % ALIGNMENT:
            return "the rows are not dense and aligned"
        return super().obstacle(*specs)

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        return tokens.resize_dims(specs[0], resize, -2), *specs[1:]

    def fold(self, *specs: Any) -> Args:
        return specs

    def kin(self, *specs: Any) -> Kin:
        return with_free_rows(specs[0], 1, *specs[1:])

    def condition(self, *args: Any) -> None:
        """Groups of many sizes, the second of them empty."""
        super().condition(*args)
        rows, _, offsets = args
        ends = list(itertools.accumulate((3 * group + 4) % 7 for group in range(len(offsets))))
        offsets.copy_(torch.tensor([len(rows) * end // ends[-1] for end in ends], device="cpu"))

    def awkward_cases(self, t: str) -> Cases:
        if _private.has_grouped_mm_everywhere:
            yield "experts", spec(t, 150, 72), spec(t, 5, 72, 40, order=(0, 2, 1)), spec("int32", 5)
            yield "few_rows", spec(t, 4, 64, gap=8), spec(t, 9, 64, 24), spec("int32", 9)


GROUPED_MM = GroupedMatmul("grouped_mm", _private.grouped_mm)


@spells(*_private.grouped_mm_spellings)
def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Bound:
    is_plain = bias is None and out_dtype in (None, input.dtype)
    return Bound(GROUPED_MM, (input, mat2, offs), None if is_plain else "it has a bias, or a result of another dtype")
