"""A cheap check of one result, on a sample of it, for a winner that no race has seen at this size or on such data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from amdtune.cache import Trial
from amdtune.ops import OPS, Args, Call, Tolerance
from amdtune.tuning.conform import WrongResult
from amdtune.tuning.reference import Reference, first_and_last_piece
from amdtune.tuning.samples import GROSS_ERROR, random_args

_SLACK = 2  # a sample's largest element is smaller than the whole result's, on which tolerances are based


def glance(
    call: Call, args: Args, out: Tensor, kernel: Callable[..., Any], trial: Trial, tolerances: Sequence[Tolerance]
) -> None:
    """Raises WrongResult. It never calls the vendor's library, for which a new size can mean a search of minutes."""
    op = OPS[call.op]
    pieces = first_and_last_piece(op, args)
    reference = Reference(op, pieces, out.dtype)
    _require_near(reference, out, trial, tolerances)
    if not (reference.is_finite and reference.scale and pieces[-1].args[0].float().any()):
        # On zeros or NaN, as in a warm-up, a wrong kernel looks right.
        args = random_args(op, call.args, out.device)
        out = kernel(*args)[0] if call.statistics else kernel(*args)
        _require_near(Reference(op, first_and_last_piece(op, args), out.dtype), out, trial, tolerances)


def looks_broken(call: Call, args: Args, out: Tensor) -> bool:
    """Whether stock's own result deserves a closer look."""
    op = OPS[call.op]
    reference = Reference(op, first_and_last_piece(op, args), out.dtype, out)
    return reference.is_finite and not reference.error(out) <= GROSS_ERROR * reference.scale


def _require_near(reference: Reference, out: Tensor, trial: Trial, tolerances: Sequence[Tolerance]) -> None:
    error, scale = reference.error(out), reference.scale
    admitted = max(min(each.atol + each.rtol * scale for each in tolerances), (trial.error or 0) * scale)
    if not error <= _SLACK * admitted:
        fault = f"is off by {error / (scale or 1):.2g}" if math.isfinite(error) else "has NaN or infinity"
        raise WrongResult(f"its first result for this call {fault}")
