"""Batch norm's update of its running mean and variance, in one launch."""

import triton
import triton.language as tl

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton.launch import Launch, Schedule, prepare
from amdtune.kernels.views import scratch
from amdtune.ops.spec import TensorSpec

_TILE = 256


@triton.jit
def _update(
    mean, rstd, spread, running_mean, running_var,
    channels, mean_step, var_step, momentum, unbias, eps, BC: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    c = tl.program_id(0).to(INDEX) * BC + tl.arange(0, BC)
    inside = c < channels
    scale = tl.load(rstd + c, inside, 1.0)
    with_eps = 1.0 / (scale * scale)
    tl.store(spread + c, with_eps, inside)
    if running_mean is not None:
        variance = tl.where(with_eps < eps, 0.0, with_eps - eps) * unbias  # `maximum` would drop a NaN
        _blend(running_mean + c * mean_step, tl.load(mean + c, inside), momentum, inside)
        _blend(running_var + c * var_step, variance, momentum, inside)


@triton.jit
def _blend(running, new, momentum, inside):
    blended = tl.load(running, inside).to(tl.float32) * (1.0 - momentum) + new * momentum
    tl.store(running, blended.to(running.dtype.element_ty), inside)


def launch(
    chip: Chip, x: TensorSpec, mean: TensorSpec | None, variance: TensorSpec | None, momentum: float, eps: float
) -> Launch:
    """Takes (mean, rstd, spread, running_mean, running_var). It also writes the variance plus eps into `spread`."""
    channels, count = x.shape[1], x.numel // x.shape[1]
    mean_step, var_step = (each.strides[0] if each else 0 for each in (mean, variance))
    return prepare(
        _update, chip, Schedule((_TILE,)), [cdiv(channels, _TILE)], [*[scratch(channels)] * 3, mean, variance],
        channels=channels, mean_step=mean_step, var_step=var_step,
        momentum=float(momentum), unbias=count / (count - 1), eps=float(eps), BC=_TILE,
    )  # fmt: skip
