"""The `amdtune` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import amdtune
from amdtune.cli.errors import INTERRUPTED_STATUS, USAGE_STATUS, UsageError, tell

COMMANDS = ("run", "compare", "tune", "show", "merge", "doctor", "selftest", "install-comfyui")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(self.prog, f"{message} (see {self.prog} --help)")
        self.exit(USAGE_STATUS)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="amdtune", description="A kernel autotuner for PyTorch on AMD GPUs.")
    parser.add_argument("--version", action="version", version=f"amdtune {amdtune.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    argv = sys.argv[1:] if argv is None else argv
    wanted = [name for name in COMMANDS if name in argv[:1]] or COMMANDS  # all but `run` import torch
    modules = {name: importlib.import_module(f"amdtune.cli.{name.replace('-', '_')}") for name in wanted}
    for name, module in modules.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(argv)
    if arguments.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from a file may not exist in the locale
    try:
        return int(modules[arguments.command].run(arguments))
    except UsageError as error:
        tell(f"amdtune {arguments.command}", error)
        return USAGE_STATUS
    except KeyboardInterrupt:
        if arguments.command == "run":  # it is the program's
            raise
        return INTERRUPTED_STATUS
