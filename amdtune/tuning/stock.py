"""Stock in a race. It may be broken, barred, or so slow that every run of it counts."""

import time

import torch
from torch import Tensor

from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.cache import STOCK, Entry, Trial
from amdtune.choice import SKIPPED, why_stock_is_avoided
from amdtune.ops import OPS, Args, Call, TensorSpec, stock_of
from amdtune.ops.spec import DTYPES
from amdtune.policy import Policy
from amdtune.tuning import memory
from amdtune.tuning.devices import synchronize
from amdtune.tuning.samples import empty_args

SLOW = 0.05  # seconds: one such run is measurement enough, against a rival that is far ahead or behind
VERY_SLOW = 1.0  # one is enough against any rival


def result_if_valid(call: Call) -> TensorSpec | None:
    """What stock would return, by torch's rules for shapes. None for a call that is itself at fault."""
    floats = {spec.dtype for spec in call.tensors if DTYPES[spec.dtype].is_floating_point}
    if len(floats) > 1 and not OPS[call.op].takes_fp8:  # those rules overlook dtypes
        return None
    try:
        out = stock_of(call)(*empty_args(call.args, torch.device("meta")))
    except Exception as error:
        explain(error)
        return None
    return TensorSpec(tuple(out.shape), out.stride(), str(out.dtype).removeprefix("torch."))


class Stock:
    def __init__(self, call: Call, policy: Policy, stored: Entry | None, failed_the_user: bool) -> None:
        self.call, self.run, self._failed_the_user = call, stock_of(call), failed_the_user
        self.trial = Trial(STOCK, STOCK)
        self.result = stored.result if stored else None
        self.may_run = True
        self.first_run = 0.0  # seconds
        known = stored.stock if stored and not failed_the_user else None
        if policy.skips_stock(call.op):
            self.trial, self.may_run = Trial(STOCK, STOCK, reason=SKIPPED, refused=True), False
        elif stored and known and why_stock_is_avoided(stored, policy):
            self.trial, self.may_run = known, False
        elif stored and known and stored.call == call and (known.time or 0) > 5 * SLOW:
            self.trial, self.may_run, self.first_run = known, False, known.time or 0

    @property
    def is_a_rival(self) -> bool:
        return not self.trial.reason

    def result_for(self, *args: object) -> Tensor | TensorSpec:
        """Its result for a sample; or, if it may not run, the description of one."""
        if self.may_run and (out := self._try(args)) is not None:
            return out
        self.result = self.result or result_if_valid(self.call)
        if self.result is None:
            raise ValueError("stock would reject this call")
        return self.result.resized(OPS[self.call.op].result_shape(*args))

    def _try(self, args: Args) -> Tensor | None:
        device = args[0].device
        synchronize(device)
        peak, began = memory.Peak(device), time.perf_counter()
        try:
            out = self.run(*args)
            synchronize(device)
        except Exception as error:
            reason = explain(error)
            # Memory that the race itself has taken is no fault of stock's.
            if (is_out_of_memory(error) and not self._failed_the_user) or not result_if_valid(self.call):
                raise
            self.trial, self.may_run = Trial(STOCK, STOCK, reason=f"it failed with {reason}"), False
            return None
        if not self.first_run:
            self.first_run, self.result = time.perf_counter() - began, TensorSpec.of(out)
            self.trial = Trial(STOCK, STOCK, workspace=max(0, peak.read() - self.result.nbytes))
        return out
