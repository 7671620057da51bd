"""aiter's Triton products for mixtures of experts, for int8, and for FP8 with a scale for each block."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter import configs
from amdtune.backends.aiter.adapters import Adapter
from amdtune.backends.aiter.gemm import SCALED, Config, TritonGemm
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec
from amdtune.ops.int_mm import EXACT_TERMS

SERVES = ("grouped_mm", "int_mm", "block_scaled_mm")
_BLOCKS = TritonGemm("basic", "gemm_a8w8_blockscale", "_gemm_a8w8_blockscale_kernel", "GEMM-A8W8_BLOCKSCALE")


def _why_not_grouped(_: Chip, rows: TensorSpec, weights: TensorSpec, offsets: TensorSpec) -> str | None:
    k, n = weights.shape[1:]
    layouts = [(k * n, 1, k)] + [(k * n, n, 1)] * (k != n)  # it takes a square row-major one for ambiguous
    if rows.strides != (k, 1) or weights.strides not in layouts:
        return "an operand is not dense, or the matrices are square and row-major"
    return operands.why_not_alike(rows, weights) or operands.why_not_half(rows)


def _grouped(config: Config, function: Function, *_: Any) -> Kernel:
    product = function.load()

    def run(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        sizes = offsets.diff(prepend=offsets.new_zeros(1))
        return product(rows, weights, sizes, preferred_element_type=rows.dtype, config=config)

    return run


def _why_not_integers(_: Chip, a: TensorSpec, b: TensorSpec) -> str | None:
    return "an operand is broadcast" if 0 in (*a.strides, *b.strides) else None


def _integers(config: Config, function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    """It sums in fp32, so it gets only as many terms at once as that holds exactly."""
    product = function.load()

    def run(a: Tensor, b: Tensor) -> Tensor:
        ones = a.new_ones(max(result.shape), dtype=torch.float32)
        parts = zip(torch.split(a, EXACT_TERMS, 1), torch.split(b, EXACT_TERMS), strict=True)
        sums = (product(left, right.t(), ones, ones, dtype=torch.int32, config=config) for left, right in parts)
        return reduce(Tensor.add_, sums)

    return run


def why_not_blocks(_: Chip, *specs: Any) -> str | None:
    return "it needs a 16-bit result" if specs[5] == "torch.float32" else None


def _blocks(function: Function, *_: Any) -> Kernel:
    product = function.load()
    return lambda a, b, scale_a, scale_b, bias, dtype: operands.add_bias(
        product(a, b.t(), scale_a, scale_b.t(), dtype=dtype), bias
    )


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    rows, inner = specs[0].shape[0], specs[0].shape[-1]
    if op == "int_mm":
        places = SCALED.places("ops.triton", SCALED.name)
        for suffix, config in SCALED.schedules(rows, min(inner, EXACT_TERMS), chip, release).items():
            yield Adapter(op, f"triton{suffix}", places, _why_not_integers, partial(_integers, config))
    elif op == "block_scaled_mm":
        chips = (chip.arch,) if release.ships_config(_BLOCKS.config_name, chip.arch) else ()
        yield Adapter(op, "triton", _BLOCKS.places("ops.triton", _BLOCKS.name), why_not_blocks, _blocks, chips)
    else:
        ours = {f":{tile}": configs.grouped_config(chip, tile) for tile in configs.gemm_tiles(chip, rows)}
        schedules: dict[str, Config] = {"": None} if release.ships_config("GMM", chip.arch) else {**ours}
        for suffix, config in schedules.items():
            yield Adapter(op, f"triton{suffix}", ["ops.triton.gmm:gmm"], _why_not_grouped, partial(_grouped, config))
