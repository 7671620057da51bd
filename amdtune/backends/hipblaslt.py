"""hipBLASLt's solutions, each a candidate. On an NVIDIA card the same code drives cuBLASLt."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from amdtune import _private
from amdtune.backends.blas import lt
from amdtune.backends.blas.lt_api import Api, CudaApi, HipApi
from amdtune.backends.blas.problem import Problem, problem_of
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.native import NEEDS_GPU, declining
from amdtune.backends.own_kernels import common_refusal, specs_of
from amdtune.kernels import libraries
from amdtune.kernels.chip import chip_of
from amdtune.ops import OPS, Args, TensorSpec, tokens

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
    device, specs = args[0].device, specs_of(args)
    problem = _problem(op, device, specs)
    if isinstance(problem, str):
        yield declining("hipblaslt", "solution", version(), problem)
        return
    library = load(device)

    def supports(algo: bytes, *args: Any) -> bool | str:
        exact = _problem(op, device, specs_of(args))
        if isinstance(exact, str):
            return exact
        return lt.workspace_for(library, exact, algo) is not None or "the library declines it at this size"

    def build(algo: bytes, result: TensorSpec, *args: Any) -> Kernel:
        exact = _problem(op, device, specs_of(args))
        assert isinstance(exact, Problem), exact
        return lt.Matmul(library, exact, algo, result)

    # The library's proposals change with each size, so every size in a bucket takes those for the bucket's largest.
    largest = _problem(op, device, OPS[op].resize(tokens.bucket, *specs))
    stands_for_it = isinstance(largest, Problem) and largest.pitches == problem.pitches
    proposed = lt.solutions(library, largest if stands_for_it else problem)
    usable = {name: algo for name, algo in proposed.items() if lt.workspace_for(library, problem, algo) is not None}
    if not usable:
        yield declining("hipblaslt", "solution", version(), "the library has no solution for this call")
    for name, algo in usable.items():
        identity = "hipblaslt", f"solution:{name}", version()
        yield Candidate(*identity, partial(build, algo), partial(supports, algo), one_of_many=True)
