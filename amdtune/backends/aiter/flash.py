"""The Triton kernels of the flash-attention project for AMD, forward and backward. They have schedules for Radeons."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter.adapters import OLDER, Adapter
from amdtune.backends.aiter.attention import why_not_attention
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.backends.torch.routes import WithStatistics
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec
from amdtune.ops.attention import scale_of
from amdtune.ops.attention_backward import ATTENTION_BACKWARD, Backward
from amdtune.ops.attention_training import ATTENTION_TRAINING

SERVES = (*operands.WHY_NOT_FLASH, ATTENTION_TRAINING.name, ATTENTION_BACKWARD.name)
_MODULE = "ops.triton._triton_kernels.flash_attn_triton_amd.interface_v2"  # `mha_set_impl` would switch the process
# On gfx942 and gfx950 it would time several schedules at each new length, inside the user's call.
_WITH_ONE_SCHEDULE = (*OLDER, "gfx90a", "gfx11", "gfx120")


def _options(query: TensorSpec, causal: bool, scale: float | None) -> tuple[Any, ...]:
    """No ALiBi, dropout, window or cap. Then no scores from the forward pass, and no promise of order from backward."""
    return None, 0.0, scale_of(query, scale), bool(causal), -1, -1, 0.0, False


def _forward(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    attend, options = function.load(), _options(specs[0], *specs[5:7])

    def run(*args: Any) -> tuple[Tensor, Tensor]:
        out, logsumexp = attend(*(each.transpose(1, 2) for each in args[:3]), None, *options)[:2]
        return out.transpose(1, 2), logsumexp

    return WithStatistics(run)


def _why_not_in_training(_: Chip, *specs: Any) -> str | None:
    return operands.why_not_flash(*specs[:-1])


def _why_not_backward(_: Chip, *specs: Any) -> str | None:
    return operands.why_not_flash(*Backward(*specs).forward_specs())


def _backward(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    backward, options = function.load(), _options(specs[1], *specs[7:9])

    def run(*args: Any) -> Tensor:
        call, (grad, *heads) = Backward(*args), (each.transpose(1, 2) for each in args[:5])
        logsumexp = call.natural_logsumexp().contiguous()
        gradients = backward(grad.contiguous(), *heads, logsumexp, None, None, None, *options)
        return call.joined([each.transpose(1, 2) for each in gradients[:3]])

    return run


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    if op == ATTENTION_BACKWARD.name:
        yield Adapter(op, "triton_flash", [f"{_MODULE}:bwd"], _why_not_backward, _backward, _WITH_ONE_SCHEDULE)
    else:
        refusal = _why_not_in_training if op == ATTENTION_TRAINING.name else partial(why_not_attention, op)
        yield Adapter(op, "triton_flash", [f"{_MODULE}:fwd"], refusal, _forward, _WITH_ONE_SCHEDULE)
