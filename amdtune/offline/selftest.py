"""The child process of a self-test: one backend's candidates over the awkward cases, written to a journal."""

import argparse
import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import torch
from filelock import FileLock
from msgspec.structs import replace

from amdtune.backends import Candidate, explain, own_kernels, registry
from amdtune.backends.native import family_of
from amdtune.backends.selftest import journal
from amdtune.backends.selftest.child import TRY_LATER
from amdtune.backends.selftest.journal import Record
from amdtune.backends.torch import conv, gemm
from amdtune.offline.contract import sample_of, verify
from amdtune.offline.selftest_cases import cases_for
from amdtune.ops.cases import Case
from amdtune.tuning.conform import WrongResult
from amdtune.tuning.race import is_out_of_memory
from amdtune.tuning.samples import Sample
from amdtune.tuning.timing import synchronize

_QUICK_MEMBERS = 3  # of each family


class SelfTest:
    def __init__(self, path: Path, backend: str, device: torch.device, quick: bool) -> None:
        self.path, self.backend, self.device, self.quick = path, backend, device, quick
        self.earlier = [record for record in journal.read(path) if record.state != "started"]

    def run(self, cases: Sequence[Case]) -> None:
        if journal.is_complete(self.earlier):
            return
        if self.backend in registry.NATIVE:
            with self._staking_the_backend(Record("started")):
                registry.native(self.backend).load(self.device)
        for case in cases:
            try:
                sample = sample_of(case, self.device)
            except (RuntimeError, ValueError) as error:  # stock has no kernel for it here, so it is never tuned
                _leave_if_out_of_memory(error)
                continue
            about = Record("started", case.op, dtype=case.specs[0].dtype, case=case.name)
            with self._staking_the_backend(about):
                families = self._families(case.op, sample)
            for family, members in families.items():
                if not self._is_settled(started := replace(about, family=family)):
                    journal.append(self.path, started)
                    journal.append(self.path, self._outcome(started, members, sample))
        journal.append(self.path, Record("finished"))

    @contextlib.contextmanager
    def _staking_the_backend(self, about: Record) -> Iterator[None]:
        """What fails in here is no single family's fault, and ends the test."""
        journal.append(self.path, about)
        try:
            yield
        except (Exception, SystemExit) as error:
            _leave_if_out_of_memory(error)
            journal.append(self.path, replace(about, state="unusable", detail=explain(error)))
            sys.exit()

    def _families(self, op: str, sample: Sample) -> dict[str, list[Candidate]]:
        offered = registry.module_of(self.backend).candidates(op, sample.args)
        accepting = [candidate for candidate in offered if candidate.refusal(sample.args) is None]
        if self.backend not in registry.NATIVE:
            _fill_compiler_cache(accepting, sample)
        families = defaultdict(list)
        for candidate in accepting:
            families[family_of(candidate)].append(candidate)
        return families

    def _is_settled(self, about: Record) -> bool:
        alike = (record for record in self.earlier if (record.op, record.family) == (about.op, about.family))
        return any(r.state == "crashed" or (r.case, r.dtype) == (about.case, about.dtype) for r in alike)

    def _outcome(self, about: Record, members: Sequence[Candidate], sample: Sample) -> Record:
        if self.quick:
            members = members[:: -(-len(members) // _QUICK_MEMBERS)]
        faults = []
        for candidate in members:
            try:
                verify(candidate, about.op, sample)
            except (Exception, SystemExit) as error:
                _leave_if_out_of_memory(error)
                faults.append(f"{candidate.name}: {error if isinstance(error, WrongResult) else explain(error)}")
            synchronize(self.device)  # raises if the device is broken, and that ends this process as a crash
            sample.restore()
        right, detail = len(members) - len(faults), faults[0] if faults else ""
        return replace(about, state="passed" if right else "failed", right=right, wrong=len(faults), detail=detail)


def _fill_compiler_cache(candidates: Sequence[Candidate], sample: Sample) -> None:
    """In parallel. A build that fails here fails again in `verify`, which reports it."""
    with futures.ThreadPoolExecutor() as pool:
        for candidate in candidates:
            if candidate.compiles:
                pool.submit(candidate.build, sample.result, *sample.args)


def _leave_if_out_of_memory(error: BaseException) -> None:
    if is_out_of_memory(error):
        print(explain(error))
        sys.exit(TRY_LATER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journal", type=Path)
    parser.add_argument("backend")
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--op", action="append")
    parser.add_argument("--dtype", action="append")
    arguments = parser.parse_args()
    backend, device = arguments.backend, arguments.device
    # The cases are small, so that they are quick, and no candidate may decline them for that.
    own_kernels.LEAST_ELEMENTS = own_kernels.LEAST_MULTIPLY_ADDS = conv._MIN_WORK = gemm._MIN_WORK = 0
    if backend in registry.NATIVE and registry.native(backend).BUILDS and sys.platform != "win32":
        os.nice(10)  # its compilers take every core for minutes, beside the user's own work
    cases = cases_for(backend, device, arguments.op, arguments.dtype)
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    # The child of a process that has ended may still be at work on this journal.
    with FileLock(f"{arguments.journal}.child.lock"), on_device, torch.no_grad():
        torch.ones(1, device=device)  # a device that is full or taken fails here, and that is no verdict
        SelfTest(arguments.journal, backend, device, arguments.quick).run(cases)


if __name__ == "__main__":
    main()
