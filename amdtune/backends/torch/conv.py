"""Convolution in the other layout, without MIOpen or cuDNN, as a GEMM, in fewer dimensions, and in fp32."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune.backends.candidate import Supports
from amdtune.backends.torch.dnn import why_it_may_crash, why_one_layout
from amdtune.backends.torch.routes import WORKSPACE_BYTES, blocks, route, why_not_upcast
from amdtune.ops.conv import hangs_in_channels_last, output_size, zero_pad

CONVS = ("conv1d", "conv2d", "conv3d")
_MIN_WORK = 2**15  # multiply-adds


def run_with_library(enabled: bool, *args: Any) -> Tensor:
    """`torch.convolution` as under this value of `cudnn.enabled`, but for this call alone."""
    deterministic = _private.deterministic() or _private.cudnn_deterministic()
    benchmark = tf32 = False
    out: Tensor = _private.convolution(*args, benchmark, deterministic, enabled, tf32)
    return out


def why_columns_are_large(x: Tensor, column_bytes: int) -> str | None:
    """Not by free memory, or a later process with more of it would find the race unfinished, and run it again."""
    limit = max(WORKSPACE_BYTES, torch.cuda.get_device_properties(x.device).total_memory // 16)
    return "the unfolded input would take too much memory" if column_bytes > limit else None


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def kernel(self) -> torch.Size:
        return self.weight.shape[2:]

    @property
    def out_size(self) -> list[int]:
        return output_size(self.x.shape[2:], self.kernel, self.stride, self.padding, self.dilation)

    @property
    def column_bytes(self) -> int:
        """The size of one image, unfolded into a matrix with a column for each output position."""
        return math.prod([self.x.shape[1], *self.kernel, *self.out_size, self.x.element_size()])

    def run(self) -> Tensor:
        return torch.convolution(*self[:6], False, (0,) * len(self.stride), self.groups)

    def run_with_library(self, enabled: bool) -> Tensor:
        return run_with_library(enabled, *self[:6], False, (0,) * len(self.stride), self.groups)

    def part(self, images: slice, *outputs: slice) -> "Conv":
        """The convolution that gives just these outputs."""
        x = self.x[images]
        pads: list[int] = []
        for dim, wanted in enumerate(outputs):
            reach = self.dilation[dim] * (self.kernel[dim] - 1) + 1
            start = wanted.start * self.stride[dim] - self.padding[dim]
            length = (wanted.stop - wanted.start - 1) * self.stride[dim] + reach
            x = x[(slice(None),) * (2 + dim) + (slice(max(start, 0), max(start + length, 0)),)]
            before = min(max(-start, 0), length)
            pads = [before, length - before - x.shape[2 + dim], *pads]
        return self._replace(x=F.pad(x, pads) if any(pads) else x, padding=(0,) * len(outputs))

    def in_parts(self, run: Callable[["Conv"], Tensor], positions: int) -> Tensor:
        """`run` on at most this many output positions at a time."""
        batch, size = len(self.x), self.out_size
        if batch * math.prod(size) <= positions:
            return run(self).to(self.x.dtype)
        layout = _channels_last_format(self.x) if _is_channels_last(self.x) else torch.contiguous_format
        shape = batch, len(self.weight), *size
        out = torch.empty(shape, dtype=self.x.dtype, device=self.x.device, memory_format=layout)
        for images, *outputs in blocks([batch, *size], positions):
            out[(images, slice(None), *outputs)] = run(self.part(images, *outputs))
        return out


def conv_supports(may_gain: Callable[[Conv], bool | str]) -> Supports:
    def supports(*args: Any) -> bool | str:
        conv = Conv(*args)
        if conv.x.ndim != conv.weight.ndim:
            return "the input has no batch dimension"
        work = conv.x.shape[0] * conv.weight.numel() * math.prod(conv.out_size)
        return may_gain(conv) if work >= _MIN_WORK else "the convolution is too small to gain"

    return supports


def conv_route(
    *ops: str, supports: Callable[[Conv], bool | str], new_problem: bool = False
) -> Callable[[Callable[[Conv], Tensor]], None]:
    def safely(conv: Conv) -> bool | str:
        return (new_problem and why_it_may_crash(conv.weight, conv.padding, conv.dilation)) or supports(conv)

    def add(fn: Callable[[Conv], Tensor]) -> None:
        adding = route(*ops, supports=conv_supports(safely), name=fn.__name__, new_problem=new_problem)
        adding(lambda *args: fn(Conv(*args)))

    return add


def _channels_last_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim > 3 and x.is_contiguous(memory_format=_channels_last_format(x)) and not x.is_contiguous()


def _channels_last_may_gain(conv: Conv) -> bool | str:
    if hangs_in_channels_last(conv.x, conv.groups):
        return "oneDNN can hang on a grouped 16-bit convolution in channels-last"
    return (
        why_one_layout(conv.x.device, conv.x.ndim)
        or not _is_channels_last(conv.x)
        or "the input is channels-last already"
    )


@conv_route(*CONVS, supports=_channels_last_may_gain, new_problem=True)
def channels_last(conv: Conv) -> Tensor:
    flat = conv.x.ndim == 3
    if flat:  # torch knows no channels-last in one dimension
        geometry = (1, *conv.stride), (0, *conv.padding), (1, *conv.dilation)
        conv = Conv(conv.x.unsqueeze(2), conv.weight.unsqueeze(2), conv.bias, *geometry, conv.groups)
    out = conv._replace(x=conv.x.contiguous(memory_format=_channels_last_format(conv.x))).run()
    return out.squeeze(2) if flat else out


def _has_channels_last_operand(conv: Conv) -> bool | str:
    if not (_is_channels_last(conv.x) or _is_channels_last(conv.weight)):
        return "no operand is channels-last"
    return why_one_layout(conv.x.device, conv.x.ndim) or True


@conv_route("conv2d", "conv3d", supports=_has_channels_last_operand, new_problem=True)
def channels_first(conv: Conv) -> Tensor:
    weight = conv.weight.clone(memory_format=torch.contiguous_format)  # `contiguous` keeps a 1x1 filter's strides
    return conv._replace(x=conv.x.contiguous(), weight=weight).run()


def _bypass_may_gain(conv: Conv) -> bool | str:
    if not (conv.x.is_cuda and torch.backends.cudnn.enabled):
        return "stock does not use MIOpen or cuDNN here"
    if conv.groups == conv.x.shape[1]:  # torch has direct depthwise kernels
        return True
    return why_columns_are_large(conv.x, conv.column_bytes) or True


@conv_route(*CONVS, supports=_bypass_may_gain)
def without_dnn(conv: Conv) -> Tensor:
    """Torch's own kernels."""
    return conv.run_with_library(False)


def _unfold_and_multiply(conv: Conv) -> Tensor:
    dims, windows = len(conv.stride), zero_pad(conv.x, conv.padding)
    for dim, (taps, step, gap) in enumerate(zip(conv.kernel, conv.stride, conv.dilation, strict=True)):
        windows = windows.unfold(2 + dim, gap * (taps - 1) + 1, step)[..., ::gap]
    windows = windows.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims))  # [N, C, *taps, *size]
    filters = conv.weight.flatten(1).expand(len(conv.x), -1, -1)
    columns = windows.reshape(len(conv.x), filters.shape[2], -1)
    out = filters @ columns if conv.bias is None else torch.baddbmm(conv.bias[:, None], filters, columns)
    return out.view(*out.shape[:2], *conv.out_size)


@conv_route(*CONVS, supports=lambda conv: conv.groups == 1 or "it has groups")
def gemm(conv: Conv) -> Tensor:
    column_bytes = conv.weight.nbytes // len(conv.weight)
    return conv.in_parts(_unfold_and_multiply, WORKSPACE_BYTES // column_bytes)


@conv_route(*CONVS, supports=lambda conv: why_not_upcast(*conv[:3]) or True, new_problem=True)
def upcast(conv: Conv) -> Tensor:
    """In fp32, for libraries that are fast only there."""
    weight, bias = conv.weight.float(), None if conv.bias is None else conv.bias.float()
    position_bytes = 4 * (conv.x.shape[1] * math.prod(conv.stride) + len(weight))
    positions = WORKSPACE_BYTES // 4 // position_bytes  # the rest is for the parts' borders, and for the library
    return conv.in_parts(lambda part: Conv(part.x.float(), weight, bias, *part[3:]).run(), positions)


@conv_route("conv3d", supports=lambda conv: True, new_problem=True)
def as_conv2d(conv: Conv) -> Tensor:
    """Frames become the batch, and the filter's depth joins its channels: one conv2d, rounded once."""
    x, depth = zero_pad(conv.x, (conv.padding[0], 0, 0)), conv.kernel[0]
    reach = conv.dilation[0] * (depth - 1) + 1
    frames = x.unfold(2, reach, conv.stride[0])[..., :: conv.dilation[0]].permute(0, 2, 1, 5, 3, 4)  # N T C D H W
    weight, plane = conv.weight.flatten(1, 2), (conv.stride[1:], conv.padding[1:], conv.dilation[1:])
    out = x.new_empty((x.shape[0], weight.shape[0], *conv.out_size))
    at_once = max(1, WORKSPACE_BYTES // (frames[:, 0].numel() * x.element_size()))
    for source, target in zip(frames.split(at_once, 1), out.split(at_once, 2), strict=True):
        images = source.reshape(-1, x.shape[1] * depth, *x.shape[3:])
        result = F.conv2d(images, weight, conv.bias, *plane, conv.groups)
        target.copy_(result.unflatten(0, source.shape[:2]).transpose(1, 2))
    return out
