"""Calls that a model makes only under graph capture: tuning them, and running their winners once, outside it."""

import logging

import torch

from amdtune import _private
from amdtune.backends import explain
from amdtune.intercept.frame import Frame
from amdtune.ops import Call
from amdtune.tuning import Budget
from amdtune.tuning.choose import winners
from amdtune.tuning.described import tune_described

logger = logging.getLogger("amdtune")


def prepare_for_capture(call: Call, device: torch.device, frame: Frame) -> bool:
    """Returns whether the call has a winner, which a capture under this frame's rules will now launch."""
    routes = frame.routes
    limits, budget = routes.rules.limits, frame.budget if routes.rules.on_miss == "tune" else Budget(0)
    job = tune_described(call, device, routes.table, limits, budget)
    if job is None or job.is_miss or job.entry is None:
        return False
    for trial in winners(job.entry.trials.values(), limits, limits.tolerances_for(call, job.expected)):
        try:
            if kernel := job.kernel_of(trial):
                with _private.unobserved():
                    kernel(*job.args)
                routes.rehearsed.add((call, trial.identity))
                return True
        except (Exception, SystemExit) as error:
            logger.warning("%s/%s failed on %s: %s", trial.backend, trial.name, job.key, explain(error))
            break
    return False
