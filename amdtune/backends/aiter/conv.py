"""aiter's Triton convolutions: direct, and by Winograd's F(4x4, 3x3)."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter.adapters import Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip, cdiv
from amdtune.ops import OPS, Args, TensorSpec

SERVES = ("conv2d",)
_MODULE = "ops.triton.conv.conv2d"
_WINOGRAD_RTOL = {"float16": 0.03, "bfloat16": 0.25}  # it rounds its transformed operands to 16 bits
_WINOGRAD_POINTS = (0, 1, -1, 2, -2)


@functools.cache
def _filter_transform(device: torch.device) -> Tensor:
    """It evaluates a filter's row at each point and at infinity, over the point's Lagrange denominator."""
    rows = [
        [point**power / each for power in range(3)]
        for point, each in zip(_WINOGRAD_POINTS, (4, -6, -6, 24, 24), strict=True)
    ]
    transform = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float32, device="cpu")
    return torch.kron(transform, transform).to(device)


def _winograd_filters(weight: Tensor, block: int) -> tuple[Tensor, int]:
    """aiter's own function copies from the host in each call, which waits, and which a graph cannot hold."""
    filters = (_filter_transform(weight.device) @ weight.float().reshape(-1, 9).t()).view(-1, *weight.shape[:2])
    filters = F.pad(filters.to(weight.dtype), (0, -weight.shape[1] % block))
    return filters, filters.shape[-1]


def _packing_anew(function: Function) -> Callable[..., Tensor]:
    """A copy of the function, without aiter's cache of packed weights. That goes by address and keeps its tensors
    alive, so it would serve a stale weight after a LoRA merge, and hold the memory of an offloaded one."""
    original: Any = function.load()
    prepack = "aiter.ops.triton.conv._prepack"
    packers = {
        "get_or_make_weight_pack": Function(prepack, "prepack_oihw_to_kmajor", ()).load(),
        "get_or_make_weight_pack_3x3": Function(prepack, "prepack_oihw_to_3x3", ()).load(),
        "get_or_make_winograd_filter_f4x3": _winograd_filters,
    }
    if unknown := {name for name in original.__code__.co_names if name.startswith("get_or_make")} - set(packers):
        raise RuntimeError(f"this release keeps packed weights in {min(unknown)}")
    return types.FunctionType(original.__code__, original.__globals__ | packers, argdefs=original.__defaults__)


def _is_channels_last(x: TensorSpec) -> bool:
    return x.ndim == 4 and x.strides[1] == 1 and x.shape[1] > 1


def _convolution(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    convolve, last = _packing_anew(function), _is_channels_last(specs[0])
    layout = torch.channels_last if last else torch.contiguous_format  # its kernels read no strides
    options = {"layout": "nhwc" if last else "nchw"} if "layout" in function.parameters else {}
    return lambda x, *others: convolve(x.contiguous(memory_format=layout), *others[:5], **options)


def _why_not(_: Chip, x: TensorSpec, weight: TensorSpec, *others: Any) -> str | None:
    if x.ndim != 4 or others[-1] != 1:
        return "it needs a batch dimension, and takes no groups"
    if x.numel // x.shape[1] * cdiv(x.shape[1], 64) * 64 >= 2**30:
        return "the padded input is too large for 32-bit offsets"
    return operands.why_not_alike(x, weight, *filter(None, others[:1])) or operands.why_not_half(x)


def _why_not_winograd(chip: Chip, *specs: Any) -> str | None:
    x, weight, _, stride, _, dilation, _ = specs
    if reason := _why_not(chip, *specs):
        return reason
    if (weight.shape[2:], stride, dilation) != ((3, 3), (1, 1), (1, 1)) or x.shape[1] < 4:
        return "it needs a dense 3x3 filter, no stride and at least 4 channels"
    batch, filters, height, width = OPS["conv2d"].result_shape(*specs)
    transformed = 36 * batch * cdiv(height, 4) * cdiv(width, 4) * max(filters, x.shape[1] + 63)
    return "its workspace is too large for 32-bit offsets" if transformed >= 2**29 else None


def _direct(x: TensorSpec, weight: TensorSpec, *others: Any) -> str:
    """aiter's own choice would take Winograd's for wide layers, whatever the tolerance."""
    if weight.shape[2:] == (3, 3):
        return "conv2d_nhwc_3x3" if _is_channels_last(x) else "conv2d_nchw_cblocked"
    return "conv2d_1x1" if weight.shape[2:] == others[3] == (1, 1) else "conv2d_general"


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    chips = (chip.arch,) if release.ships_config("CONV-GENERAL", chip.arch) else ()  # it takes no schedule of ours
    yield Adapter(op, "triton", [f"{_MODULE}:{_direct(*specs)}"], _why_not, _convolution, chips)
    winograd, rtol = [f"{_MODULE}:conv2d_winograd_f4x3"], _WINOGRAD_RTOL.get(specs[0].dtype, 0.0)
    yield Adapter(op, "triton_winograd", winograd, _why_not_winograd, _convolution, chips, rough_rtol=rtol)
