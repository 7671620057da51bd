"""conv1d, conv2d and conv3d(input, weight, bias, stride, padding, dilation, groups), with tuples for the three."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune._private import aten
from amdtune.ops import switches
from amdtune.ops.base import Bound, Cases, Op, as_int, as_ints, spells, wide_dtype
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.conv_transpose import bind_transposed
from amdtune.ops.family import Kin, freed
from amdtune.ops.pieces import Piece, Share, longest
from amdtune.ops.spec import TensorSpec


def output_size(
    size: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    dims = zip(size, kernel, stride, padding, dilation, strict=True)
    return [(n + 2 * pad - spread * (taps - 1) - 1) // step + 1 for n, taps, step, pad, spread in dims]


def zero_pad(x: Tensor, padding: Sequence[int]) -> Tensor:
    return F.pad(x, [side for pad in reversed(padding) for side in (pad, pad)]) if any(padding) else x


def windows(
    padded: Tensor, kernel: Sequence[int], size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Each filter tap, with a view of the input pixels that it meets: one for each output pixel."""
    for tap in itertools.product(*map(range, kernel)):
        dims = zip(tap, dilation, size, stride, strict=True)
        spatial = (slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, n, step in dims)
        yield tap, padded[(slice(None), slice(None), *spatial)]


def hangs_in_channels_last(x: Tensor, groups: int) -> bool:
    """In torch 2.13, oneDNN never returns from some depthwise bf16 convolutions with filters of 15 taps or more."""
    return x.is_cpu and groups > 1 and x.element_size() == 2


def conv_kin(x: TensorSpec, out: TensorSpec, dims: int, *others: Any) -> Kin:
    """The pixels of both sides count: under a large filter, the result's grow much faster than the input's."""
    channels = x.ndim - dims - 1
    free = [dim for dim in range(x.ndim) if dim != channels]
    pixels = x.numel // x.shape[channels], out.numel // out.shape[channels]
    return Kin((freed(x, free), freed(out, free), *others), pixels)


class Conv(Op):
    autocast = "lower"
    fp32_rtol = 2e-5

    def __init__(self, dims: int) -> None:
        super().__init__(f"conv{dims}d", getattr(F, f"conv{dims}d"))
        self.starts_channels_last = dims > 1

    def reference(self, *args: Any) -> Tensor:
        """One GEMM a filter tap. A convolution in another dtype would send MIOpen on a search of minutes."""
        x, weight, bias, stride, padding, dilation, groups = args
        if x.ndim < weight.ndim:
            return self.reference(x[None], *args[1:])[0]
        wide = wide_dtype(x)
        size = output_size(x.shape[2:], weight.shape[2:], stride, padding, dilation)
        x = zero_pad(x, padding)
        out = x.new_zeros((x.shape[0], groups, weight.shape[0] // groups, math.prod(size)), dtype=wide)
        for tap, window in windows(x, weight.shape[2:], size, stride, dilation):
            window = window.to(wide, memory_format=torch.contiguous_format).reshape(*out.shape[:2], -1, out.shape[3])
            out += weight[(..., *tap)].to(wide).unflatten(0, (groups, -1)) @ window
        out = out.flatten(1, 2)
        return (out if bias is None else out.add_(bias[:, None])).unflatten(2, size)  # type: ignore[no-any-return]

    def piece(self, share: Share, *args: Any) -> Piece:
        """Some rows of the result, from the input's rows that they see. Zeros stand in for the padding."""
        x, weight, bias, stride, padding, dilation, groups = args
        size = self.result_shape(*args)[-len(stride) :]
        part = share(size[dim := longest(size)])
        first = part.start * stride[dim] - padding[dim]
        end = (part.stop - 1) * stride[dim] - padding[dim] + dilation[dim] * (weight.shape[dim] - 1) + 1
        if end > 0 and first < x.shape[dim]:
            rows = F.pad(x, [0, 0] * (-dim - 1) + [-first, end - x.shape[dim]])  # a negative padding crops
        else:
            rows = x.new_zeros([end - first if at == dim else n for at, n in enumerate(x.shape, -x.ndim)])
        padding = tuple(0 if at == dim else pad for at, pad in enumerate(padding, -len(padding)))
        return Piece(dim, part, (rows, weight, bias, stride, padding, dilation, groups))

    def obstacle(self, *specs: Any) -> str | None:
        weight, bias, stride, padding, dilation = specs[1:6]
        if min(padding) < 0 or min(*stride, *dilation) < 1 or (bias and bias.shape != weight.shape[:1]):
            return "the options or the bias do not fit"
        if min(self.result_shape(*specs)) < 1:
            return "the input is smaller than the filter"
        return super().obstacle(*specs)

    def kin(self, *specs: Any) -> Kin:
        shape = self.result_shape(*specs)
        return conv_kin(specs[0], TensorSpec.contiguous(shape, specs[0].dtype), len(specs[3]), *specs[1:])

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        x, weight, _, stride, padding, dilation, _ = specs
        dims = len(stride)
        size = output_size(x.shape[-dims:], weight.shape[2:], stride, padding, dilation)
        return (*x.shape[: -dims - 1], weight.shape[0], *size)

    def condition(self, *args: Any) -> None:
        args[1].mul_(args[1][0].numel() ** -0.5)

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return switches.of_convolution(device_type, dtype)

    def flows_channels_last(self, *args: Any) -> bool:
        """A convolution starts the flow. On a CPU, a 16-bit result could reach one that hangs on it."""
        x, weight = args[:2]
        if not x.is_cpu and switches.miopen_searches() and _private.miopen_keeps_channels_last(4):
            return False  # every later convolution would be a new problem, with a search of its own
        return x.ndim == weight.ndim > 3 and weight.shape[0] > 1 and not (x.is_cpu and x.element_size() == 2)

    def work(self, *specs: Any) -> int:
        return math.prod([*self.result_shape(*specs), *specs[1].shape[1:]])

    def awkward_cases(self, dtype: str) -> Cases:
        return (case for case in _awkward_cases(dtype) if CONVS[case[1].ndim - 2] is self)


def _awkward_cases(t: str) -> Cases:
    def conv(name: str, x: TensorSpec, weight: TensorSpec, *, bias: bool = True, **options: Any) -> tuple[Any, ...]:
        dims = x.ndim - 2
        geometry = (options.get(key, (n,) * dims) for key, n in [("stride", 1), ("padding", 0), ("dilation", 1)])
        biases = spec(t, weight.shape[0]) if bias else None
        return name, x, weight, biases, *geometry, x.shape[1] // weight.shape[1]

    image, filters, video = spec(t, 2, 32, 12, 16), spec(t, 48, 32, 3, 3), spec(t, 1, 16, 4, 7, 9)
    yield conv("same", image, filters, padding=(1, 1))
    yield conv("channels_last", in_channels_last(image), in_channels_last(filters), padding=(1, 1), bias=False)
    yield conv("mixed_layouts", in_channels_last(image), filters, padding=(1, 0))
    yield conv("odd", spec(t, 2, 5, 19, 17), spec(t, 7, 5, 3, 4), stride=(2, 1), padding=(2, 1), dilation=(1, 2))
    yield conv("grouped_view", spec(t, 1, 24, 9, 11, gap=5, skip=1), spec(t, 36, 8, 3, 3), padding=(1, 1))
    yield conv("pointwise", image, spec(t, 16, 32, 1, 1))
    yield conv("patches", spec(t, 2, 3, 32, 32), spec(t, 24, 3, 4, 4), stride=(4, 4))
    yield conv("depthwise", spec(t, 2, 12, 17, 15), spec(t, 24, 1, 7, 7), padding=(3, 3))
    yield conv("depthwise_last", in_channels_last(image), spec(t, 32, 1, 3, 3), stride=(2, 2), padding=(1, 1))
    yield conv("strided", spec(t, 2, 16, 101), spec(t, 20, 16, 5), stride=(2,), padding=(2,))
    yield conv("depthwise_runs", spec(t, 2, 3, 9, 24), spec(t, 6, 1, 3, 3), padding=(1, 1))
    yield conv("depthwise_sound", spec(t, 2, 6, 40), spec(t, 6, 1, 7), padding=(3,), bias=False)
    if t == "float32":  # on a CPU with fp16 instructions, stock never returns from it in 16 bits
        yield conv("long_depthwise", spec(t, 2, 6, 200), spec(t, 6, 1, 65), padding=(64,), bias=False)
    yield conv("causal", video, spec(t, 16, 16, 3, 3, 3), padding=(0, 1, 1))
    yield conv(
        "odd_last",
        in_channels_last(video),
        spec(t, 10, 8, 2, 3, 1),
        stride=(2, 1, 2),
        padding=(1, 1, 0),
        dilation=(2, 1, 1),
    )


CONVS = {dims: Conv(dims) for dims in (1, 2, 3)}


def _conv(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Bound:
    stride, dilation, obstacle = as_ints(stride, dims), as_ints(dilation, dims), None
    if padding == "valid":
        padding = 0
    elif padding == "same" and set(stride) == {1}:
        totals = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=False)]
        padding = [total // 2 for total in totals]
        obstacle = 'padding="same" is uneven here' if any(total % 2 for total in totals) else None
    return Bound(CONVS[dims], (input, weight, bias, stride, as_ints(padding, dims), dilation, as_int(groups)), obstacle)


for _dims, _op in CONVS.items():
    _packet = getattr(aten, _op.name)
    spells(_op.stock, _packet, _packet.padding)(partial(_conv, _dims))


@spells(torch.convolution, aten.convolution)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Bound:
    if input.ndim != weight.ndim or weight.ndim - 2 not in CONVS or (any(output_padding) and not transposed):
        raise TypeError("not a convolution in one to three dimensions")
    if transposed:
        return bind_transposed(weight.ndim - 2, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv(weight.ndim - 2, input, weight, bias, stride, padding, dilation, groups)
