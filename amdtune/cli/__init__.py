"""The `amdtune` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import amdtune
from amdtune.cli.errors import UsageError
from amdtune.scope.report import printable

COMMANDS = ("run", "tune", "show", "merge", "doctor", "selftest")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="amdtune", description="A kernel autotuner for PyTorch on AMD GPUs.")
    parser.add_argument("--version", action="version", version=f"amdtune {amdtune.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    modules = {name: importlib.import_module(f"amdtune.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(argv)
    if arguments.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from a file may not exist in the locale
    try:
        return int(modules[arguments.command].run(arguments))
    except UsageError as error:
        print(f"amdtune {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
