"""A convolution with its neighbours: nearest upsampling, then padding, the convolution itself, and a residual add.

fused_conv(input, weight, bias, stride, padding, dilation, groups, padding_after, padding_mode, upsample, residual)

The first seven are a convolution's, but `padding` only goes before each dimension. The mode is "zeros" or "replicate".
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.ops.base import Args, Bound, Cases, Op, broadcasts_to, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.conv import CONVS, Conv, conv_kin, output_size
from amdtune.ops.family import Kin, freed
from amdtune.ops.pieces import Piece, Share, cut, longest
from amdtune.ops.spec import TensorSpec

PADDING_MODES = ("zeros", "replicate")
FACTORS = (1, 2, 4, 8)  # for these, every rounding rule of "nearest" picks the same pixel


def padded_size(size: Sequence[int], before: Sequence[int], after: Sequence[int], factors: Sequence[int]) -> list[int]:
    return [n * factor + first + last for n, first, last, factor in zip(size, before, after, factors, strict=True)]


def with_free_residual(*specs: Any) -> Args:
    """It is the last argument, and only its channels are fixed."""
    x, *others, residual = specs
    pixels = [dim for dim in range(residual.ndim) if residual.ndim - dim != x.ndim - 1] if residual else []
    return x, *others, freed(residual, pixels)


def _as_plain(*args: Any) -> Args:
    """The arguments of the convolution alone, with all that comes before it done."""
    x, weight, bias, stride, before, dilation, groups, after, mode, factors, _ = args
    if max(factors) > 1:
        x = F.interpolate(x, scale_factor=tuple(map(float, factors)))
    if before != after or (mode != "zeros" and any(before)):
        sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
        x, before = F.pad(x, sides, "constant" if mode == "zeros" else mode), (0,) * len(before)
    return x, weight, bias, stride, before, dilation, groups


def fused_conv(*args: Any) -> Tensor:
    out, residual = CONVS[len(args[3])].stock(*_as_plain(*args)), args[-1]
    return out if residual is None else out.add_(residual)


class FusedConv(Conv):
    def __init__(self) -> None:
        Op.__init__(self, "fused_conv", fused_conv)

    def reference(self, *args: Any) -> Tensor:
        out = CONVS[len(args[3])].reference(*_as_plain(*args))
        return out if args[-1] is None else out + args[-1]

    def piece(self, share: Share, *args: Any) -> Piece:
        """Some rows of the result. Along that dimension, the piece's input is upsampled and padded already."""
        x, weight, bias, stride, before, dilation, groups, after, mode, factors, residual = args
        size = self.result_shape(*args)[2:]
        part = share(size[dim := longest(size)])
        end = (part.stop - 1) * stride[dim] + dilation[dim] * (weight.shape[dim] - 1) + 1
        sources = (torch.arange(part.start * stride[dim], end, device=x.device) - before[dim]) // factors[dim]
        rows = x.index_select(dim, nearest := sources.clamp(0, x.shape[dim] - 1))
        if mode == "zeros":
            rows.masked_fill_((nearest != sources).view(-1, *[1] * (-dim - 1)), 0)
        before, after, factors = (
            tuple(done if at == dim else n for at, n in enumerate(values, -len(values)))
            for values, done in [(before, 0), (after, 0), (factors, 1)]
        )
        others = weight, bias, stride, before, dilation, groups, after, mode, factors, cut(residual, dim, part)
        return Piece(dim, part, (rows, *others))

    def obstacle(self, *specs: Any) -> str | None:
        x, weight, *_, after, mode, factors, residual = specs
        if x.ndim != weight.ndim or min(after) < 0 or mode not in PADDING_MODES or not set(factors) <= set(FACTORS):
            return "there is no batch dimension, or the padding or the upsampling does not fit"
        if not broadcasts_to(residual, self.result_shape(*specs)) or (residual and residual.dtype != x.dtype):
            return "the residual does not fit"
        return super().obstacle(*specs)

    def kin(self, *specs: Any) -> Kin:
        x, *others = with_free_residual(*specs)
        return conv_kin(x, TensorSpec.contiguous(self.result_shape(*specs), x.dtype), x.ndim - 2, *others)

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        x, weight, _, stride, before, dilation, _, after, _, factors, _ = specs
        size = padded_size(x.shape[2:], before, after, factors)
        return x.shape[0], weight.shape[0], *output_size(size, weight.shape[2:], stride, [0] * len(size), dilation)

    def awkward_cases(self, t: str) -> Cases:
        def case(name: str, x: TensorSpec, weight: TensorSpec, *pads: tuple[int, ...], **given: Any) -> tuple[Any, ...]:
            stride, dilation, factors = (given.get(key, (1,) * (x.ndim - 2)) for key in ("stride", "dilation", "up"))
            plain = x, weight, spec(t, weight.shape[0]), stride, pads[0], dilation, x.shape[1] // weight.shape[1]
            return name, *plain, pads[-1], given.get("mode", "zeros"), factors, given.get("residual")

        image, filters, out = spec(t, 2, 16, 5, 7), spec(t, 24, 16, 3, 3), spec(t, 2, 24, 5, 7)
        video, cubes = in_channels_last(spec(t, 1, 16, 2, 3, 4)), spec(t, 8, 16, 3, 3, 3)
        yield case("residual", image, filters, (1, 1), residual=out)
        yield case("other_layout", in_channels_last(image), filters, (1, 1), residual=out)
        yield case("per_channel", image, filters, (0, 0), (1, 1), stride=(2, 2), residual=spec(t, 2, 24, 1, 1))
        yield case("causal", video, cubes, (2, 1, 1), (0, 1, 1), residual=in_channels_last(spec(t, 1, 8, 2, 3, 4)))
        yield case("causal_upsampled", video, cubes, (1, 1, 1), (0, 1, 1), mode="replicate", up=(2, 1, 1))
        yield case("upsampled_groups", spec(t, 2, 4, 3, 4), spec(t, 6, 2, 3, 5), (1, 3), (2, 0), up=(2, 4))
        yield case(
            "few_filters", spec(t, 2, 64, 2, 3, 4), spec(t, 3, 64, 2, 3, 3), (1, 1, 2), (0, 1, 0), mode="replicate"
        )
        yield case(
            "few_filters_last", in_channels_last(spec(t, 1, 64, 5, 7)), spec(t, 2, 64, 3, 2), (1, 2), dilation=(1, 2)
        )
        yield case("sound", spec(t, 2, 3, 41, skip=1), spec(t, 5, 3, 3), (7,), (2,), mode="replicate", dilation=(3,))


FUSED_CONV = FusedConv()
spells(fused_conv)(lambda *args: Bound(FUSED_CONV, args))
