"""Run every usable candidate against the reference, in child processes.

The table says what works on this machine, and fits into a bug report. A run over all ops and dtypes also replaces
what amdtune remembers of each backend's self-test. The exit status is 1 if anything failed.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import torch
from filelock import FileLock
from tabulate import tabulate
from tqdm import tqdm

from amdtune.backends import registry
from amdtune.backends.selftest import child, journal
from amdtune.backends.selftest.journal import Record
from amdtune.cli.doctor import add_device_argument, chosen_device, describe_machine
from amdtune.cli.errors import UsageError
from amdtune.kernels.views import FLOATS
from amdtune.ops import OPS
from amdtune.scope.report import printable

_HEADERS = "backend", "op", "cases", "right", "wrong", "crashed", "result"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--backend", action="append", choices=registry.BUILT_IN, help="only this one; repeatable")
    parser.add_argument("--op", action="append", choices=sorted(OPS), metavar="OP", help="only this one; repeatable")
    parser.add_argument("--dtype", action="append", choices=FLOATS, help="only this one; repeatable")
    parser.add_argument("--quick", action="store_true", help="three of each library's solutions a case, and not all")
    parser.add_argument(
        "--timeout",
        type=float,
        default=child.STALL_SECONDS,
        metavar="SECONDS",
        help="end a candidate that makes no progress for this long (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < 1e6:
        raise UsageError(f"--timeout is {arguments.timeout:g}: give seconds, above 0 and below a million")
    device = chosen_device(arguments)
    reasons = {backend: registry.why_unusable(backend, device) for backend in arguments.backend or registry.BUILT_IN}
    journals = _test_all([backend for backend, reason in reasons.items() if not reason], device, arguments)
    rows = [row for backend, reason in reasons.items() for row in _rows(backend, reason, journals.get(backend, []))]
    print(describe_machine(device), tabulate(rows, _HEADERS, tablefmt="github"), sep="\n\n")
    faults = [(backend, record) for backend, records in journals.items() for record in records if record.detail]
    for number, (backend, record) in enumerate(faults):
        where = " ".join(filter(None, [backend, record.op, record.family, record.case, record.dtype]))
        print("\n" * (not number) + f"- {where}: {printable(record.detail)}")
    return int(bool(faults) or not journals)


def _test_all(backends: Sequence[str], device: torch.device, arguments: argparse.Namespace) -> dict[str, list[Record]]:
    """Nothing is timed, so the backends share the device."""
    with tempfile.TemporaryDirectory() as folder, futures.ThreadPoolExecutor(len(backends) or 1) as pool:
        paths = {backend: Path(folder, f"{backend}.jsonl") for backend in backends}
        tests = {backend: pool.submit(_test, path, backend, device, arguments) for backend, path in paths.items()}
        with tqdm(desc="amdtune: testing", unit=" cases", leave=False, disable=None) as line:
            while futures.wait(tests.values(), 0.5).not_done:
                done = sum(record.state != "started" for path in paths.values() for record in journal.read(path))
                line.set_postfix_str(", ".join(name for name, test in tests.items() if not test.done()), refresh=False)
                line.update(done - line.n)
        return {backend: test.result() for backend, test in tests.items()}


def _test(path: Path, backend: str, device: torch.device, arguments: argparse.Namespace) -> list[Record]:
    filters = [*(f"--op={op}" for op in arguments.op or ()), *(f"--dtype={dtype}" for dtype in arguments.dtype or ())]
    try:
        child.complete(path, backend, device, filters + ["--quick"] * arguments.quick, arguments.timeout)
        if backend in registry.NATIVE and not filters:
            _remember(path, registry.gate_of(backend, device).path)
    except (child.Interrupted, OSError) as error:
        return [*journal.read(path), Record("unusable", detail=f"the test was cut short: {error}")]
    return journal.read(path)


def _remember(path: Path, remembered: Path) -> None:
    remembered.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{remembered}.lock"):
        shutil.copyfile(path, remembered)


def _rows(backend: str, unusable: str | None, records: Sequence[Record]) -> Iterator[tuple[object, ...]]:
    by_op = defaultdict(list)
    for record in records:
        if record.state not in ("started", "finished"):
            by_op[record.op].append(record)
    if not by_op:
        yield backend, "", None, None, None, None, printable(f"not run: {unusable or 'no candidate takes these cases'}")
    for op, outcomes in sorted(by_op.items()):
        cases = len({(record.case, record.dtype) for record in outcomes if record.case})
        right, wrong = sum(record.right for record in outcomes), sum(record.wrong for record in outcomes)
        crashed = sum(record.state == "crashed" for record in outcomes)
        yield backend, op, cases, right, wrong, crashed, "FAILED" if any(r.detail for r in outcomes) else "ok"
