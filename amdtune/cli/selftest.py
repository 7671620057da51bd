"""Run every usable candidate against the reference, in child processes.

The table says what works on this machine. A run over all ops and dtypes also replaces what amdtune remembers of each
backend's self-test. The exit status is 1 if anything failed.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path

import torch
from filelock import FileLock
from tabulate import tabulate
from tqdm import tqdm

from amdtune.backends import registry
from amdtune.cli.doctor import add_device_argument, chosen_device, describe_machine
from amdtune.cli.errors import UsageError
from amdtune.cli.selftest_report import write_report
from amdtune.kernels.views import FLOATS
from amdtune.offline import benchmark
from amdtune.offline.privacy import without_paths
from amdtune.ops import OPS
from amdtune.policy import Policy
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
        "--report", type=Path, metavar="FILE", help="add a short benchmark, and write a file to send us"
    )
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
    if arguments.report:
        write_report(arguments.report, device)
    reasons = {backend: registry.why_unusable(backend, device) for backend in arguments.backend or registry.BUILT_IN}
    found = _test_all([backend for backend, reason in reasons.items() if not reason], device, arguments)
    faults = [
        f"{' '.join(filter(None, [backend, each.op, each.family, each.case, each.dtype]))}: {each.detail}"
        for backend, findings in found.items()
        for each in findings
        if each.detail
    ]
    print(describe_machine(device), _table(reasons, found), sep="\n\n")
    print("".join(f"\n- {printable(fault)}" for fault in faults), flush=True)
    if arguments.report:
        shown = {backend: reason and without_paths(reason) for backend, reason in reasons.items()}
        table = _table(shown, found)
        write_report(arguments.report, device, table, faults)
        write_report(arguments.report, device, table, faults, _benchmark(device, arguments))
        print(printable(f"The report is in {arguments.report}"))
    return int(bool(faults) or not found)


def _benchmark(device: torch.device, arguments: argparse.Namespace) -> benchmark.Benchmark:
    print(f"Timing a few calls against stock, for up to {benchmark.SECONDS} s.", flush=True)
    backends, ops = (frozenset(names) if names else None for names in (arguments.backend, arguments.op))
    dtypes = [
        *(each for each in arguments.dtype or () if each in FLOATS),
        "float32" if device.type == "cpu" else "float16",
    ]
    return benchmark.run(Policy(backends, ops), device, dtypes[0])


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


def _table(unusable: Mapping[str, str | None], found: Mapping[str, list[Finding]]) -> str:
    rows = [row for backend, reason in unusable.items() for row in _rows(backend, reason, found.get(backend, []))]
    return tabulate(rows, _HEADERS, tablefmt="github")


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
