"""Run an unchanged program in a scope, with the threads that it starts."""

import argparse
import atexit
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from amdtune.cli import flags
from amdtune.cli.errors import USAGE_STATUS, UsageError, tell
from amdtune.cli.everywhere import Everywhere
from amdtune.cli.program import Program

if TYPE_CHECKING:  # nothing here may import torch before the program does
    from amdtune.scope.scope import Scope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--persist", type=_from_here, metavar="FILE", help="the results file")
    parser.add_argument("--on-miss", choices=flags.ON_MISS, help="what a call with no result does (default: tune)")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="for tuning")
    parser.add_argument("--intercept", choices=flags.INTERCEPT)
    parser.add_argument("--no-keep-strides", dest="keep_strides", action="store_false", help="let channels-last flow")
    flags.add_limit_flags(parser)
    parser.add_argument("--report", action="store_true", help="print the report to stderr at the end")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments, as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script[arguments.script[:1] == ["--"] :]
    argv = [*arguments.module, *arguments.script] if arguments.module else script
    if not argv:
        raise UsageError("name a script, or a module after -m")
    if chosen := os.environ.get("AMDTUNE_PERSIST"):
        os.environ["AMDTUNE_PERSIST"] = _from_here(chosen)
    everywhere = Everywhere(partial(_make_scope, arguments, os.getcwd()), arguments.modules)
    if "torch" in sys.modules:
        everywhere.make_scope()
    program = Program(argv, is_module=bool(arguments.module))
    if arguments.report:
        _at_end(lambda: _print_report(everywhere.scope))
    everywhere.install()
    with everywhere.on_this_thread():
        status = program.run()
    if not (status or "torch" in sys.modules):  # a wrong flag must still be named
        everywhere.make_scope()
    return status


def _from_here(path: str) -> str:
    """The program may change folder before it imports torch."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def _make_scope(arguments: argparse.Namespace, folder: str) -> "Scope":
    from amdtune.cli.common import policy_of
    from amdtune.scope.scope import Scope

    try:
        return Scope(policy_of(arguments, folder))
    except UsageError as error:  # this is inside the program's `import torch`, where it might catch an Exception
        tell("amdtune run", error)
        raise SystemExit(USAGE_STATUS) from None


def _print_report(scope: "Scope | None") -> None:
    report = scope.report() if scope else "amdtune saw no call: the program did not import torch."
    print(report, file=sys.stderr, flush=True)


def _at_end(action: Callable[[], None]) -> None:
    """At exit, or at a SIGTERM for which the program has no handler. Not in forked children."""

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            action()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def leave_to_parent() -> None:
        atexit.unregister(action)
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    atexit.register(action)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=leave_to_parent)
