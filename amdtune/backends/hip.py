"""Our HIP C++ kernels. Each block size or tile of a kernel is a candidate."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.own_kernels import specs_of, supports_unless
from amdtune.backends.source_version import source_version
from amdtune.kernels.chip import Chip, chip_of
from amdtune.kernels.hip import attention, channels_last_norm, conv, plans, resample, runtime
from amdtune.ops import OPS, Args, TensorSpec

_Build = Callable[..., Kernel]  # of (result, *specs)


class _Offer(NamedTuple):
    """A kernel for an op. Its functions take the specs of a call's arguments."""

    source: ModuleType
    refusal: Callable[..., str | None]
    builds: Callable[..., dict[str, _Build]]  # of (chip, *specs), by the names of the candidates


def _in_blocks(refusal: Callable[..., str | None], kernel: Callable[..., Kernel]) -> _Offer:
    def build(chip: Chip, threads: int, _: TensorSpec, *specs: Any) -> Kernel:
        return kernel(chip, threads, *specs)

    return _Offer(
        plans, refusal, lambda chip, *_: {f"block{n}": partial(build, chip, n) for n in plans.BLOCK_SIZES[chip.family]}
    )


def _in_tiles(chip: Chip, *specs: Any) -> dict[str, _Build]:
    return {f"implicit_gemm_{tile.name}": partial(conv.ImplicitGemm, chip, tile) for tile in conv.tiles(chip, *specs)}


def _single(source: ModuleType, refusal: Callable[..., str | None], name: str, kernel: _Build) -> _Offer:
    return _Offer(source, refusal, lambda chip, *_: {name: partial(kernel, chip)})


def _gather(op: str, kernel: _Build) -> _Offer:
    return _single(resample, lambda *specs: resample.refusal(OPS[op].result_shape(*specs)), "gather", kernel)


OFFERS: dict[str, list[_Offer]] = {
    **{f"conv{dims}d": [_Offer(conv, conv.refusal, _in_tiles)] for dims in (1, 2, 3)},
    "group_norm": [
        _in_blocks(plans.group_norm_refusal, plans.GroupNorm),
        _single(channels_last_norm, channels_last_norm.refusal, "channels_last", channels_last_norm.GroupNorm),
    ],
    "scaled_dot_product_attention": [_single(attention, attention.refusal, "in_chunks", attention.InChunks)],
    "rms_norm": [_in_blocks(lambda x, shape, weight, _: plans.rows_refusal(x, len(shape), weight), plans.RmsNorm)],
    **{
        op: [_in_blocks(plans.rows_refusal, partial(plans.Gated, op))]
        for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
    },
    "pad": [_gather("pad", resample.pad)],
    "interpolate": [_gather("interpolate", resample.upsample)],
}


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    try:
        runtime.compiler()
    except OSError as error:
        return f"its run-time compiler is missing: {error}"
    return None


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    return candidates_on(chip_of(args[0].device), op, args, runtime.compiler().version)


def candidates_on(chip: Chip, op: str, args: Args, compiler: str) -> Iterator[Candidate]:
    for offer in OFFERS.get(op, []):
        supports, version = supports_unless(offer.refusal, op, chip), f"{compiler}+{source_version(offer.source)}"
        for name, build in offer.builds(chip, *specs_of(args)).items():
            yield Candidate("hip", name, version, partial(_from_specs, build), supports, compiles=True)


def _from_specs(build: _Build, result: TensorSpec, *args: Any) -> Kernel:
    return build(result, *specs_of(args))
