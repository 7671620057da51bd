"""hipBLASLt's solutions, each a candidate. On an NVIDIA card the same code drives cuBLASLt."""

import functools
from collections.abc import Iterator
from functools import partial

import torch

from amdtune import _private
from amdtune.backends.blas import lt
from amdtune.backends.blas.lt_api import Api, CudaApi, HipApi
from amdtune.backends.blas.offer import Solver, candidates_of
from amdtune.backends.blas.problem import Problem, problem_of
from amdtune.backends.candidate import Candidate
from amdtune.backends.native import NEEDS_GPU
from amdtune.backends.own_kernels import common_refusal
from amdtune.kernels import libraries
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args

SERVES = ("linear", "matmul", "scaled_mm")
BUILDS = False
_REVISION = 1  # raise it when a change here alters what a solution computes, or how fast
_AMD_CHIPS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def _library_name() -> str:
    return "hipblaslt" if torch.version.hip else "cublasLt"


@functools.cache
def _api() -> Api:
    return (HipApi if torch.version.hip else CudaApi)(libraries.load(_library_name()))


@functools.cache
def load(device: torch.device) -> lt.Library:
    return lt.Library(_api(), device)


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return NEEDS_GPU
    if torch.version.hip and not (arch := chip_of(device).arch).startswith(_AMD_CHIPS):
        return f"hipBLASLt has no kernels for {arch}. The rocblas backend serves this chip"
    try:
        _api()
    except (OSError, AttributeError) as error:
        return f"its library is missing or too old: {error}. Reinstall torch, which brings it"
    return None


@functools.cache
def version() -> str:
    return f"{libraries.build_of(_library_name())}+{_REVISION}"


def _problem(op: str, device: torch.device, specs: Args) -> Problem | str:
    chip = chip_of(device)
    tf32 = chip.has_tf32 and _private.reduced_fp32("cuda", "matmul")
    problem = common_refusal(op, chip, specs) or problem_of(op, specs, tf32)
    if isinstance(problem, str) or not (torch.version.hip or "").startswith("6.4"):
        return problem
    is_broken = problem.a.transposed and problem.b.transposed and problem.out.dtype == "float32"
    return "ROCm 6.4's fp32 kernels for two transposed operands are faulty" if is_broken else problem


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    library = load(args[0].device)
    solver = Solver(
        "hipblaslt",
        version(),
        partial(_problem, op, library.device),
        partial(lt.solutions, library),
        lambda problem, algo: lt.workspace_for(library, problem, algo) is not None,
        partial(lt.Matmul, library),
    )
    return candidates_of(solver, op, args)
