"""A worker's job for `amdtune tune`: tuning a call that was recorded elsewhere, under the switches that it had."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Iterator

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
from amdtune.policy import Policy
from amdtune.tuning import Budget
from amdtune.tuning.tune import is_unfinished, tune
from amdtune.tuning.worker import Progress

MAX_TENSOR_BYTES = 2**40
_MAX_WORK = 2**52  # multiply-adds: many seconds on any chip
_COPIES = 6  # of a call's operands and result, which a race holds at once, counting the wider reference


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
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


@contextlib.contextmanager
def _as_recorded(call: Call, device: torch.device) -> Iterator[Call]:
    """Yields the call as it is on this device. This process is ours, so here its switches may be flipped."""
    switches = switches_of(OPS[call.op], device.type, DTYPES[call.tensors[0].dtype])
    recorded = dict(call.switches)
    with contextlib.ExitStack() as restore:
        for switch in switches:
            now = switch.value()
            wanted = recorded.get(switch.name, switch.default if call.device == device.type else now)
            if wanted != now:
                restore.callback(switch.write, now)
                switch.write(wanted)
        yield replace(call, device=device.type, switches=switched(switches))
