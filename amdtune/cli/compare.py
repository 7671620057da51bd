"""Run an unchanged program with tuning off and on, and say whether that helped.

The program runs ten times or more, each time in a new process. The flags are those of `amdtune run`.
"""

import argparse
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from amdtune.cache import default_path
from amdtune.cli import common
from amdtune.cli import run as run_command
from amdtune.cli.errors import UsageError
from amdtune.intercept import switch
from amdtune.offline.compare import SWITCHED_OFF
from amdtune.offline.comparison import Run, alternate

add_arguments = run_command.add_arguments

_CHILD = """
import argparse, json, sys
from amdtune.cli.errors import UsageError
from amdtune.cli.run import run
try:
    sys.exit(run(argparse.Namespace(**json.loads(sys.argv[1]))))
except UsageError as error:
    sys.exit(error)
"""


class Program:
    def __init__(self, arguments: argparse.Namespace, results: Path, folder: Path) -> None:
        self._arguments = json.dumps({**vars(arguments), "modules": [*arguments.modules, "amdtune.cli.probe"]})
        self._results, self._answer, self._numbers = results, folder / "answer", itertools.count(1)
        self.last_errors = b""  # of a tuned run

    def run(self, is_tuned: bool, is_watched: bool) -> Run:
        side = "tuned" if is_tuned else "stock"
        if sys.stderr.isatty():
            print(f"amdtune compare: run {next(self._numbers)}, {side}", file=sys.stderr)
        environment = {"PYTHONHASHSEED": "0", **os.environ, "AMDTUNE_COMPARE_ANSWER": str(self._answer)}
        environment |= {"AMDTUNE_COMPARE_WATCH": "1" * is_watched} | ({} if is_tuned else {"AMDTUNE_DISABLE": "1"})
        self._answer.unlink(missing_ok=True)
        stored = self._stored()
        command = [sys.executable, "-c", _CHILD, self._arguments]
        child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if child.returncode:
            sys.stderr.write(child.stderr.decode(errors="replace"))
            raise UsageError(f"the program ended with status {child.returncode} on the {side} side")
        if not self._answer.exists():
            raise UsageError(
                "there is nothing to compare: the program did not import torch, or skipped its exit handlers"
            )
        self.last_errors = child.stderr if is_tuned else self.last_errors
        run: Run = pickle.loads(self._answer.read_bytes())
        if is_watched and not run.outputs and child.stdout:
            run = run._replace(outputs=[child.stdout.decode(errors="replace")])
        # Every process loads its kernels, and its time has that.
        return run._replace(seconds_tuning=0.0) if stored == self._stored() else run._replace(is_settled=False)

    def _stored(self) -> int:
        return self._results.stat().st_size if self._results.exists() else 0


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.module or arguments.script):
        raise UsageError("name a script, or a module after -m")
    policy = common.policy_of(arguments)
    with tempfile.TemporaryDirectory() as folder:
        program = Program(arguments, policy.persist or default_path(), Path(folder))
        shown = policy._replace(keep_strides=False if policy.keep_strides is False else None)._asdict()
        sides = partial(program.run, False), partial(program.run, True)
        print(alternate(*sides, shown, [SWITCHED_OFF] if switch.is_off() else []), flush=True)
    if arguments.report:
        sys.stderr.write(program.last_errors.decode(errors="replace"))
    return 0
