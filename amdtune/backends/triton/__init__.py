"""Our Triton kernels. Each schedule of each kernel is a candidate."""

import importlib.util
import os
from collections.abc import Iterable

import torch

from amdtune.backends.candidate import Candidate
from amdtune.kernels.chip import Chip, amd_chip, chip_of
from amdtune.ops import Args

_OLDEST = (3, 4)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_unusable(device: torch.device) -> str | None:
    if device.type != ("cpu" if _interpreting() else "cuda"):
        return "it needs a GPU, or a CPU and TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. ROCm's torch brings its own build: do not take PyPI's"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    return None


def chip_for(device: torch.device) -> Chip:
    """The interpreter takes the schedules of a small CDNA chip."""
    return amd_chip(device, "gfx950", 4) if device.type == "cpu" else chip_of(device)


def candidates(op: str, args: Args) -> Iterable[Candidate]:
    from amdtune.backends.triton import offers

    return offers.candidates(op, args, chip_for(args[0].device))
