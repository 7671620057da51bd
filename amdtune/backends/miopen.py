"""Convolutions for which MIOpen may search for minutes. That is why this backend races only when it is named."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amdtune.backends.candidate import Candidate
from amdtune.backends.native import why_not_rocm
from amdtune.backends.torch.conv import CONVS, Conv, conv_supports
from amdtune.backends.torch.dnn import miopen_searches
from amdtune.backends.torch.routes import NEW_PROBLEMS, VERSION
from amdtune.ops import Args


def why_unusable(device: torch.device) -> str | None:
    return why_not_rocm(device)


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    if miopen_searches(args[0].device):  # else the torch backend has them
        yield from (dataclasses.replace(each, backend="miopen") for each in NEW_PROBLEMS.get(op, []))
    if op in CONVS:
        supports = conv_supports(lambda _: not torch.backends.cudnn.enabled or "stock uses MIOpen already")
        yield Candidate.of(_switched_on, "miopen", "switched_on", VERSION, supports)


def _switched_on(*args: Any) -> Tensor:
    return Conv(*args).run_with_library(True)
