"""AMD's aiter: its Triton, assembly and HIP kernels."""

import importlib
from collections.abc import Iterator
from pathlib import Path

import torch

from amdtune.backends.aiter import activation, attention, gemm, norm, release
from amdtune.backends.aiter.adapters import adapted
from amdtune.backends.aiter.release import Release
from amdtune.backends.candidate import Candidate
from amdtune.backends.native import why_not_rocm
from amdtune.backends.own_kernels import specs_of
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args

_ADAPTERS = {op: family.adapters for family in (gemm, attention, norm, activation) for op in family.SERVES}
SERVES = tuple(_ADAPTERS)
BUILDS = True
CASES = gemm.CASES
_CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx11", "gfx12")


def why_unusable(device: torch.device) -> str | None:
    if reason := why_not_rocm(device):
        return reason
    if not (arch := chip_of(device).arch).startswith(_CHIPS):
        return f"aiter does not support {arch}"
    found = release.find()
    return found if isinstance(found, str) else None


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
    for adapter in _ADAPTERS[op](op, specs_of(args), chip, installed):
        yield adapted("aiter", adapter, chip, installed)
