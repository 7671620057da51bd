"""The process that runs offline trials, so that a candidate's crash or hang ends nothing else."""

import contextlib
import importlib
import logging
import math
import os
import signal
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from msgspec.structs import replace

from amdtune import _private
from amdtune.backends import explain
from amdtune.cache import STOCK, Line, results_at
from amdtune.kernels.views import itemsize
from amdtune.ops import OPS, Call, describe
from amdtune.ops.base import switches_of
from amdtune.tuning import Budget, Job, Limits
from amdtune.tuning.samples import random_args

MAX_TENSOR_BYTES = 2**40
_MAX_WORK = 2**52  # multiply-adds: many seconds on any chip
_COPIES = 6  # of a call's operands and result, which a race holds at once, counting the wider reference


class Setup(NamedTuple):
    out: Path
    limits: Limits
    modules: Sequence[str]  # to import, as they register candidates


class Done(NamedTuple):
    state: Literal["tuned", "known", "skipped", "left"]
    message: str | None = None


def serve(pipe: Connection, setup: Setup, device: torch.device) -> None:
    """Takes (call, seconds). Sends a Line before a candidate runs, None after it, and Done at the end."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    warnings.filterwarnings("ignore", "amdtune: skipped")  # the parent has named those lines
    logging.getLogger("amdtune").setLevel(logging.ERROR)
    for module in setup.modules:
        importlib.import_module(module)

    @contextlib.contextmanager
    def noting(epitaph: Line) -> Iterator[None]:
        pipe.send(epitaph)
        try:
            yield
        finally:
            pipe.send(None)

    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            call, seconds = pipe.recv()
            try:
                done = _tune(call, setup, device, Budget(seconds), noting)
            except Exception as error:
                done = Done("skipped", explain(error))
            pipe.send(done)


def _tune(call: Call, setup: Setup, device: torch.device, budget: Budget, noting: Any) -> Done:
    if reason := _why_too_large(call, device):
        return Done("skipped", reason)
    op, table = OPS[call.op], results_at(setup.out)
    with _private.unobserved():
        args = random_args(op, call.args, device)
    with _switched_as_recorded(call, args[0]):
        rebuilt = replace(describe(op, args), channels_last=call.channels_last, statistics=call.statistics)
        job = Job(rebuilt, args, table, setup.limits, noting)
        table.refresh()
        before = job.entry
        job.tune(budget)
    if failure := job.absent.get((STOCK, STOCK)):
        return Done("skipped", failure.reason)
    if table.has_unsaved_lines:
        return Done("skipped", f"its results could not be written to {setup.out}")
    if job.unfinished and budget.remaining <= 0:
        return Done("left")
    return Done("known" if job.entry is before else "tuned")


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
def _switched_as_recorded(call: Call, first: torch.Tensor) -> Iterator[None]:
    """This process is ours, so here the process-wide switches may be flipped."""
    recorded, same_device = dict(call.switches), call.device == first.device.type
    with contextlib.ExitStack() as restore:
        for switch in switches_of(OPS[call.op], first):
            now = switch.value()
            wanted = recorded.get(switch.name, switch.default if same_device else now)
            if wanted != now:
                restore.callback(switch.write, now)
                switch.write(wanted)
        yield
