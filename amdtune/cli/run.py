"""Run an unchanged program in a scope, with the threads that it starts."""

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
import threading
from pathlib import Path
from typing import get_args

from amdtune.cli import common
from amdtune.cli.errors import UsageError
from amdtune.policy import Kind, OnMiss
from amdtune.scope.scope import Scope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--persist", metavar="FILE", help="the results file")
    parser.add_argument("--on-miss", choices=get_args(OnMiss), help="what a call with no result does (default: tune)")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="for tuning")
    parser.add_argument("--intercept", choices=get_args(Kind))
    parser.add_argument("--no-keep-strides", dest="keep_strides", action="store_false", help="let channels-last flow")
    common.add_limit_flags(parser)
    parser.add_argument("--report", action="store_true", help="print the report to stderr at the end")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments, as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """The program's SystemExit or exception passes through, so the exit status is its own."""
    script = arguments.script[arguments.script[:1] == ["--"] :]
    program = [*arguments.module, *arguments.script] if arguments.module else script
    if not program:
        raise UsageError("name a script, or a module after -m")
    scope = Scope(common.policy_of(arguments))
    sys.argv = program
    sys.path.insert(0, os.getcwd() if arguments.module else str(Path(program[0]).resolve().parent))
    if not (_can_import(program[0]) if arguments.module else os.path.exists(program[0])):
        raise UsageError(f"there is no {'module' if arguments.module else 'file'} {program[0]}")
    if arguments.report:
        atexit.register(lambda: print(scope.report(), file=sys.stderr))
    _enter_on_new_threads(scope)
    with scope:
        if arguments.module:
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program[0], run_name="__main__")
    return 0


def _can_import(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _enter_on_new_threads(scope: Scope) -> None:
    """For good: the program's threads may start others after its main thread has ended."""
    start = threading.Thread.start

    def start_in_scope(thread: threading.Thread) -> None:
        work = thread.run  # a subclass may have its own

        def work_in_scope() -> None:
            del thread.run  # or the thread would hold itself
            with scope:
                work()

        if not thread.name.startswith("amdtune") and thread.ident is None:
            thread.run = work_in_scope  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
