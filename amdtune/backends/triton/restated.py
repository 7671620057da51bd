"""A call restated as one of another op, whose kernel then serves it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from amdtune.backends.candidate import Kernel
from amdtune.backends.torch.conv_backward import full_padding, mirrored, why_not_forward
from amdtune.backends.triton.offer import Offer
from amdtune.kernels.chip import Chip
from amdtune.kernels.triton.launch import Schedule
from amdtune.ops import Args, TensorSpec
from amdtune.ops.lower_right import with_mask


def _restated(prefix: str, offer: Offer, restate: Callable[..., Args], why_not: Callable[..., str | None]) -> Offer:
    """`restate` takes tensors or specs."""

    def build(chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> Kernel:
        kernel = offer.build(chip, schedule, result, *restate(*specs))
        return lambda *args: kernel(*restate(*args))

    return offer._replace(
        name=f"{prefix}_{offer.name}",
        refusal=lambda *specs: why_not(*specs) or offer.refusal(*restate(*specs)),
        schedules=lambda chip, *specs: offer.schedules(chip, *restate(*specs)),
        build=build,
        nearby=lambda chip, *specs: offer.nearby(chip, *restate(*specs)),
    )


def with_a_mask(attention: Offer) -> Offer:
    return _restated("masked", attention, with_mask, lambda *_: None)


def in_training(attention: Offer) -> Offer:
    """The last argument names stock's kernel. Few queries would have their keys split, which leaves no log-sum-exp."""
    return attention._replace(
        refusal=lambda *specs: (
            attention.refusal(*specs[:-1]) or ("it has few queries" if specs[0].shape[2] <= 16 else None)
        ),
        schedules=lambda chip, *specs: attention.schedules(chip, *specs[:-1]),
        build=lambda *args: attention.build(*args[:-1]),
        nearby=lambda chip, *specs: attention.nearby(chip, *specs[:-1]),
    )


def _forward(grad: Any, _: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Args:
    if isinstance(weight, Tensor):
        filters: Any = mirrored(weight)
    else:
        filters = TensorSpec.contiguous((weight.shape[1], weight.shape[0], *weight.shape[2:]), weight.dtype)
    return grad, filters, None, stride, full_padding(weight, padding, dilation), dilation, groups


def as_forward(conv: Offer) -> Offer:
    """The gradient of a convolution's input."""
    return _restated("forward", conv, _forward, why_not_forward)
