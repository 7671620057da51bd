"""Running a self-test: its cases, the pool that takes them, and the job that the worker does for each."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from amdtune.backends import Candidate, explain, own_kernels, registry
from amdtune.backends.failures import blames_the_environment, is_out_of_memory
from amdtune.backends.native import family_of
from amdtune.cache import STOCK, Line, Trial, line_at, machine_of
from amdtune.cache.attempts import Announce
from amdtune.choice import judged
from amdtune.kernels.chip import chip_of
from amdtune.kernels.views import FLOATS
from amdtune.ops import OPS, Args, Call, Tolerance, describe
from amdtune.ops.cases import Case, cases
from amdtune.policy import Policy
from amdtune.tuning.budget import Budget
from amdtune.tuning.devices import on_device
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch, Queue
from amdtune.tuning.race import Race
from amdtune.tuning.samples import random_args
from amdtune.tuning.selftest.findings import Findings, save
from amdtune.tuning.stock import Stock
from amdtune.tuning.worker import Progress, Setup

STALL_SECONDS = 3600.0  # with no progress. One of aiter's modules can take most of that to build on a small host
NO_SEARCH = {"MIOPEN_FIND_MODE": "FAST", "MIOPEN_FIND_ENFORCE": ""}  # stock runs on calls that are not the user's
_QUICK_MEMBERS = 3  # of each family


class Interrupted(Exception):
    """The test ended early, through no fault of the backend's."""


def cases_for(
    backend: str, device: torch.device, ops: Collection[str] | None = None, dtypes: Collection[str] | None = None
) -> list[Case]:
    found = cases(*FLOATS, "int8", *(chip_of(device).fp8_dtypes if device.type == "cuda" else ()), tidy=True)
    if backend in registry.NATIVE:
        module = registry.native(backend)
        found = [case for case in found if case.op in module.SERVES] + getattr(module, "CASES", [])
    return [case for case in found if (not ops or case.op in ops) and (not dtypes or case.specs[0].dtype in dtypes)]


def examine(
    path: Path,
    backend: str,
    device: torch.device,
    cases: Sequence[Case],
    quick: bool,
    timeout: float = STALL_SECONDS,
    modules: Sequence[str] = (),
    detached: bool = False,
) -> None:
    """Add to the file at `path` until its findings cover these cases."""
    if Findings.read(path).cover(cases):
        return
    names = {Call(case.op, device.type, case.specs): str(case) for case in cases}
    queue = Queue()
    for call in names:
        queue.add(call, device)
    everything = Batch([call for batch in queue.batches() for call in batch.calls], device)
    job = partial(_examine_case, path, backend, quick, names)

    def bury(epitaph: Line) -> None:
        if blames_the_environment(reason := epitaph.trials[0].reason):  # hipBLASLt exits when it cannot allocate
            raise Interrupted(reason)
        save(path, epitaph)

    with contextlib.closing(Pool(job, bury, [device], timeout, modules=modules)) as pool:
        # In one batch, so that the worker finishes if this process ends. A build of aiter's that is cut short leaves
        # a lock that hangs every later one.
        for _, state, message in pool.run([everything], Setup(NO_SEARCH, quiet=True, detached=detached)):
            if state == "skipped":
                raise Interrupted(message)
            if state is None and Findings.read(path).failure:
                break


def _examine_case(
    path: Path,
    backend: str,
    quick: bool,
    names: dict[Call, str],
    call: Call,
    device: torch.device,
    budget: Budget,
    announce: Announce,
) -> Progress:
    line = partial(line_at, (machine_of(device), names[call]), call)
    _prepare_process(backend, device)
    # The worker of a process that has ended may still be at this test.
    with FileLock(f"{path}.worker.lock"), on_device(device), torch.no_grad():
        earlier = Findings.read(path)
        if earlier.failure or names[call] in earlier.done:
            return Progress(call, "known")
        crashed = {loss.family for loss in earlier.losses if loss.crashed and loss.op == call.op}
        try:
            trials = _trials(backend, quick, crashed, call, device, lambda who: announce(line(who) if who else None))
        except MemoryError as error:
            return Progress(call, "skipped", str(error))
        built = registry.native(backend).built_files() if _builds(backend) else []
        save(path, line(Trial(STOCK, STOCK), *trials, *earlier.new_builds(built)))
    return Progress(call, "tuned")


def _trials(
    backend: str,
    quick: bool,
    crashed: Collection[str],
    call: Call,
    device: torch.device,
    announce: Callable[[Trial | None], None],
) -> list[Trial]:
    """Raises MemoryError if memory ran out."""
    op, policy = OPS[call.op], Policy()

    def on_attempt(candidate: Candidate | None) -> None:
        announce(Trial(*candidate.identity) if candidate else None)

    try:
        args = random_args(op, call.args, device)
        here = describe(op, args)
        race = Race(here, args, policy, Budget(), on_attempt, Stock(here, policy, None, failed_the_user=False))
        sample = race.draw(call.args)
    except (RuntimeError, ValueError) as error:  # stock has no kernel for it here, so it is never tuned
        _raise_if_out_of_memory(error)
        return [Trial(STOCK, STOCK, reason=explain(error))]
    if not (race.stock.may_run or op.stock_may_lack_it):
        return [race.stock.trial]
    announce(Trial(backend, ""))  # what fails now is no single family's fault, and ends the test
    try:
        candidates = _candidates(backend, call.op, args, quick, crashed)
    except (Exception, SystemExit) as error:
        _raise_if_out_of_memory(error)
        return [Trial(backend, "", reason=explain(error))]
    announce(None)
    race.run_untimed(candidates)
    for setback in race.setbacks:
        _raise_if_out_of_memory(RuntimeError(setback.reason))
    usual = policy.tolerances_for(race.call, sample.result)
    own = {each.identity: [Tolerance(each.rough_rtol)] for each in candidates if each.rough_rtol}
    return [judged(trial, own.get(trial.identity, usual)) for trial in (*race.trials, *race.setbacks)]


def _candidates(backend: str, op: str, args: Args, quick: bool, crashed: Collection[str]) -> list[Candidate]:
    native = backend in registry.NATIVE
    if native:
        _load(backend, args[0].device)
    families = defaultdict(list)
    for each in registry.candidates(backend, op, args):
        if family_of(each.name) not in crashed and each.refusal(args) is None:
            # A library builds within its attempt, and not on another thread, so that a crash names its culprit.
            families[family_of(each.name)].append(dataclasses.replace(each, compiles=False) if native else each)
    return [each for kin in families.values() for each in kin[:: -(-len(kin) // _QUICK_MEMBERS) if quick else 1]]


def _builds(backend: str) -> bool:
    return backend in registry.NATIVE and registry.native(backend).BUILDS


@functools.cache
def _load(backend: str, device: torch.device) -> None:
    registry.native(backend).load(device)


@functools.cache
def _prepare_process(backend: str, device: torch.device) -> None:
    from amdtune.backends.torch import conv, gemm

    # The cases are small, so that they are quick, and no candidate may decline them for that.
    own_kernels.LEAST_ELEMENTS = own_kernels.LEAST_MULTIPLY_ADDS = conv._MIN_WORK = gemm._MIN_WORK = 0
    if _builds(backend) and sys.platform != "win32":
        os.nice(10)  # its compilers take every core for minutes, beside the user's own work
    torch.ones(1, device=device)  # a device that is full or taken fails here, where no candidate is to blame


def _raise_if_out_of_memory(error: BaseException) -> None:
    if is_out_of_memory(error):
        raise MemoryError(explain(error))
