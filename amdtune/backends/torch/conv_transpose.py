"""Transposed convolution as a plain one, as GEMMs, without MIOpen or cuDNN, in the other layout, and in fp32."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import own_kernels
from amdtune.backends.subpixel import Subpixel, why_not_subpixel
from amdtune.backends.torch.conv import Conv, run_with_library, why_columns_are_large
from amdtune.backends.torch.dnn import why_it_may_crash, why_one_layout
from amdtune.backends.torch.routes import WORKSPACE_BYTES, route, why_not_upcast
from amdtune.ops.conv import hangs_in_channels_last
from amdtune.ops.conv_transpose import TRANSPOSED, Transposed

_MOST_TAPS = 64


def _route(why_not: Callable[[Transposed], str | None], new_problem: bool = False) -> Callable[..., None]:
    def supports(*args: Any) -> bool | str:
        conv = Transposed(*args)
        if conv.x.numel() * math.prod(conv.weight.shape[1:]) < own_kernels.LEAST_MULTIPLY_ADDS:
            return "the convolution is too small to gain"
        if any(each is not None and each.dtype != conv.x.dtype for each in conv[1:3]):
            return "the operands differ in dtype"
        return (new_problem and why_it_may_crash(conv.weight, conv.padding, conv.dilation)) or why_not(conv) or True

    def add(fn: Callable[[Transposed], Tensor]) -> None:
        ops = (op.name for op in TRANSPOSED.values())
        route(*ops, supports=supports, name=fn.__name__, new_problem=new_problem)(lambda *args: fn(Transposed(*args)))

    return add


def _in_atens_order(conv: Transposed) -> tuple[Any, ...]:
    return *conv[:5], conv.dilation, True, conv.output_padding, conv.groups


def _why_large_in_fp32(conv: Transposed) -> str | None:
    elements = conv.x.numel() + len(conv.x) * conv.filters * math.prod(conv.out_size)
    return (
        "it would take too much memory in fp32"
        if conv.x.element_size() < 4 and elements > WORKSPACE_BYTES // 4
        else None
    )


def _why_not_forward(conv: Transposed) -> str | None:
    plain = Subpixel(conv)
    return why_not_subpixel(conv) or why_it_may_crash(conv.x.new_empty(()).expand(plain.shape), *plain.geometry[1:3])


@_route(_why_not_forward, new_problem=True)
def as_forward(conv: Transposed) -> Tensor:
    """Libraries run a transposed convolution with their kernels for the backward pass, which are often worse."""
    return Subpixel(conv).run(lambda *args: Conv(*args).run(), *conv)


@_route(lambda conv: "the filter is large" if math.prod(conv.kernel) > _MOST_TAPS else _why_large_in_fp32(conv))
def gemm(conv: Transposed) -> Tensor:
    return conv.by_taps(torch.promote_types(conv.x.dtype, torch.float32), conv.x.dtype).to(conv.x.dtype)


def _why_not_bypass(conv: Transposed) -> str | None:
    if not (conv.x.is_cuda and torch.backends.cudnn.enabled):
        return "stock does not use MIOpen or cuDNN here"
    return why_columns_are_large(conv.x, conv.weight[0].nbytes * math.prod(conv.x.shape[2:]))


@_route(_why_not_bypass)
def without_dnn(conv: Transposed) -> Tensor:
    return run_with_library(False, *_in_atens_order(conv))


def _why_not_channels_last(conv: Transposed) -> str | None:
    if conv.x.ndim == 3 or conv.x.stride(1) == 1 or hangs_in_channels_last(conv.x, conv.groups):
        return "it is 1-D or channels-last already, or oneDNN could hang on it"
    return why_one_layout(conv.x.device, conv.x.ndim)


@_route(_why_not_channels_last, new_problem=True)
def channels_last(conv: Transposed) -> Tensor:
    x = conv.x.movedim(1, -1).contiguous().movedim(-1, 1)
    return torch.convolution(*_in_atens_order(conv._replace(x=x)))


@_route(lambda conv: why_not_upcast(*conv[:3]) or _why_large_in_fp32(conv), new_problem=True)
def upcast(conv: Transposed) -> Tensor:
    operands = (None if each is None else each.float() for each in conv[:3])
    return torch.convolution(*operands, *_in_atens_order(conv)[3:]).to(conv.x.dtype)  # type: ignore[arg-type]
