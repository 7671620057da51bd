"""Other routes through PyTorch's own ops. They need nothing more, and most work on a CPU too."""

from collections.abc import Iterable

import torch

from amdtune.backends.candidate import Candidate
from amdtune.backends.torch import (
    attention,
    attention_training,
    chunked_attention,
    conv,
    conv_backward,
    conv_taps,
    conv_transpose,
    gemm,
    norm,
    resample,
)
from amdtune.backends.torch.routes import ROUTES
from amdtune.ops import Args

__all__ = [
    "attention",
    "attention_training",
    "candidates",
    "chunked_attention",
    "conv",
    "conv_backward",
    "conv_taps",
    "conv_transpose",
    "gemm",
    "norm",
    "resample",
    "why_unusable",
]


def why_unusable(device: torch.device) -> str | None:
    return None


def candidates(op: str, args: Args) -> Iterable[Candidate]:
    return ROUTES.get(op, [])
