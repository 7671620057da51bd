"""Which kernel serves which convolution, and which of their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from amdtune.backends.subpixel import why_not_subpixel
from amdtune.backends.torch import dnn
from amdtune.backends.triton import bf16_parts, restated
from amdtune.backends.triton.offer import Offer, reduced_fp32
from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import conv, conv_taps, depthwise, depthwise_runs, library_conv, library_gradient
from amdtune.kernels.triton.conv_call import Conv
from amdtune.kernels.triton.launch import Schedule, dot_precision, most_promising
from amdtune.kernels.views import as_planes, is_vector
from amdtune.ops import TensorSpec
from amdtune.ops.conv_transpose import TRANSPOSED, Transposed


def _library_refusal(to_channels_last: bool, *specs: Any) -> str | None:
    x, weight, bias = specs[:3]
    if x.ndim != weight.ndim or not is_vector(bias):
        return "the input has no batch dimension, or the bias has gaps"
    if not to_channels_last:
        return None if bias else "there is no bias"
    if x.ndim == 3 or as_planes(x) is None or (x.strides[1] == 1 and weight.strides[1] == 1):
        return "the operands are 1-D, have gaps, or are channels-last already"
    return dnn.why_one_layout(torch.device("cuda"), x.ndim) or dnn.why_search(torch.device("cuda"))


def _library_offer(name: str, to_channels_last: bool) -> Offer:
    return Offer(
        name,
        [library_conv],
        partial(_library_refusal, to_channels_last),
        lambda *_: [None],
        lambda chip, _, result, *specs: library_conv.LibraryConv(chip, result, Conv(*specs), to_channels_last),
    )


def _library_gradient_refusal(grad: TensorSpec, x: TensorSpec, *_: Any) -> str | None:
    if x.ndim == 3 or x.strides[1] == 1 or None in (as_planes(grad), as_planes(x)) or 0 in grad.strides:
        return "the operands are 1-D, have gaps, or are channels-last already"
    return dnn.why_one_layout(torch.device("cuda"), x.ndim) or dnn.why_search(torch.device("cuda"))


def _precision(chip: Chip, x: TensorSpec) -> str:
    return dot_precision(chip, reduced_fp32(x, "conv"))


def _implicit_gemm_offer(name: str, call: Callable[..., Conv], why_not: Callable[..., str | None]) -> Offer:
    def schedules(chip: Chip, *specs: Any) -> list[Schedule]:
        found = conv.schedules(chip, call(*specs))
        # With so few filters, `taps_as_filters` takes a third of the time on NVIDIA.
        return found if conv_taps.refusal(call(*specs)) else most_promising(chip, found[:1], 0)

    return Offer(
        name,
        [conv],
        lambda *specs: why_not(*specs) or conv.refusal(call(*specs)),
        schedules,
        lambda chip, schedule, result, *specs: conv.ImplicitGemm(
            chip, schedule, result, call(*specs), _precision(chip, specs[0])
        ),
        lambda chip, *specs: conv.nearby_schedules(chip, call(*specs)),
    )


_TRANSPOSED = _implicit_gemm_offer(
    "subpixel_implicit_gemm", Conv.of_transposed, lambda *specs: why_not_subpixel(Transposed(*specs))
)
# Kernels, like their schedules, are in order of promise.
_AS_PRODUCTS = [
    _implicit_gemm_offer("implicit_gemm", Conv, lambda *_: None),
    Offer(
        "taps_as_filters",
        [conv_taps],
        lambda *specs: conv_taps.refusal(Conv(*specs)),
        lambda chip, *specs: conv.schedules(chip, conv_taps.inner(Conv(*specs)))[:1],
        lambda chip, schedule, result, *specs: conv_taps.TapsAsFilters(
            chip, schedule, result, Conv(*specs), _precision(chip, specs[0])
        ),
        lambda chip, *specs: conv.nearby_schedules(chip, conv_taps.inner(Conv(*specs))),
    ),
]
_PLAIN = [
    *_AS_PRODUCTS,
    bf16_parts.OFFER,
    Offer(
        "depthwise",
        [depthwise],
        lambda *specs: Conv(*specs).refusal(),
        lambda chip, *specs: depthwise.schedules(chip, Conv(*specs)),
        lambda chip, schedule, result, *specs: depthwise.Depthwise(chip, schedule, result, Conv(*specs)),
    ),
    Offer(
        "runs",
        [depthwise_runs],
        lambda *specs: depthwise_runs.refusal(Conv(*specs)),
        lambda chip, *specs: depthwise_runs.schedules(chip, Conv(*specs)),
        lambda chip, schedule, result, *specs: depthwise_runs.DepthwiseRuns(chip, schedule, result, Conv(*specs)),
    ),
    _library_offer("library_channels_last", to_channels_last=True),
    _library_offer("library_then_bias", to_channels_last=False),
]
_OF_INPUT, _OF_WEIGHT = (
    Offer("library_channels_last", [library_gradient], _library_gradient_refusal, lambda *_: [None], kernel)
    for kernel in (library_gradient.OfInput, library_gradient.OfWeight)
)

OFFERS: dict[str, list[Offer]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _PLAIN),
    **{op.name: [_TRANSPOSED] for op in TRANSPOSED.values()},
    "fused_conv": _AS_PRODUCTS,
    "conv_batch_norm": [_implicit_gemm_offer("implicit_gemm", Conv.with_batch_norm, lambda *_: None)],
    "conv_backward_input": [*map(restated.as_forward, _AS_PRODUCTS), _OF_INPUT],
    "conv_backward_weight": [_OF_WEIGHT],
}
