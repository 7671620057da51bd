"""Our HIP C++ kernels, one candidate for each block size."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.own_kernels import specs_of, supports_unless
from amdtune.backends.source_version import source_version
from amdtune.kernels.chip import Chip, chip_of
from amdtune.kernels.hip import plans, runtime
from amdtune.ops import Args, TensorSpec

_GATED = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
_KERNELS: dict[str, tuple[Callable[..., str | None], Callable[..., Kernel]]] = {
    "group_norm": (plans.group_norm_refusal, plans.GroupNorm),
    "rms_norm": (lambda x, shape, weight, _: plans.rows_refusal(x, len(shape), weight), plans.RmsNorm),
    **{op: (plans.rows_refusal, partial(plans.Gated, op)) for op in _GATED},
}


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    try:
        runtime.compiler()
    except OSError as error:
        return f"its run-time compiler is missing: {error}"
    return None


@functools.cache
def _version() -> str:
    return f"{runtime.compiler().version}+{source_version(plans)}"


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    return candidates_on(chip_of(args[0].device), op, _version())


def candidates_on(chip: Chip, op: str, version: str) -> Iterator[Candidate]:
    if op not in _KERNELS:
        return
    refusal, kernel = _KERNELS[op]
    supports = supports_unless(refusal, op, chip)

    def build(threads: int, _: TensorSpec, *args: Any) -> Kernel:
        return kernel(chip, threads, *specs_of(args))

    for threads in plans.BLOCK_SIZES[chip.family]:
        yield Candidate("hip", f"block{threads}", version, partial(build, threads), supports, compiles=True)
