"""rocBLAS's solutions, each a candidate."""

import functools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from amdtune.backends.blas import roc
from amdtune.backends.blas.problem import Problem, problem_of
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.native import declining, why_not_rocm
from amdtune.backends.own_kernels import common_refusal, specs_of
from amdtune.kernels import libraries
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args, TensorSpec

SERVES = ("linear", "matmul")
BUILDS = False
_REVISION = 1  # raise it when a change here alters what a solution computes, or how fast


@functools.cache
def load(device: torch.device) -> roc.Library:
    return roc.Library(libraries.load("rocblas"), device)


def why_unusable(device: torch.device) -> str | None:
    if reason := why_not_rocm(device):
        return reason
    try:
        load(device)
    except (OSError, AttributeError) as error:
        return f"its library is missing or too old: {error}. Reinstall torch, which brings it"
    return None


@functools.cache
def version() -> str:
    # With this variable rocBLAS hands GEMMs to hipBLASLt, or does not, and an index means another kernel.
    delegates = os.environ.get("ROCBLAS_USE_HIPBLASLT")
    return f"{libraries.build_of('rocblas')}{f'+lt{delegates}' if delegates else ''}+{_REVISION}"


def _problem(op: str, args: Args) -> Problem | str:
    specs = specs_of(args)
    problem = common_refusal(op, chip_of(args[0].device), specs) or problem_of(op, specs)
    if isinstance(problem, str):
        return problem
    return problem._replace(bias=None, addend=specs[2] is not None)  # rocBLAS has no epilogues


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    problem, library = _problem(op, args), load(args[0].device)
    if isinstance(problem, str):
        yield declining("rocblas", "solution", version(), problem)
        return

    def supports(index: int, *args: Any) -> bool | str:
        exact = _problem(op, args)
        if isinstance(exact, str):
            return exact
        return index in roc.solutions(library, exact) or "the library does not list it at this size"

    def build(index: int, result: TensorSpec, *args: Any) -> Kernel:
        exact = _problem(op, args)
        assert isinstance(exact, Problem), exact
        return roc.Gemm(library, exact, index, result)

    indices = roc.solutions(library, problem)
    if not indices:
        yield declining("rocblas", "solution", version(), "the library has no solution for this call")
    for index in indices:
        identity = "rocblas", f"solution:{index}", version()
        yield Candidate(*identity, partial(build, index), partial(supports, index), one_of_many=True)
