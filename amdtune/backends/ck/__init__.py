"""Composable Kernel: convolution, GEMM and group norm through our own binding, and the rest through aiter's."""

import ctypes
import functools
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from amdtune.backends.aiter import release
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.ck import through_aiter, toolchain
from amdtune.backends.ck.binding import Binding, Launch, Problem
from amdtune.backends.ck.plans import PLANS
from amdtune.backends.ck.toolchain import PARTS, Toolchain
from amdtune.backends.native import declining, why_not_rocm
from amdtune.backends.own_kernels import common_refusal, specs_of
from amdtune.kernels.chip import Chip, chip_of
from amdtune.ops import Args, TensorSpec

SERVES = (*PLANS, *through_aiter.SERVES)
BUILDS = True


def why_unusable(device: torch.device) -> str | None:
    if reason := why_not_rocm(device):
        return reason
    tools, aiter = toolchain.find(), release.find()
    has_aiters = chip_of(device).family == "cdna" and not (isinstance(aiter, str) or aiter.why_only_triton)
    return tools if isinstance(tools, str) and not has_aiters else None


def version() -> str:
    routes = {"binding": toolchain.find(), "aiter": release.find()}
    return ", ".join(f"no {name}" if isinstance(it, str) else f"{name} {it.version}" for name, it in routes.items())


def load(device: torch.device) -> None:
    """A part that fails to build costs only its own candidates."""
    if isinstance(tools := toolchain.find(), Toolchain):
        with futures.ThreadPoolExecutor() as pool:
            list(pool.map(partial(tools.build, arch=chip_of(device).arch), PARTS))


def built_files() -> list[Path]:
    aiter = release.find()
    return [*toolchain.build_folder().glob("*.so"), *([] if isinstance(aiter, str) else aiter.built_files())]


@functools.cache
def _binding(path: Path, device: torch.device) -> Binding:
    return Binding(ctypes.CDLL(str(path)), device)


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    chip, tools = chip_of(args[0].device), toolchain.find()
    if op not in PLANS:
        yield from through_aiter.candidates(op, chip)
    elif isinstance(tools, str):
        yield declining("ck", PLANS[op].part, "", tools)
    elif (path := tools.path_of(PLANS[op].part, chip.arch)).exists():
        yield from instances(op, args, chip, _binding(path, chip.device), tools.version)
    else:
        yield Candidate("ck", PLANS[op].part, tools.version, partial(_fail, tools, PLANS[op].part, chip.arch))


def _fail(tools: Toolchain, part: str, arch: str, *_: Any) -> NoReturn:
    """In the self-test, this puts the compiler's error on record. A user's call never builds."""
    raise RuntimeError(tools.why_unbuilt(part, arch))


def instances(op: str, args: Args, chip: Chip, binding: Binding, version: str) -> Iterator[Candidate]:
    plan = PLANS[op]

    def problem_of(args: Args) -> Problem | str:
        specs = specs_of(args)
        return common_refusal(op, chip, specs) or plan.problem(*specs)

    def supports(name: str, *args: Any) -> bool | str:
        exact = problem_of(args)
        return exact if isinstance(exact, str) else name in binding.accepting(exact) or "CK declines it at this size"

    def build(name: str, result: TensorSpec, *args: Any) -> Kernel:
        exact = problem_of(args)
        assert isinstance(exact, Problem), exact
        return plan.kernel(Launch(binding, exact, name), result)

    problem = problem_of(args)
    names = () if isinstance(problem, str) else binding.accepting(problem)
    if not names:
        yield declining("ck", plan.part, version, problem if isinstance(problem, str) else "no instance accepts it")
    for name in names:
        identity = "ck", f"{plan.part}:{name}", version
        yield Candidate(*identity, partial(build, name), partial(supports, name), one_of_many=True)
