"""AMD's aiter: its Triton, assembly and HIP kernels."""

import importlib
from collections.abc import Iterator
from pathlib import Path

import torch

from amdtune.backends.aiter import activation, attention, conv, flash, gemm, norm, other_products, release, sage
from amdtune.backends.aiter.adapters import OLDER, SUPPORTED, adapted
from amdtune.backends.aiter.release import Release
from amdtune.backends.candidate import Candidate
from amdtune.backends.native import why_not_rocm
from amdtune.backends.own_kernels import specs_of
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args

_FAMILIES = gemm, other_products, conv, attention, flash, sage, norm, activation
SERVES = tuple(dict.fromkeys(op for family in _FAMILIES for op in family.SERVES))
BUILDS = True
CASES = gemm.CASES


def why_unusable(device: torch.device) -> str | None:
    if reason := why_not_rocm(device):
        return reason
    if not (arch := chip_of(device).arch).startswith(SUPPORTED + OLDER):
        return f"aiter does not support {arch}"
    found = release.find()
    if isinstance(found, str):
        return found
    if arch in OLDER and not found.why_only_triton:
        return f"on {arch} aiter has only its Triton attention: set AITER_TRITON_ONLY=1"
    return None


def _installed() -> Release:
    found = release.find()
    assert isinstance(found, Release), found
    return found


def version() -> str:
    return _installed().version


def load(device: torch.device) -> None:
    importlib.import_module("aiter")


def built_files() -> list[Path]:
    return _installed().built_files()


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    chip, installed = chip_of(args[0].device), _installed()
    for family in (each for each in _FAMILIES if op in each.SERVES):
        for adapter in family.adapters(op, specs_of(args), chip, installed):
            yield adapted("aiter", adapter, chip, installed)
