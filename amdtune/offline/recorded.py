"""Tuning calls that were recorded elsewhere, in workers, under the switches and variables that they had."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace

from amdtune.backends import explain
from amdtune.cache import STOCK
from amdtune.cache.attempts import Announce
from amdtune.cache.families import families_of
from amdtune.choice import choose
from amdtune.kernels.views import itemsize
from amdtune.ops import OPS, Call
from amdtune.ops.base import switched, switches_of
from amdtune.ops.spec import DTYPES
from amdtune.ops.switches import Switch
from amdtune.policy import Policy
from amdtune.tuning import Budget
from amdtune.tuning.memory import free
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch
from amdtune.tuning.tune import is_unfinished, tune
from amdtune.tuning.worker import Progress, Setup

MAX_TENSOR_BYTES = 2**40
_MAX_WORK = 2**52  # multiply-adds: many seconds on any chip
_COPIES = 6  # of a call's operands and result, which a race holds at once, counting the wider reference


def run_recorded(pool: Pool, batches: Sequence[Batch]) -> Iterator[Progress]:
    """In workers that start with the calls' environment variables, and in as few of them as those allow."""
    groups: list[tuple[dict[str, str], list[Batch]]] = []
    for batch in batches:
        needed = _variables_of(batch.calls[0], batch.device)
        fitting = (group for group in groups if group[0] | needed == needed | group[0])
        if (group := next(fitting, None)) is None:
            groups.append(group := ({}, []))
        group[0].update(needed)
        group[1].append(batch)
    for variables, alike in groups:
        yield from pool.run(alike, Setup(variables))


def _variables_of(call: Call, device: torch.device) -> dict[str, str]:
    """A call from another kind of device says nothing of this kind's."""
    recorded = dict(call.switches)
    switches = _switches_of(call, device) if call.device == device.type else []
    return {each.write: str(recorded.get(each.name, "")) for each in switches if isinstance(each.write, str)}


def _switches_of(call: Call, device: torch.device) -> list[Switch]:
    return switches_of(OPS[call.op], device.type, DTYPES[call.tensors[0].dtype])


def tune_recorded(policy: Policy, call: Call, device: torch.device, budget: Budget, announce: Announce) -> Progress:
    warnings.filterwarnings("ignore", "amdtune: skipped")  # the command has named those lines
    logging.getLogger("amdtune").setLevel(logging.ERROR)
    results = policy.results
    try:
        if reason := _why_too_large(call, device):
            return Progress(call, "skipped", reason)
        with _as_recorded(call, device) as here:
            results.refresh()
            place = families_of(results).find_on(here, device).home
            before = results.entries.get(place)
            absent = tune(here, device, policy, budget, announce=announce)
    except Exception as error:
        return Progress(call, "skipped", explain(error))
    after = results.entries.get(place)
    if failure := next((trial for trial in absent if trial.backend == STOCK), None):
        return Progress(call, "skipped", failure.reason)
    if not results.save() or results.has_unsaved_lines:
        return Progress(call, "skipped", f"its results could not be written to {results.path}")
    if budget.remaining <= 0 and (choose(here, policy, after).wants_tuning or is_unfinished(absent)):
        return Progress(call, "left")
    return Progress(call, "known" if after is before else "tuned")


def _why_too_large(call: Call, device: torch.device) -> str | None:
    op = OPS[call.op]
    sizes = [max(spec.span, spec.numel) * itemsize(spec) for spec in call.tensors]
    sizes.append(math.prod(op.result_shape(*call.args)) * itemsize(call.tensors[0]))
    if max(sizes) > MAX_TENSOR_BYTES or op.work(*call.args) > _MAX_WORK:
        return "it is too large: a tensor may have 1 TiB, and a call 2^52 multiply-adds"
    needed, memory = _COPIES * sum(sizes) / 2**30, _memory_of(device) / 2**30
    if needed > memory:
        return f"it is too large: a race needs about {needed:.0f} GiB, and {device} has {memory:.0f}"
    return None


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return free(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


@contextlib.contextmanager
def _as_recorded(call: Call, device: torch.device) -> Iterator[Call]:
    """Yields the call as it is on this device. This process is ours, so here its switches may be flipped."""
    switches, recorded = _switches_of(call, device), dict(call.switches)
    with contextlib.ExitStack() as restore:
        for switch in switches:
            now = switch.value()
            wanted = recorded.get(switch.name, switch.default if call.device == device.type else now)
            if wanted != now and callable(switch.write):
                restore.callback(switch.write, now)
                switch.write(wanted)
        yield replace(call, device=device.type, switches=switched(switches))
