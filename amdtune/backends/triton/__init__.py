"""Our Triton kernels. Each schedule of each kernel is a candidate."""

import importlib.util
import os
import sys
from collections.abc import Iterable

import torch

from amdtune import _private
from amdtune.backends.candidate import Candidate
from amdtune.backends.failures import explain
from amdtune.kernels.chip import Chip, amd_chip, chip_of
from amdtune.ops import Args

_OLDEST = (3, 4)
_OLDEST_FOR_GFX906 = (3, 8)
_OLDEST_FOR_WINDOWS = (3, 5)
_FIRST_TO_ASSUME_DOT = (3, 8)  # the instruction for packed fp16 products
_WITHOUT_DOT = ("gfx1010", "gfx1013")
_NO_AMD_ON_WINDOWS = "triton-windows supports AMD from version 3.5, which needs torch 2.9 or later"
_FOR_TORCH = {"2.9": "3.5", "2.10": "3.6", "2.11": "3.6", "2.12": "3.7", "2.13": "3.7"}


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_unusable(device: torch.device) -> str | None:
    if device.type != ("cpu" if _interpreting() else "cuda"):
        return "it needs a GPU, or a CPU and TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed. {_how_to_install()}"
    import triton

    version = _private.triton_version()
    if version < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if _interpreting():
        return None
    return (_why_no_target(chip_of(device), version) if torch.version.hip else None) or _why_not_started()


def _how_to_install() -> str:
    if sys.platform != "win32":
        return "ROCm's torch brings its own build: do not take PyPI's"
    if torch.version.hip and torch.__version__.startswith("2.8."):
        return _NO_AMD_ON_WINDOWS
    if version := _FOR_TORCH.get(".".join(torch.__version__.split(".")[:2])):
        return f'On Windows, run this with the same Python: python -m pip install "triton-windows=={version}.*"'
    return (
        f"On Windows, install PyPI's triton-windows, in the version that its page pairs with torch {torch.__version__}"
    )


def _why_no_target(chip: Chip, version: tuple[int, ...]) -> str | None:
    """Each compile would print a dump, and fail."""
    if sys.platform == "win32" and version < _OLDEST_FOR_WINDOWS:
        return _NO_AMD_ON_WINDOWS
    if chip.arch == "gfx906":
        return "Triton compiles for gfx906 only from version 3.8" if version < _OLDEST_FOR_GFX906 else None
    if chip.arch in _WITHOUT_DOT and version >= _FIRST_TO_ASSUME_DOT:
        return f"from version 3.8, Triton ends the process when it compiles an fp16 product for {chip.arch}"
    is_older = chip.arch.startswith("gfx8") or (chip.family, chip.multiplier) == ("cdna", "vector")
    return f"Triton does not compile for {chip.arch}" if is_older else None


def _why_not_started() -> str | None:
    try:
        _private.start_triton()
    except Exception as error:
        needs = "a C compiler, on the PATH or named in CC, and Python's headers, as from the package python3-dev"
        if sys.platform == "win32":  # triton-windows prefers ROCm's clang-cl to the compiler that it brings
            needs = (
                "Visual Studio's C++ Build Tools, and the `include` and `libs` folders that an embedded Python lacks"
            )
        return f"Triton could not start its driver ({explain(error)}). To build it, it needs {needs}"
    return None


def chip_for(device: torch.device) -> Chip:
    """The interpreter takes the schedules of a small CDNA chip."""
    return amd_chip(device, "gfx950", 4) if device.type == "cpu" else chip_of(device)


def candidates(op: str, args: Args) -> Iterable[Candidate]:
    from amdtune.backends.triton import offers

    return offers.candidates(op, args, chip_for(args[0].device))
