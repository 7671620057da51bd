"""Add amdtune's nodes to a ComfyUI.

It is safe to run again, and it overwrites no file that you have added or changed.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from amdtune.cli.errors import UsageError
from amdtune.integrations.comfyui import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="ComfyUI's folder, or that of a portable install")
    parser.add_argument("--python", type=Path, help="the one that runs ComfyUI, if it is not in or beside PATH")
    parser.add_argument("--uninstall", action="store_true", help="take the nodes out again")


def run(arguments: argparse.Namespace) -> int:
    try:
        comfyui = install.find_comfyui(arguments.path)
        folder = install.pack_folder(comfyui)
        if not arguments.uninstall:
            advice = _about_python(comfyui, arguments.python or install.find_python(comfyui))
            kept, done = install.install(folder), f"The nodes are in {folder}.\n{advice}"
        elif folder.exists():
            kept, done = install.uninstall(folder), f"The nodes are removed from {folder.parent}."
        else:
            kept, done = [], f"There is nothing to remove: {folder} does not exist."
    except install.CannotInstall as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot use {error.filename or arguments.path}: {error.strerror}") from None
    print(*(f"Kept {path}, which was added or changed by someone else." for path in kept), done, sep="\n")
    return 0


def _about_python(comfyui: Path, python: Path | None) -> str:
    if python is None:
        return (
            f"Restart ComfyUI. Its Python was not found, and needs amdtune too. {sys.executable} has it. "
            "To check another, name it with --python."
        )
    python = python.absolute() if python.exists() else python  # a bare name is looked for on PATH
    if install.has_nodes(python, comfyui):
        return "Restart ComfyUI."
    quoted = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return (
        "ComfyUI's Python lacks amdtune, or has an old one. Run this in amdtune's source folder, and restart ComfyUI:\n"
        f"    {quoted([str(python)])} -m pip install "
        "--no-deps . filelock msgspec platformdirs tabulate tqdm typing-extensions"  # so that its torch stays
    )
