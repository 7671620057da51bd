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
from amdtune.cli.doctor import add_device_argument, chosen_device, describe_machine
from amdtune.cli.errors import UsageError
from amdtune.kernels.views import FLOATS
from amdtune.ops import OPS
from amdtune.scope.report import printable
from amdtune.tuning.selftest import examine
from amdtune.tuning.selftest.findings import Finding, Findings
from amdtune.tuning.selftest.gate import gate_of

_HEADERS = "backend", "op", "cases", "right", "wrong", "crashed", "result"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--backend", action="append", choices=registry.BUILT_IN, help="only this one; repeatable")
    parser.add_argument("--op", action="append", choices=sorted(OPS), metavar="OP", help="only this one; repeatable")
    parser.add_argument("--dtype", action="append", choices=[*FLOATS, "int8"], help="only this one; repeatable")
    parser.add_argument("--quick", action="store_true", help="three of each library's solutions a case, and not all")
    parser.add_argument(
        "--timeout",
        type=float,
        default=examine.STALL_SECONDS,
        metavar="SECONDS",
        help="end a candidate that makes no progress for this long (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < 1e6:
        raise UsageError(f"--timeout is {arguments.timeout:g}: give seconds, above 0 and below a million")
    device = chosen_device(arguments)
    reasons = {backend: registry.why_unusable(backend, device) for backend in arguments.backend or registry.BUILT_IN}
    found = _test_all([backend for backend, reason in reasons.items() if not reason], device, arguments)
    rows = [row for backend, reason in reasons.items() for row in _rows(backend, reason, found.get(backend, []))]
    print(describe_machine(device), tabulate(rows, _HEADERS, tablefmt="github"), sep="\n\n")
    faults = [(backend, finding) for backend, findings in found.items() for finding in findings if finding.detail]
    for number, (backend, finding) in enumerate(faults):
        where = " ".join(filter(None, [backend, finding.op, finding.family, finding.case, finding.dtype]))
        print("\n" * (not number) + f"- {where}: {printable(finding.detail)}")
    return int(bool(faults) or not found)


def _test_all(backends: Sequence[str], device: torch.device, arguments: argparse.Namespace) -> dict[str, list[Finding]]:
    """Nothing is timed, so the backends share the device."""
    with tempfile.TemporaryDirectory() as folder, futures.ThreadPoolExecutor(len(backends) or 1) as pool:
        paths = {backend: Path(folder, f"{backend}.jsonl") for backend in backends}
        tests = {backend: pool.submit(_test, path, backend, device, arguments) for backend, path in paths.items()}
        with tqdm(desc="amdtune: testing", unit=" cases", leave=False, disable=None) as line:
            while futures.wait(tests.values(), 0.5).not_done:
                done = sum(len(Findings.read(path).done) for path in paths.values())
                line.set_postfix_str(", ".join(name for name, test in tests.items() if not test.done()), refresh=False)
                line.update(done - line.n)
        return {backend: test.result() for backend, test in tests.items()}


def _test(path: Path, backend: str, device: torch.device, arguments: argparse.Namespace) -> list[Finding]:
    cases = examine.cases_for(backend, device, arguments.op, arguments.dtype)
    try:
        examine.examine(path, backend, device, cases, arguments.quick, arguments.timeout)
        if backend in registry.NATIVE and not (arguments.op or arguments.dtype):
            _remember(path, gate_of(backend, device).path)
    except (examine.Interrupted, OSError) as error:
        return [*Findings.read(path).all, Finding("", "", "", "", 0, 0, False, f"the test was cut short: {error}")]
    return Findings.read(path).all


def _remember(path: Path, remembered: Path) -> None:
    remembered.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{remembered}.test.lock"):
        shutil.copyfile(path, remembered)


def _rows(backend: str, unusable: str | None, findings: Sequence[Finding]) -> Iterator[tuple[object, ...]]:
    by_op = defaultdict(list)
    for finding in findings:
        by_op[finding.op].append(finding)
    if not by_op:
        yield backend, "", None, None, None, None, printable(f"not run: {unusable or 'no candidate takes these cases'}")
    for op, outcomes in sorted(by_op.items()):
        cases = len({(finding.case, finding.dtype) for finding in outcomes if finding.case})
        right, wrong = sum(finding.right for finding in outcomes), sum(finding.wrong for finding in outcomes)
        crashed = sum(finding.crashed for finding in outcomes)
        yield backend, op, cases, right, wrong, crashed, "FAILED" if any(each.detail for each in outcomes) else "ok"
