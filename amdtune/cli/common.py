"""The policy that flags give, and file handling that several commands share."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amdtune.backends import explain
from amdtune.cache.file import BadLine
from amdtune.cli.errors import UsageError
from amdtune.offline.inventory import Inventory, NotOurs
from amdtune.ops import Tolerance
from amdtune.policy import Policy
from amdtune.scope.policy import Settings, parse_policy
from amdtune.scope.report import printable


def policy_of(arguments: argparse.Namespace, folder: str | None = None) -> Policy:
    """`--import` also looks in `folder`, by default the current one."""
    for module in arguments.modules:
        try:
            sys.path.append(folder or os.getcwd())
            importlib.import_module(module)
        except Exception as error:
            raise UsageError(f"cannot import {module}: {explain(error)}") from None
    settings: Any = {name: value for name, value in vars(arguments).items() if name in Settings.__annotations__}
    try:
        if arguments.atol is not None:
            settings["tolerance"] = Tolerance(arguments.tolerance or 0.0, arguments.atol)
        return parse_policy(settings)
    except ValueError as error:
        raise UsageError(str(error)) from None


def complain(problem: BadLine | str) -> None:
    print(printable(str(problem)), file=sys.stderr)


@contextlib.contextmanager
def using(path: Path, verb: str = "read") -> Iterator[None]:
    """Trouble with the file becomes one clear line."""
    try:
        yield
    except NotOurs as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        cause = "Is a directory" if os.path.isdir(path) else error.strerror  # Windows would say "Permission denied"
        raise UsageError(f"cannot {verb} {path}: {cause or error}") from None


def read_inventory(path: Path) -> Inventory:
    with using(path):
        return Inventory().read(path, complain)
