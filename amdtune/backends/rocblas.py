"""rocBLAS's solutions, each a candidate."""

import functools
import os
from collections.abc import Iterator
from functools import partial

import torch

from amdtune.backends.blas import roc
from amdtune.backends.blas.offer import Solver, candidates_of
from amdtune.backends.blas.problem import Problem, problem_of
from amdtune.backends.candidate import Candidate
from amdtune.backends.native import why_not_rocm
from amdtune.backends.own_kernels import common_refusal
from amdtune.kernels import libraries
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args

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


def _problem(op: str, device: torch.device, specs: Args) -> Problem | str:
    problem = common_refusal(op, chip_of(device), specs) or problem_of(op, specs)
    if isinstance(problem, str):
        return problem
    return problem._replace(bias=None, addend=specs[2] is not None)  # rocBLAS has no epilogues


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    library = load(args[0].device)
    solver = Solver(
        "rocblas",
        version(),
        partial(_problem, op, library.device),
        lambda problem: {str(index): index for index in roc.solutions(library, problem)},
        lambda problem, index: index in roc.solutions(library, problem),
        partial(roc.Gemm, library),
    )
    return candidates_of(solver, op, args)
