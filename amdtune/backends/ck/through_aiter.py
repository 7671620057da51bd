"""CK's batched GEMM, FP8 GEMM and attention. Packages of CK often lack these, and AMD builds and tests aiter's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter import release
from amdtune.backends.aiter.adapters import INSTINCT, Adapter, adapted
from amdtune.backends.aiter.attention import compiled_attention, why_not_attention
from amdtune.backends.aiter.gemm import dense_scales, why_not_scaled
from amdtune.backends.aiter.other_products import why_not_blocks
from amdtune.backends.aiter.release import Function
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import TensorSpec


def _why_not_batched(_: Chip, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None) -> str | None:
    if a.dtype != "bfloat16":  # it would take fp16 too, and return bf16's bits
        return "it takes only bfloat16"
    if a.shape[-1] % 8 or b.shape[-1] % 8:
        return "K or N is not a multiple of 8"
    if a.shape[-2] < 64 and a.shape[-1] <= 512:  # its kernels for few rows prefetch up to 8 steps of 64, and need more
        return "below 64 rows, K must be above 512"
    return operands.why_not_batched(a, b) or operands.why_unaligned(a, b)


def _batched(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    product = function.load()

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        # It reads no strides, and ignores the bias that it accepts.
        out = product(a.flatten(0, -3).contiguous(), b.mT.flatten(0, -3).contiguous(), dtype=a.dtype)
        return operands.add_bias(out.view(result.shape), bias)

    return run


def _why_not_scaled(chip: Chip, *specs: Any) -> str | None:
    a, b, _, _, bias, _, out_dtype, _ = specs
    if not a.dtype == b.dtype == chip.fp8_dtypes[0]:
        return f"it takes only {chip.fp8_dtypes[0]}"
    if a.strides != (a.shape[1], 1) or b.strides != (1, b.shape[0]) or a.shape[1] % 16 or b.shape[1] % 16:
        return "the operands are not dense along K, or K or N is not a multiple of 16"
    if bias and f"torch.{bias.dtype}" != out_dtype:
        return "the bias has another dtype than the result"
    return why_not_scaled(chip, *specs) or operands.why_unaligned(a, b, bias)


def _scaled(function: Function, *_: Any) -> Kernel:
    product = function.load()
    return lambda a, b, scale_a, scale_b, bias, _, dtype, __: product(
        a, b.t(), *dense_scales(a, b, scale_a, scale_b), bias=bias, dtype=dtype
    )


def _why_not_blocks(chip: Chip, *specs: Any) -> str | None:
    a, b, _, scale_b = specs[:4]
    if scale_b.shape[1] == b.shape[1] or a.strides[0] % 16 or b.strides[1] % 16:
        return "it needs square blocks, and rows that are aligned"
    return why_not_blocks(chip, *specs) or operands.why_unaligned(a, b)


def _blocks(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    product = function.load()

    def run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: Any) -> Tensor:
        out = a.new_empty(result.shape, dtype=dtype)
        product(a, b.t(), scale_a.contiguous(), scale_b.t().contiguous(), out)  # it reads no strides of scales
        return operands.add_bias(out, bias)

    return run


ADAPTERS = [
    Adapter(
        "matmul", "batched", ["ops.batched_gemm_op_bf16:batched_gemm_bf16_CK"], _why_not_batched, _batched, INSTINCT
    ),
    Adapter("scaled_mm", "fp8", ["ops.gemm_op_a8w8:gemm_a8w8_CK"], _why_not_scaled, _scaled, INSTINCT),
    Adapter("block_scaled_mm", "fp8", ["ops.gemm_op_a8w8:gemm_a8w8_blockscale_ck"], _why_not_blocks, _blocks, INSTINCT),
    *(
        Adapter(op, "flash", ["ops.mha:mha_fwd"], partial(why_not_attention, op), compiled_attention, INSTINCT)
        for op in operands.WHY_NOT_FLASH
    ),
]
SERVES = tuple(adapter.op for adapter in ADAPTERS)


def candidates(op: str, chip: Chip) -> Iterator[Candidate]:
    for adapter in ADAPTERS:
        if adapter.op == op:
            yield adapted("ck", adapter, chip, release.find())
