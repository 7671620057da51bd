"""Which kernel serves which op."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import triton

from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.own_kernels import specs_of, supports_unless
from amdtune.backends.source_version import source_version
from amdtune.backends.triton import adapters, convolutions, restated
from amdtune.backends.triton.offer import Offer, reduced_fp32
from amdtune.kernels.chip import Chip
from amdtune.kernels.triton import (
    activation,
    attention,
    bilinear,
    block_scaled,
    channel_norm,
    channel_rms_norm,
    channelwise,
    gemm,
    grouped,
    norm_backward,
    normalize,
    resample,
    row_norm,
    running_statistics,
    token_norm,
    upsample,
)
from amdtune.kernels.triton.launch import Schedule
from amdtune.ops import Args, TensorSpec
from amdtune.ops.switches import SDP_KERNELS


def candidates(op: str, args: Args, chip: Chip) -> Iterator[Candidate]:
    specs = specs_of(args)
    for offer in _OFFERS.get(op, []):
        supports = supports_unless(offer.refusal, op, chip)
        version = f"{triton.__version__}+{source_version(*offer.sources)}"

        def build(schedule: Schedule | None, result: TensorSpec, *args: Any, offer: Offer = offer) -> Kernel:
            return offer.build(chip, schedule, result, *specs_of(args))

        raced: dict[Schedule | None, bool] = {None: True}  # a refusal is reported once, not for each schedule
        if supports(*args) is True:
            raced = dict.fromkeys(offer.schedules(chip, *specs), True)
            raced |= {each: False for each in offer.nearby(chip, *specs) if each not in raced}
        for schedule, is_raced in raced.items():
            name = f"{offer.name}_{schedule.name}" if schedule else offer.name
            compiles = chip.device.type == "cuda"
            yield Candidate("triton", name, version, partial(build, schedule), supports, compiles, raced=is_raced)


def _transposed(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape[::-1], spec.strides[::-1], spec.dtype, spec.offset)


def _matmul(a: TensorSpec, b: TensorSpec, bias: TensorSpec | None) -> gemm.Product:
    return gemm.Product.of(a, b, bias, reduced_fp32(a, "matmul"))


def _linear(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, function: Any = None) -> gemm.Product:
    return _matmul(x, _transposed(weight), bias)._replace(activation=function)


def _addmm(*specs: Any) -> gemm.Product:
    return adapters.with_scales(_matmul(*specs[:3]), beta=specs[3])


def _scaled(*specs: Any) -> gemm.Product:
    a, b, scale_a, scale_b, bias, _, _, fast_accum = specs
    return gemm.Product(a, b, bias, scales=(scale_a, scale_b), fast_accum=fast_accum)


def _product_offer(
    name: str, product: Callable[..., gemm.Product], schedules: Any, kernel: Any, nearby: Any = lambda *_: ()
) -> Offer:
    return Offer(
        name,
        [gemm],
        lambda *specs: product(*specs).refusal(),
        lambda chip, *specs: schedules(chip, product(*specs)),
        lambda chip, schedule, result, *specs: kernel(chip, schedule, result, product(*specs)),
        lambda chip, *specs: nearby(chip, product(*specs)),
    )


def _attention_refusal(*specs: Any) -> str | None:
    if not all(switch.read() for switch in SDP_KERNELS):
        return "`sdpa_kernel` has chosen among the kernels"
    return attention.Problem(*specs).refusal()


def _attention_offer(kernel: type[attention.Attention]) -> Offer:
    return Offer(
        "flash",
        [attention],
        _attention_refusal,
        lambda chip, *specs: attention.schedules(chip, attention.Problem(*specs)),
        lambda chip, schedule, result, *specs: kernel(
            chip, schedule, result, attention.Problem(*specs), reduced_fp32(specs[0], "matmul")
        ),
        lambda chip, *specs: attention.nearby_schedules(chip, attention.Problem(*specs)),
    )


def _activation_offer(function: Callable[..., activation.Function], kernel: Any = activation.Plain) -> Offer:
    return Offer(
        "pointwise",
        [activation],
        lambda x, *_: activation.plain_refusal(x),
        lambda chip, x, *_: activation.plain_schedules(chip, x),
        lambda chip, schedule, _, x, *options: kernel(chip, schedule, function(*options), x),
        lambda chip, x, *_: activation.all_schedules(chip, x.numel),
    )


def _gated_offer(function: activation.Function) -> Offer:
    return Offer(
        "gated",
        [activation],
        activation.gated_refusal,
        lambda chip, x: activation.all_schedules(chip, x.shape[-1] // 2),
        lambda chip, schedule, _, x: activation.Gated(chip, schedule, function, x),
    )


def _channel_norm_offer(name: str, kernel: Callable[..., Kernel], vectors: slice) -> Offer:
    """`vectors` are the arguments that the kernel reads for each channel."""
    return Offer(
        name,
        [channel_norm],
        lambda *specs: channel_norm.refusal(specs[0], *specs[vectors]),
        lambda chip, x, *_: channel_norm.schedules(chip, x),
        kernel,
        lambda chip, *_: channel_norm.nearby_schedules(chip),
    )


def _row_norm_offer(kernel: Callable[..., Kernel]) -> Offer:
    return Offer(
        "rows",
        [row_norm],
        lambda *specs: row_norm.refusal(*specs[:-1]),
        lambda chip, _, shape, *__: row_norm.schedules(chip, math.prod(shape)),
        kernel,
    )


_PRODUCTS: dict[str, Callable[..., gemm.Product]] = {"linear": _linear, "linear_activation": _linear, "matmul": _matmul}
_ATTENTION = _attention_offer(attention.Attention)
_OFFERS: dict[str, list[Offer]] = {
    **{
        op: [
            _product_offer("skinny", product, gemm.skinny_schedules, gemm.Skinny),
            _product_offer("tiled", product, gemm.tiled_schedules, gemm.Tiled, gemm.nearby_tiled_schedules),
        ]
        for op, product in _PRODUCTS.items()
    },
    "addmm": [_product_offer("tiled", _addmm, gemm.tiled_schedules, adapters.ScaledSum, gemm.nearby_tiled_schedules)],
    "grouped_mm": [
        Offer("grouped", [grouped], grouped.refusal, grouped.schedules, grouped.Grouped, grouped.nearby_schedules)
    ],
    "scaled_mm": [_product_offer("tiled", _scaled, gemm.tiled_schedules, gemm.Tiled, gemm.nearby_tiled_schedules)],
    "block_scaled_mm": [
        Offer(
            "blocks",
            [block_scaled],
            block_scaled.refusal,
            block_scaled.schedules,
            block_scaled.BlockScaled,
            block_scaled.nearby_schedules,
        )
    ],
    **convolutions.OFFERS,
    "scaled_dot_product_attention": [_ATTENTION],
    "attention_lower_right": [restated.with_a_mask(_ATTENTION)],
    "attention_training": [restated.in_training(_attention_offer(attention.AttentionInTraining))],
    "group_norm": [_channel_norm_offer("split", channel_norm.GroupNorm, slice(2, 4))],
    "group_norm_silu": [_channel_norm_offer("split", channel_norm.GroupNormSilu, slice(2, 4))],
    "channel_rms_norm_silu": [
        Offer(
            "pixels",
            [channel_rms_norm],
            channel_rms_norm.refusal,
            channel_rms_norm.schedules,
            channel_rms_norm.ChannelRmsNormSilu,
        )
    ],
    "instance_norm": [_channel_norm_offer("split", adapters.InstanceNorm, slice(1, 3))],
    "batch_norm": [_channel_norm_offer("channelwise", channel_norm.BatchNorm, slice(1, 5))],
    "batch_norm_training": [
        _channel_norm_offer("split", adapters.BatchNormTraining, slice(3, 5))._replace(
            sources=[channel_norm, running_statistics]
        )
    ],
    "layer_norm": [
        _row_norm_offer(row_norm.LayerNorm),
        _row_norm_offer(adapters.PermutedLayerNorm)._replace(
            name="permuted", sources=[row_norm, channelwise], refusal=token_norm.refusal
        ),
        Offer("tokens", [token_norm], token_norm.refusal, token_norm.schedules, token_norm.TokenNorm),
    ],
    "rms_norm": [_row_norm_offer(row_norm.RmsNorm)],
    **{
        f"{norm}_norm_backward": [
            Offer("sums", [norm_backward], kernel.refusal, kernel.schedules, kernel, kernel.nearby_schedules)
        ]
        for norm, kernel in norm_backward.KERNELS.items()
    },
    "normalize": [Offer("vectors", [normalize], normalize.refusal, normalize.schedules, normalize.Normalize)],
    "gelu": [_activation_offer(lambda approximate: "gelu_tanh" if approximate == "tanh" else "gelu")],
    "silu": [_activation_offer(lambda _: "silu")],
    "silu_": [_activation_offer(lambda: "silu", adapters.InPlace)],
    "silu_and_mul": [_gated_offer("silu")],
    "gelu_and_mul": [_gated_offer("gelu")],
    "gelu_tanh_and_mul": [_gated_offer("gelu_tanh")],
    "pad": [Offer("gather", [resample], lambda *_: None, lambda chip, *_: resample.schedules(chip), resample.pad)],
    "reflection_pad": [
        Offer("gather", [resample], lambda *_: None, lambda chip, *_: resample.schedules(chip), resample.reflect)
    ],
    "upsample_bilinear": [Offer("blend", [bilinear], bilinear.refusal, bilinear.schedules, bilinear.Bilinear)],
    "interpolate": [
        Offer("rows", [upsample], upsample.refusal, upsample.schedules, upsample.Upsample),
        Offer(
            "gather",
            [resample],
            lambda *_: None,
            lambda chip, *specs: resample.schedules(chip) if upsample.refusal(*specs) else [],
            resample.upsample,
            lambda chip, *_: resample.schedules(chip),
        ),
    ],
}
