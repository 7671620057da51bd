"""aiter's norms."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter.adapters import INSTINCT, Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec
from amdtune.ops.norm import rms_eps
from amdtune.ops.spec import DTYPES

SERVES = ("rms_norm", "layer_norm", "group_norm")
_SAMPLES = 256  # of a group, for a rough mean
_WIDEST = 8192  # beyond it, the compiled RMS norm is another module, which the self-test does not build


def _why_not_triton(_: Chip, x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> str | None:
    # The RMS kernel tells the compiler that every row is aligned.
    return operands.why_not_rows(x, shape, *rest)


def _why_not_compiled(chip: Chip, x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> str | None:
    if math.prod(shape) > _WIDEST:
        return f"the rows are wider than {_WIDEST}"
    return operands.why_not_half(x) or _why_not_triton(chip, x, shape, *rest)


def _rows(function: Function, _: Chip, result: TensorSpec, x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> Kernel:
    return operands.on_rows(function.load(), math.prod(shape), rms_eps(DTYPES[x.dtype], rest[-1]))


def _why_old_rms(release: Release, _: Function) -> str | None:
    is_rewritten = release.function("ops.rmsnorm:rms_norm_opus")
    return None if is_rewritten else "before aiter 0.1.18 it takes minutes to build, even on a large host"


def _why_not_groups(_: Chip, x: TensorSpec, groups: int, *rest: Any) -> str | None:
    if math.prod(x.shape[2:]) % 4:  # its vector path gives four neighbours the weight of the first one's channel
        return "the pixels are not a multiple of 4"
    return operands.why_not_parameters(x, *rest[:-1]) or operands.why_unaligned(x)


def _why_old_groups(_: Release, function: Function) -> str | None:
    return None if "workspace" in function.parameters else "before aiter 0.1.19 all streams share its scratch memory"


def _centred(x: Tensor, groups: int) -> Tensor:
    """The kernel's variance is E[x^2] - E[x]^2, which a large mean turns into noise, and a flat image into NaN."""
    grouped = x.contiguous().view(len(x), groups, -1)
    sample = grouped[..., :: grouped.shape[2] // _SAMPLES | 1]
    return (grouped - sample.mean(2, keepdim=True)).view(x.shape)


def _groups(function: Function, *_: Any) -> Kernel:
    norm, slots = function.load(), Function(function.module, "_groupnorm_ws_slots", ()).load()

    def run(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x = _centred(x, groups)
        # The public function keeps one workspace for all streams, and frees it under a captured graph.
        out, workspace = torch.empty_like(x), x.new_empty(int(slots(x, groups)), dtype=torch.float32)
        norm(out, workspace, x, groups, weight, bias, eps)
        return out

    return run


def _triton_places(module: str, function: str) -> list[str]:
    return [f"ops.triton.normalization.{module}:{function}", f"ops.triton.{module}:{function}"]


_ADAPTERS = [
    Adapter("rms_norm", "triton", _triton_places("rmsnorm", "rms_norm"), _why_not_triton, _rows),
    Adapter("rms_norm", "hip", ["ops.rmsnorm:rms_norm"], _why_not_compiled, _rows, why_too_old=_why_old_rms),
    Adapter("layer_norm", "triton", _triton_places("norm", "layer_norm"), _why_not_triton, _rows),
    Adapter("layer_norm", "ck", ["ops.norm:layernorm2d_fwd"], _why_not_compiled, _rows, INSTINCT),
    Adapter(
        "group_norm",
        "hip_centred",
        ["ops.groupnorm:_groupnorm_run"],
        _why_not_groups,
        _groups,
        why_too_old=_why_old_groups,
    ),
]


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    return (adapter for adapter in _ADAPTERS if adapter.op == op)
