"""Finding and calling the copy of a GPU library that torch uses. A second copy would have its own state."""

import ctypes
import ctypes.util
import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

# Not _rocm_sdk_devel, which has second copies.
_ROCM_FOLDERS = [f"_rocm_sdk_{package}*/{folder}" for package in ("core", "libraries") for folder in ("lib", "bin")]


class StatusError(RuntimeError):
    """The library declined a call."""


def bind(library: ctypes.CDLL, symbol: str, parameters: Sequence[Any] = ()) -> Callable[..., None]:
    """A C function that returns a status."""
    function = library[symbol]  # not the attribute, which every thread and user of this library would share
    if parameters:
        function.argtypes = parameters

    def call(*args: Any) -> None:
        if status := function(*args):
            raise StatusError(f"{symbol} failed with status {status}")

    return call


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """`name` is bare, as in "hiprtc". Raises OSError if there is no such library."""
    return ctypes.CDLL(path_of(name))


def path_of(name: str) -> str:
    stem = re.escape(name)
    pattern = re.compile(rf"lib{stem}(-[0-9a-f]{{8,}})?\.so[.\d]*|(lib)?{stem}[_\d]*\.dll")
    packages = Path(torch.__file__).parent.parent
    folders = ("torch/lib", *_ROCM_FOLDERS, "nvidia/*/lib")
    shipped = (path for folder in folders for path in sorted(packages.glob(f"{folder}/*{name}*")))
    for paths in (_loaded(), shipped):
        if found := next((path for path in paths if pattern.fullmatch(path.name)), None):
            return str(found)
    if on_system := ctypes.util.find_library(name):
        return on_system
    raise OSError(f"lib{name} was not found beside torch or on the system")


def _loaded() -> list[Path]:
    if sys.platform == "win32":
        import _winapi

        modules, size, this_process = (ctypes.c_void_p * 4096)(), ctypes.c_uint32(), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.K32EnumProcessModules(this_process, modules, ctypes.sizeof(modules), ctypes.byref(size))
        return [Path(_winapi.GetModuleFileName(module)) for module in modules if module]
    maps = Path("/proc/self/maps")
    lines = maps.read_bytes().splitlines() if maps.exists() else []
    return [Path(os.fsdecode(line.split(maxsplit=5)[-1])) for line in lines]


def file_of(name: str) -> Path:
    load(name)  # from here on, the search finds the very file that is mapped
    return Path(path_of(name))


def build_of(name: str) -> str:
    """Tells one build of a library from another, with no call into it: the file's name and size."""
    path = file_of(name)
    return f"{path.name}-{path.stat().st_size:x}"
