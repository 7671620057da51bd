"""Running a script or a module as `python` would. runpy gives a relative `__file__`, and takes `__main__` back."""

import builtins
import importlib.util
import os
import pkgutil
import sys
import types
from importlib.machinery import BYTECODE_SUFFIXES, ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import Any

from amdtune.cli.errors import UsageError


class Program:
    def __init__(self, argv: list[str], is_module: bool) -> None:
        """Checks that it exists, and runs none of it."""
        self._argv, self._is_module, name = argv, is_module, argv[0]
        self._path = os.path.abspath(name) if sys.platform == "win32" else os.path.join(os.getcwd(), name)
        self._archive = None if is_module else pkgutil.get_importer(self._path)  # a folder or a zip file
        if is_module or self._archive:
            first = os.getcwd() if is_module else self._path
        else:
            first = os.path.dirname(os.path.realpath(name))
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = first  # in place of our own launcher's folder
        elif self._archive:
            sys.path.insert(0, first)
        if is_module:
            _find(name.partition(".")[0], name)
        elif not os.path.exists(name):
            raise UsageError(f"there is no file {name}")

    def run(self) -> int:
        """SystemExit passes through, so the exit status is the program's own."""
        sys.argv = self._argv
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        try:
            exec(self._load(vars(main)), vars(main))
        except UsageError:
            raise
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 1
        return 0

    def _load(self, names: dict[str, Any]) -> Any:
        if spec := self._spec():
            names.update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
            names.update(__file__=spec.origin, __cached__=spec.cached)
            return names["__loader__"].get_code(spec.name)
        is_compiled = self._path.endswith(tuple(BYTECODE_SUFFIXES))
        loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", self._path)
        names.update(__loader__=loader, __file__=self._path, __cached__=None)
        if is_compiled:
            return loader.get_code("__main__")
        try:
            return compile(loader.get_data(self._path), self._path, "exec", dont_inherit=True)
        except OSError as error:
            raise UsageError(f"cannot read {self._argv[0]}: {error.strerror}") from None

    def _spec(self) -> ModuleSpec | None:
        name = self._argv[0]
        if self._archive:
            if spec := self._archive.find_spec("__main__"):
                return spec
            raise UsageError(f"{name} has no __main__.py")
        if not self._is_module:
            return None
        spec = _find(name, name)
        if spec.submodule_search_locations is not None:
            spec = _find(f"{name}.__main__", f"{name}.__main__")
        sys.argv[0] = spec.origin or name
        return spec


def _find(module: str, wanted: str) -> ModuleSpec:
    """It imports the packages around the module."""
    try:
        spec = importlib.util.find_spec(module) if module else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # one of those packages lacks something
            raise
        spec = None
    if spec is None:
        raise UsageError(f"there is no module {wanted}")
    return spec
