"""Print what a results file holds, by time saved."""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import cast

import msgspec
from tabulate import tabulate

from amdtune.cache import default_path
from amdtune.cli import common, flags
from amdtune.cli.errors import UsageError
from amdtune.offline.page import page
from amdtune.offline.summary import UNCOUNTED, Listed, summarise
from amdtune.scope.report import TRIAL_HEADERS, printable, table_of, trial_cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="default: the default results file")
    parser.add_argument("--call", type=int, metavar="N", help="every candidate of the call in row N")
    parser.add_argument("--json", action="store_true", help='print {"rows": [...]}')
    parser.add_argument("--html", type=Path, metavar="OUT", help="write a page with charts")
    flags.add_limit_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    policy = common.policy_of(arguments)
    if arguments.file is None:
        arguments.file = default_path()
        if not os.path.exists(arguments.file):
            raise UsageError(f"there are no results in {arguments.file} yet. Run a tuned program, or name another file")
    listed = summarise(common.read_inventory(arguments.file), policy)
    if arguments.call is not None:
        if not 1 <= arguments.call <= len(listed):
            raise UsageError(f"--call is {arguments.call}, and {arguments.file} has {len(listed)} rows")
        listed = [listed[arguments.call - 1]]
    if arguments.html:
        _write_page(arguments.html, arguments.file, listed)
    if arguments.json:
        rows = json.loads(msgspec.json.encode([each.as_json() for each in listed]))
        print(json.dumps({"rows": rows}))  # in ASCII, which any locale can print
    elif arguments.call is not None:
        row, key, machine, _ = listed[0]
        print(printable(key), printable(f"on {machine}" if machine else "untuned"), sep="\n")
        print(tabulate([trial_cells(trial) for trial in row.trials], TRIAL_HEADERS, disable_numparse=True))
    elif not arguments.html:
        _print_table(listed)
    return 0


def _write_page(out: Path, source: Path, listed: list[Listed]) -> None:
    with common.using(out, "write"):
        if out.exists() and out.samefile(source):
            raise UsageError(f"--html would overwrite the results file {source}")
        out.write_text(page(source.name, listed), encoding="utf-8")


def _print_table(listed: list[Listed]) -> None:
    if not listed:
        print("The file holds no call.")
        return
    machines = list(dict.fromkeys(each.machine for each in listed if each.machine))
    extras = {"#": [str(number + 1) for number in range(len(listed))]}
    if len(machines) > 1:
        extras["machine"] = [str(machines.index(each.machine) + 1) if each.machine else "" for each in listed]
    rows = [each.row if each.is_counted else dataclasses.replace(each.row, calls=cast(int, "")) for each in listed]
    print(table_of(rows, extras))
    if not all(each.is_counted for each in listed):
        print(UNCOUNTED)
    for number, machine in enumerate(machines, 1):
        print(printable(f"machine {number}: {machine}"))
    print("`--call N` shows every candidate of row N.")
