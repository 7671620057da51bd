"""Tuning a call of which only the description is at hand."""

import torch
from msgspec.structs import replace

from amdtune import _private
from amdtune.cache import Results
from amdtune.ops import OPS, Call, TensorSpec, key_of
from amdtune.tuning.budget import Budget
from amdtune.tuning.choose import Limits, winners
from amdtune.tuning.race import is_out_of_memory
from amdtune.tuning.samples import random_args
from amdtune.tuning.tuner import Job


def tune_described(call: Call, device: torch.device, table: Results, limits: Limits, budget: Budget) -> Job | None:
    """On random data. Returns None if there is no memory for that."""
    try:
        with _private.unobserved():
            job = Job(call, random_args(OPS[call.op], call.args, device), table, limits)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return None
        raise
    job.tune(budget)
    return job


def contiguous_time(job: Job, budget: Budget | None) -> float | None:
    """The best time of a channels-last call if no channels-last flowed. With a budget, that call is tuned first."""
    first = job.call.tensors[0]
    twin = replace(job.call, args=(TensorSpec.contiguous(first.shape, first.dtype), *job.call.args[1:]))
    twin = replace(twin, channels_last=False)
    place = job.machine, key_of(twin)
    if budget and place not in job.table.entries:
        tune_described(twin, job.args[0].device, job.table, job.limits, budget)
    entry = job.table.entries.get(place)
    if not (entry and entry.stock and entry.result):
        return None
    best = winners(entry.trials.values(), job.limits, job.limits.tolerances_for(twin, entry.result))
    return (best[0] if best else entry.stock).time
