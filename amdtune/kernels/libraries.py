"""Finding and calling the copy of a GPU library that torch uses. A second copy would have its own state."""

import ctypes
import ctypes.util
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch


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
    maps = Path("/proc/self/maps")
    loaded = [Path(line.split(maxsplit=5)[-1]) for line in maps.read_text().splitlines()] if maps.exists() else []
    packages = Path(torch.__file__).parent.parent
    folders = ("torch/lib", "_rocm_sdk_*/lib", "_rocm_sdk_*/bin", "nvidia/*/lib")
    shipped = (path for folder in folders for path in sorted(packages.glob(f"{folder}/*{name}*")))
    for paths in (loaded, shipped):
        if found := next((path for path in paths if pattern.fullmatch(path.name)), None):
            return str(found)
    if on_system := ctypes.util.find_library(name):
        return on_system
    raise OSError(f"lib{name} was not found beside torch or on the system")


def file_of(name: str) -> Path:
    load(name)  # from here on, the search finds the very file that is mapped
    return Path(path_of(name))


def build_of(name: str) -> str:
    """Tells one build of a library from another, with no call into it: the file's name and size."""
    path = file_of(name)
    return f"{path.name}-{path.stat().st_size:x}"
