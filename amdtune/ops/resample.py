"""Ops on images and videos that only move or blend elements.

pad(input, pad, mode, value), in the modes "constant" and "replicate"
reflection_pad(input, pad), of sounds too
interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias), to the nearest pixel
upsample_bilinear(input, size, align_corners, scale_h, scale_w), to any size
"""

import math
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune._private import aten
from amdtune.ops.base import Bound, Cases, ImageOp, as_float, as_ints, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.family import Kin, freed, with_free_pixels
from amdtune.ops.pieces import Piece, Share, along

_EXACT_FACTORS = (1, 2, 4, 8)  # for these, every rounding rule of "nearest" picks the same pixel


class Resample(ImageOp):
    autocast = "varies"

    def piece(self, share: Share, *args: Any) -> Piece:
        return along(1 - args[0].ndim, share, *args)


class Pad(Resample):
    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        x, pad = specs[:2]
        added = [before + after for before, after in zip(pad[::2], pad[1::2], strict=True)]
        return tuple(n + (added[-dim - 1] if -dim <= len(added) else 0) for dim, n in enumerate(x.shape, -x.ndim))

    def awkward_cases(self, t: str) -> Cases:
        video = spec(t, 1, 6, 3, 10, 11, gap=1)
        yield "replicate", video, (1, 2, 1, 0, 2, 0), "replicate", None
        yield "replicate_last", in_channels_last(spec(t, 2, 40, 9, 13)), (1, 1, 3, 1), "replicate", None
        yield "constant", in_channels_last(video), (1, 1, 0, 2), "constant", 1.5


class Interpolate(Resample):
    def kin(self, *specs: Any) -> Kin:
        x, size = specs[:2]
        return with_free_pixels(x, tuple(after // before for after, before in zip(size, x.shape[2:], strict=True)))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:2], *specs[1])

    def awkward_cases(self, t: str) -> Cases:
        yield "video", spec(t, 1, 6, 3, 10, 11, gap=1), (3, 20, 44), None, "nearest", None, None, False
        yield "channels_last", in_channels_last(spec(t, 2, 40, 9, 13)), (18, 26), None, "nearest", None, None, False


class ReflectionPad(Pad):
    def obstacle(self, *specs: Any) -> str | None:
        x, pad = specs
        fits = len(pad) == 2 * x.ndim - 4 and all(0 <= side < x.shape[-1 - at // 2] for at, side in enumerate(pad))
        return super().obstacle(*specs) if fits else "there is no batch dimension, or the padding does not fit"

    def awkward_cases(self, t: str) -> Cases:
        yield "sound", spec(t, 2, 3, 101, skip=1), (7, 0)
        yield "channels_last", in_channels_last(spec(t, 2, 40, 5, 6)), (1, 5, 3, 1)
        yield "video", spec(t, 1, 6, 3, 10, 11, gap=1), (1, 2, 0, 1, 2, 2)


def mirror_borders(padded: Tensor, pad: tuple[int, ...]) -> Tensor:
    """Fills them in, around an inside that is in place."""
    for at, side in enumerate(pad):
        dim = -1 - at // 2
        start = (padded.shape[dim] - side) * (at % 2)
        if side:
            source = padded.narrow(dim, start - side - 1 if at % 2 else side + 1, side)
            padded.narrow(dim, start, side).copy_(source.flip(dim))
    return padded


class Bilinear(Resample):
    def obstacle(self, *specs: Any) -> str | None:
        x, size, _, *scales = specs
        if x.ndim != 4 or len(size) != 2 or min(size) < 1:
            return "the sizes do not fit"
        if any(scale and before == after for scale, before, after in zip(scales, x.shape[2:], size, strict=True)):
            return "a side keeps its size under a scale, which torch's kernels treat differently"
        return super().obstacle(*specs)

    def kin(self, *specs: Any) -> Kin:
        x, size, align_corners = specs[:3]
        fixed = freed(x, [0, 2, 3]), align_corners, any(specs[3:]), tuple(n == 1 for n in size)
        return Kin(fixed, (x.numel // x.shape[1], x.shape[0] * math.prod(size)))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:2], *specs[1])

    def awkward_cases(self, t: str) -> Cases:
        yield "doubled", spec(t, 2, 6, 8, 16, gap=1, skip=1), (16, 32), False, None, None
        yield "doubled_runs", spec(t, 2, 6, 5, 24), (10, 48), True, None, None
        yield "corners", in_channels_last(spec(t, 1, 40, 5, 7)), (13, 4), True, None, None
        yield "doubled_corners", in_channels_last(spec(t, 2, 5, 3, 7)), (6, 14), True, None, None
        yield "scaled", spec(t, 1, 3, 11, 10), (18, 7), False, 1.7, 0.75


def source_steps(*args: Any) -> list[float]:
    """Of a bilinear interpolation: how far apart two output pixels are in the input, down and across."""
    x, size, align_corners, *scales = args
    dims = list(zip(x.shape[2:], size, scales, strict=True))
    if align_corners:
        return [(before - 1) / (after - 1) if after > 1 else 0.0 for before, after, _ in dims]
    return [1 / scale if scale else before / after for before, after, scale in dims]


REFLECTION_PAD = ReflectionPad("reflection_pad", partial(F.pad, mode="reflect"))
BILINEAR = Bilinear("upsample_bilinear", _private.upsample_bilinear)
PAD = Pad("pad", F.pad)
INTERPOLATE = Interpolate("interpolate", F.interpolate)


@spells(F.pad, aten.pad)
def _pad(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Bound:
    pad = as_ints(pad)
    if mode == "reflect" and not value and input.ndim in (3, 4, 5):
        return Bound(REFLECTION_PAD, (input, pad))
    spatial = input.ndim in (4, 5) and len(pad) in range(2, 2 * input.ndim - 3, 2) and min(pad) >= 0
    if not (spatial and input.is_floating_point() and mode in ("constant", "replicate")):
        raise TypeError("not the padding of an image")
    return Bound(PAD, (input, pad, mode, (value and as_float(value)) or None))


def _reflection_pad(dims: int, input: Tensor, padding: Any) -> Bound:
    if len(padding) != 2 * dims:
        raise TypeError("not this operator's padding")
    return _pad(input, padding, "reflect")


spells(aten.replication_pad2d, aten.replication_pad3d)(partial(_pad, mode="replicate"))
for _dims in (1, 2, 3):
    spells(getattr(aten, f"reflection_pad{_dims}d"))(partial(_reflection_pad, _dims))
spells(aten.constant_pad_nd)(lambda input, pad, value=0: _pad(input, pad, "constant", value))


@spells(F.interpolate)
def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Bound:
    if mode == "bilinear" and not antialias and not (recompute_scale_factor and size is not None):
        return _bilinear(input, size, bool(align_corners), scale_factor, bool(recompute_scale_factor))
    plain = mode in ("nearest", "nearest-exact") and align_corners is None and not (antialias or recompute_scale_factor)
    if not (plain and input.ndim in (4, 5) and input.is_floating_point()) or (size is None) == (scale_factor is None):
        raise TypeError("not an upsampling to the nearest pixel")
    before = input.shape[2:]
    if size is None:
        factors = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor] * len(before)
    else:
        sizes = as_ints(size) if isinstance(size, (list, tuple)) else as_ints(size, len(before))
        factors = [after / (n or 1) for after, n in zip(sizes, before, strict=True)]
    if not all(as_float(factor) in _EXACT_FACTORS for factor in factors):
        raise TypeError("not an exact factor")
    after = tuple(n * int(factor) for n, factor in zip(before, factors, strict=True))
    return Bound(INTERPOLATE, (input, after, None, "nearest", None, None, False))


@spells(aten.upsample_nearest2d, aten.upsample_nearest3d, *_private.nearest_exact_upsampling)
def _upsample(input: Tensor, output_size: Any, *scales: float | None) -> Bound:
    dims = zip(scales, input.shape[2:], output_size, strict=False)
    if any(scale is not None and scale * before != after for scale, before, after in dims):
        raise TypeError("the scales are not those of the sizes")
    return _interpolate(input, output_size)


for _packet in (aten.upsample_nearest2d, aten.upsample_nearest3d, *_private.nearest_exact_upsampling):
    spells(_packet.vec)(_interpolate)


@spells(aten.upsample_bilinear2d.vec)
def _bilinear(input: Tensor, size: Any, align_corners: bool, scale_factor: Any, recompute: bool = False) -> Bound:
    if (size is None) == (scale_factor is None):
        raise TypeError("it needs either a size or a factor")
    if size is not None:
        return _upsample_bilinear(input, size if isinstance(size, (list, tuple)) else [size] * 2, align_corners)
    factors = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor] * 2
    if not all(0 < as_float(factor) < 2**31 for factor in factors):
        raise TypeError("not a factor")
    size = [int(n * float(factor)) for n, factor in zip(input.shape[2:], factors, strict=True)]
    return _upsample_bilinear(input, size, align_corners, *([] if recompute else factors))


@spells(aten.upsample_bilinear2d)
def _upsample_bilinear(
    input: Tensor, output_size: Any, align_corners: bool, scales_h: float | None = None, scales_w: float | None = None
) -> Bound:
    """A scale is kept only where it says more than the sizes do."""
    size = as_ints(output_size)
    dims = zip((scales_h, scales_w), input.shape[2:], size, strict=True)
    scales = [
        None if not scale or scale < 0 or align_corners or scale * n == m else as_float(scale) for scale, n, m in dims
    ]
    obstacle = "in deterministic mode, torch may take another way" if _private.deterministic() else None
    return Bound(BILINEAR, (input, size, align_corners, *scales), obstacle)
