"""The installed aiter, read as source. Importing it compiles, and can end the process, so only a build does that."""

import ast
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import Tensor

_INSTALL = "Install AMD's from a checkout of github.com/ROCm/aiter"
_OLD_CHIP_NAMES = {"gfx942": "MI300X", "gfx950": "MI350X"}
_CHATTER = "TRITON_PRINT_AUTOTUNING"  # importing its attention sets this, and every autotuner in the process prints
_REVISION = 1  # raise it when a change to an adapter alters what it computes, or how fast


@dataclass(frozen=True)
class Function:
    module: str
    name: str
    parameters: tuple[str, ...]

    @property
    def is_compiled(self) -> bool:
        return ".triton." not in self.module

    def load(self) -> Callable[..., Tensor]:
        was_set = _CHATTER in os.environ
        try:
            return getattr(importlib.import_module(self.module), self.name)  # type: ignore[no-any-return]
        finally:
            if not was_set:
                os.environ.pop(_CHATTER, None)


@dataclass(frozen=True)
class Release:
    folder: Path
    number: str
    triton_only: bool = False  # the user has turned its compiled code off

    @property
    def version(self) -> str:
        return f"{self.number}{'.triton' * self.triton_only}+{_REVISION}"

    @property
    def why_only_triton(self) -> str | None:
        if sys.platform == "win32":
            return "on Windows aiter has only its Triton kernels"
        return "AITER_TRITON_ONLY is set" if self.triton_only else None

    def built_files(self) -> list[Path]:
        """In the folder that aiter would choose now."""
        own = self.folder / "jit"
        usual = own if os.access(own, os.W_OK) else os.path.expanduser("~/.aiter/jit")
        return list(Path(os.environ.get("AITER_JIT_DIR", usual)).absolute().glob("*.so"))

    def function(self, *places: str) -> Function | None:
        """The first that this release defines. A place is "module:function", with the module below `aiter`."""
        for module, _, name in (place.partition(":") for place in places):
            parameters = _definitions(self.folder / f"{module.replace('.', '/')}.py").get(name)
            if parameters is not None:
                return Function(f"aiter.{module}", name, parameters)
        return None

    def ships_config(self, kernel: str, arch: str) -> bool:
        files = _config_files(self.folder)
        return any(f"{chip}-{kernel}.json" in files for chip in (arch, _OLD_CHIP_NAMES.get(arch)))


@functools.cache
def _definitions(path: Path) -> dict[str, tuple[str, ...]]:
    body = ast.parse(path.read_bytes()).body if path.exists() else []
    return {node.name: tuple(arg.arg for arg in node.args.args) for node in body if isinstance(node, ast.FunctionDef)}


@functools.cache
def _config_files(folder: Path) -> set[str]:
    return {path.name for path in (folder / "ops/triton/configs").rglob("*.json")}


@functools.cache
def find() -> Release | str:
    """The release, or why there is none."""
    spec = importlib.util.find_spec("aiter")
    if spec is None or spec.origin is None:
        return f"aiter is not installed. {_INSTALL}: PyPI's `aiter` is another package"
    folder = Path(spec.origin).parent
    if not (folder / "jit/core.py").exists():
        return f"the aiter at {folder} is an unrelated package of that name. Uninstall it. {_INSTALL}"
    # Its distribution was called `aiter` before `amd-aiter`. A checkout on the path has neither.
    installed: Any = [*metadata.distributions(name="amd-aiter"), *metadata.distributions(name="aiter")]
    number = installed[0].version if installed else f"source.{(folder / 'jit/core.py').stat().st_mtime_ns:x}"
    return Release(folder, number, os.environ.get("AITER_TRITON_ONLY") == "1")
