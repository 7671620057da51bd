"""scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum): the FP8 product."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops import switches, tokens
from amdtune.ops.base import Args, Bound, Cases, Op, spells, wide_dtype
from amdtune.ops.block_scaled_mm import BLOCK_SCALED_MM
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, freed, with_free_rows
from amdtune.ops.pieces import Piece, Share, cut, longest

_TENSOR_WISE, _ROW_WISE, _BY_128, _BY_128X128 = 0, 1, 4, 5  # torch.nn.functional.ScalingType


class ScaledMatmul(Op):
    fp32_rtol = 2e-3  # FP8 matrix units keep fewer bits of the sum than fp32 has
    takes_fp8 = True

    def reference(self, *args: Any) -> Tensor:
        a, b, scale_a, scale_b, bias = args[:5]
        product: Tensor = a.to(wide_dtype(a)) @ b.to(wide_dtype(a)) * scale_a * scale_b
        return product if bias is None else product + bias

    def piece(self, share: Share, *args: Any) -> Piece:
        shape = self.result_shape(*args)
        part = share(shape[dim := longest(shape)])
        places = (0, 2) if dim == -2 else (1, 3, 4)
        return Piece(dim, part, tuple(cut(arg, dim, part) if at in places else arg for at, arg in enumerate(args)))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return specs[0].shape[0], specs[1].shape[1]

    def obstacle(self, *specs: Any) -> str | None:
        a, b, scale_a, scale_b, _, scale_result, out_dtype, _ = specs
        if a.ndim != 2 or b.ndim != 2 or not a.dtype.startswith("float8"):
            return "the operands are not FP8 matrices"
        if scale_result or out_dtype not in ("torch.float16", "torch.bfloat16", "torch.float32"):
            return "the result is FP8"
        per_row = (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
        if scale_a.dtype != "float32" or not (per_row or scale_a.numel == scale_b.numel == 1):
            return "the scales are not for each tensor, row or block of 128"
        return None

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        a, b, scale_a, *rest = specs
        return tokens.resize_dims(a, resize, -2), b, tokens.resize_dims(scale_a, resize, -2), *rest

    def fold(self, *specs: Any) -> Args:
        return *specs[:2], *(scale.resized(()) if scale.numel == 1 else scale for scale in specs[2:4]), *specs[4:]

    def kin(self, *specs: Any) -> Kin:
        a, b, scale_a, *rest = self.fold(*specs)
        return with_free_rows(a, 1, b, freed(scale_a, [0]), *rest)

    def condition(self, *args: Any) -> None:
        args[2].abs_().add_(0.5)
        args[3].abs_().add_(0.5).mul_(args[0].shape[1] ** -0.5)

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return [switches.TUNABLEOP] * (device_type == "cuda")

    def work(self, *specs: Any) -> int:
        return math.prod(self.result_shape(*specs), start=int(specs[0].shape[1]))

    def awkward_cases(self, t: str) -> Cases:
        one = spec("float32")
        if "e5m2" in t:  # cuBLASLt does not multiply two of these
            e4m3 = "float8_e4m3fnuz" if t.endswith("fnuz") else "float8_e4m3fn"
            a, b = spec(t, 64, 256), spec(e4m3, 256, 128, order=(1, 0))
            yield "mixed", a, b, one, one, None, None, "torch.float16", False
        else:
            a, b = spec(t, 48, 160), spec(t, 160, 80, order=(1, 0))
            yield "per_tensor", a, b, one, one, spec("bfloat16", 80), None, "torch.bfloat16", False
            yield "per_row", a, b, spec("float32", 48, 1), spec("float32", 1, 80), None, None, "torch.bfloat16", True


SCALED_MM = ScaledMatmul("scaled_mm", _private.scaled_mm)


@spells(*_private.scaled_mm_spellings)
def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Bound:
    if scale_a.ndim == 2 and scale_a.shape[1] > 1 and scale_a.dtype == torch.float32 and scale_result is None:
        obstacle = "fast accumulation is on" if use_fast_accum else None
        return Bound(BLOCK_SCALED_MM, (input, mat2, scale_a, scale_b, bias, out_dtype), obstacle)
    return Bound(SCALED_MM, (input, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum))


@spells(*_private.scaled_mm_v2_spellings, takes_tensor_lists=True)  # what torch.nn.functional.scaled_mm calls
def _scaled_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Bound:
    first, second, recipes = scale_a[0], scale_b[0], [*recipe_a, *recipe_b]
    second = second.t() if recipes == [_BY_128, _BY_128] else second
    bound = _scaled_mm(input, mat2, first, second, bias, None, out_dtype, use_fast_accum)
    if bound.op is BLOCK_SCALED_MM:
        implied = [_BY_128, _BY_128 if second.shape[-1] == mat2.shape[-1] else _BY_128X128]
    else:
        implied = [_TENSOR_WISE if first.numel() == second.numel() == 1 else _ROW_WISE] * 2
    is_plain = recipes == implied and len(scale_a) == len(scale_b) == 1 and not any([*swizzle_a, *swizzle_b])
    return bound if is_plain and not contraction_dim else bound._replace(obstacle="this kind of scaling is not tuned")
