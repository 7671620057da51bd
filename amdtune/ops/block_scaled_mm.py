"""block_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype): the FP8 product with a scale for every 128 of K.

`scale_a` is [M, K / 128]. `scale_b` is [K / 128, N], or [K / 128, N / 128] for square blocks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops.base import Cases, Op, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, with_free_rows
from amdtune.ops.pieces import Piece, Share
from amdtune.ops.spec import TensorSpec

BLOCK = 128
_FOUR = 4  # scales in a vector. Stock wants whole vectors of them along M and along K


def dequantised(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    left = a.unflatten(1, (-1, BLOCK)).to(dtype).mul_(scale_a[:, :, None])
    right = b.t().unflatten(1, (-1, BLOCK)).unflatten(0, (scale_b.shape[1], -1)).to(dtype)
    return left.flatten(1), right.mul_(scale_b.t()[:, None, :, None]).reshape(b.shape[::-1]).t()


def _is_column_major(spec: TensorSpec) -> bool:
    return spec.strides[0] == 1 and (spec.shape[1] == 1 or spec.strides[1] == spec.shape[0])


class BlockScaledMatmul(Op):
    """Its rows have no buckets: a race would try stock at an odd number of them, which it rejects."""

    fp32_rtol = 2e-3  # FP8 matrix units keep fewer bits of the sum than fp32 has
    takes_fp8 = True
    stock_may_lack_it = True

    def reference(self, *args: Any) -> Tensor:
        product = torch.mm(*dequantised(*args[:4], wide_dtype(args[0])))  # type: ignore[call-arg]
        return product if args[4] is None else product.add_(args[4])

    def piece(self, share: Share, *args: Any) -> Piece:
        a, b, scale_a, scale_b, bias, out_dtype = args
        if len(a) >= b.shape[1]:
            part = share(len(a))
            return Piece(-2, part, (a[part], b, scale_a[part], scale_b, bias, out_dtype))
        some, width = share(scale_b.shape[1]), b.shape[1] // scale_b.shape[1]
        part = slice(some.start * width, some.stop * width)
        return Piece(
            -1, part, (a, b[:, part], scale_a, scale_b[:, some], bias if bias is None else bias[part], out_dtype)
        )

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return specs[0].shape[0], specs[1].shape[1]

    def obstacle(self, *specs: Any) -> str | None:
        a, b, scale_a, scale_b, bias, out_dtype = specs
        (m, k), n = a.shape, b.shape[1]
        if not (
            a.dtype.startswith("float8_e4m3") and b.dtype == a.dtype and scale_a.dtype == scale_b.dtype == "float32"
        ):
            return "the operands are not e4m3, or the scales not float32"
        if m % _FOUR or k % (_FOUR * BLOCK) or n % BLOCK:
            return f"M, N and K are not multiples of {_FOUR}, {BLOCK} and {_FOUR * BLOCK}"
        square = scale_b.shape == (k // BLOCK, n // BLOCK) and _is_column_major(scale_b)
        scales_fit = square or (scale_b.shape, scale_b.strides) == ((k // BLOCK, n), (n, 1))
        if not (scales_fit and scale_a.shape == (m, k // BLOCK) and _is_column_major(scale_a)):
            return "the scales are not for each row of the first operand, in stock's layout"
        if a.strides[1] != 1 or b.strides[0] != 1 or b.shape[0] != k or (bias and bias.shape != (n,)):
            return "the operands are not dense along K, or do not fit"
        return None if out_dtype in ("torch.float16", "torch.bfloat16", "torch.float32") else "the result is FP8"

    def kin(self, *specs: Any) -> Kin:
        return with_free_rows(specs[0], 1, specs[1], *specs[3:])

    def condition(self, *args: Any) -> None:
        args[2].abs_().add_(0.5)
        args[3].abs_().add_(0.5).mul_(args[0].shape[1] ** -0.5)

    def work(self, *specs: Any) -> int:
        return math.prod(self.result_shape(*specs), start=int(specs[0].shape[1]))

    def awkward_cases(self, t: str) -> Cases:
        if "e4m3" in t and torch.__version__ >= "2.10":  # earlier ones have no rule for its shape
            a, b, scale_a = spec(t, 36, 512), spec(t, 512, 256, order=(1, 0)), spec("float32", 36, 4, order=(1, 0))
            yield "squares", a, b, scale_a, spec("float32", 4, 2, order=(1, 0)), None, "torch.bfloat16"
            yield "columns", a, b, scale_a, spec("float32", 4, 256), None, "torch.float32"


BLOCK_SCALED_MM = BlockScaledMatmul("block_scaled_mm", lambda *args: _private.scaled_mm(*args[:5], None, args[5]))
