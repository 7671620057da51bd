"""gfx90a's matrix units flush fp16 subnormals to zero, and small gradients are subnormal.

In the backward pass, stock asks rocBLAS and MIOpen for other kernels that keep them. No candidate of ours does.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from amdtune import _private
from amdtune.backends.candidate import Candidate
from amdtune.backends.native import why_not_rocm
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args


def sparing_gradients(op: str, args: Args, candidates: Iterable[Candidate]) -> Iterable[Candidate]:
    """The candidates, which all decline if this call would lose gradients."""
    device = args[0].device
    if args[0].dtype != torch.float16 or why_not_rocm(device) or chip_of(device).arch != "gfx90a":
        return candidates
    if op.startswith("conv_backward") or (op in ("linear", "matmul") and _private.is_rocm_backward_pass()):
        return [dataclasses.replace(candidate, supports=_declines) for candidate in candidates]
    return candidates


def _declines(*_: Any) -> str:
    return "on gfx90a only stock keeps small fp16 gradients from becoming zero"
