"""The version of one of our kernels: a digest of its source, so that no stored trial outlives the code it measured."""

import ast
import functools
import hashlib
from pathlib import Path
from types import ModuleType

from amdtune import kernels

_ROOT = Path(kernels.__file__).parent
# Commit fde5954 had one version for each folder. A kernel keeps it while all its files are as listed here.
_RELEASED = {"triton": "07259d28", "hip": "ef951f36"}
# After an edit that keeps the results and the speed of every schedule, put the file's new digest here.
_AS_RELEASED = {
    "chip.py": "cf2c3d19",
    "hip/common.hip": "a34a9901",
    "hip/kernels.hip": "49cbeabf",
    "hip/plans.py": "7d174d5e",
    "hip/runtime.py": "38f7e558",
    "libraries.py": "ce359dd6",
    "once.py": "5727f45e",
    "triton/activation.py": "f44caf3c",
    "triton/attention.py": "4d9735fb",
    "triton/channel_norm.py": "8fd1d7c8",
    "triton/channelwise.py": "0897be13",
    "triton/conv.py": "489b4667",
    "triton/conv_call.py": "8442e56d",
    "triton/conv_phases.py": "76a7f88c",
    "triton/gemm.py": "3add676f",
    "triton/grouped.py": "8236026e",
    "triton/launch.py": "34529a9d",
    "triton/library_conv.py": "b37cf13d",
    "triton/positions.py": "e1098581",
    "triton/resample.py": "f443ea40",
    "triton/row_norm.py": "15f59d26",
    "triton/tiles.py": "57e5cd2e",
    "views.py": "e471c0d3",
}


@functools.cache
def source_version(*modules: ModuleType) -> str:
    """Of these modules of `amdtune.kernels`, and of the others there that they import."""
    paths = [Path(str(module.__file__)) for module in modules]
    digests = {each.relative_to(_ROOT).as_posix(): _file_digest(each) for path in paths for each in _sources(path)}
    if digests.items() <= _AS_RELEASED.items():
        return _RELEASED[paths[0].parent.name]
    return _digest(repr(sorted(digests.items())))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _file_digest(path: Path) -> str:
    return _digest(path.read_text("utf-8"))  # as text, so that Windows' line ends change nothing


@functools.cache
def _sources(path: Path) -> set[Path]:
    """A module's file, the HIP code that it names, and the same for all that it imports from `amdtune.kernels`."""
    text = path.read_text("utf-8")
    imports = [each for each in ast.parse(text).body if isinstance(each, ast.ImportFrom)]
    names = {name for each in imports for name in [str(each.module), *(f"{each.module}.{n.name}" for n in each.names)]}
    ours = [name.split(".")[2:] for name in names if name.startswith(f"{kernels.__name__}.")]
    files = [file for parts in ours if (file := _ROOT.joinpath(*parts).with_suffix(".py")).is_file()]
    named = [file for file in path.parent.glob("*.hip") if f'"{file.name}"' in text]
    return {path, *named}.union(*map(_sources, files))
