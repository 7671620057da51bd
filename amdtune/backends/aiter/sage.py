"""Sage attention. It rounds queries and keys to int8, and values to FP8."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter import configs
from amdtune.backends.aiter.adapters import Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec
from amdtune.ops.attention import scale_of
from amdtune.ops.spec import DTYPES

SERVES = (operands.ATTENTION,)
_PLACE = "ops.triton.attention.fav3_sage:fav3_sage_func"  # its wrapper needs a part of aiter that Windows lacks
_WITH_FP8 = ("gfx942", "gfx950", "gfx120")
_RTOL = 0.1


def _why_not(_: Chip, query: TensorSpec, *others: Any) -> str | None:
    # Its rounding kernel takes only a power of two.
    return operands.why_not_flash(query, *others) or (
        None if query.shape[3] in (64, 128) else "the head is not 64 or 128"
    )


def _sage(function: Function, chip: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    attend, rounded, shipped = (
        Function(function.module, name, ()).load() for name in (function.name, "sage_quant", "get_sage_fwd_configs")
    )
    config: Any = configs.SAGE_ON_RDNA if chip.family == "rdna" else shipped()
    fp8, scale, group = DTYPES[chip.fp8_dtypes[0]], scale_of(specs[0], specs[6]), specs[0].shape[1] // specs[1].shape[1]
    blocks = {"BLKQ": config["BLOCK_M"], "BLKK": config["BLOCK_N"], "sm_scale": scale}

    def run(*heads: Tensor) -> Tensor:
        query, key, value = (each.contiguous() for each in heads)  # it writes its copies by the operands' strides
        parts = rounded(query, key, value, fp8, torch.finfo(fp8).max, **blocks)
        out = attend(*parts[0:6:2], *parts[1:6:2], softmax_scale=scale, causal=bool(specs[5]), config=dict(config))[0]
        is_blank = ~value.any(1, keepdim=True)  # as under an empty prompt. Its scale is 0, and it divides by that
        return out.masked_fill_(is_blank.repeat_interleave(group, 2), 0).to(query.dtype)

    return operands.by_position(run)


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    yield Adapter(op, "triton_sage", [_PLACE], _why_not, _sage, _WITH_FP8, rough_rtol=_RTOL)
