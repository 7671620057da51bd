"""Ops on images and videos that only move elements.

pad(input, pad, mode, value), in the modes "constant" and "replicate"
interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias), to the nearest pixel
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune._private import aten
from amdtune.ops.base import Bound, Cases, ImageOp, as_float, as_ints, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.family import Kin, with_free_pixels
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


PAD = Pad("pad", F.pad)
INTERPOLATE = Interpolate("interpolate", F.interpolate)


@spells(F.pad, aten.pad)
def _pad(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Bound:
    pad = as_ints(pad)
    spatial = input.ndim in (4, 5) and len(pad) in range(2, 2 * input.ndim - 3, 2) and min(pad) >= 0
    if not (spatial and input.is_floating_point() and mode in ("constant", "replicate")):
        raise TypeError("not the padding of an image")
    return Bound(PAD, (input, pad, mode, (value and as_float(value)) or None))


spells(aten.replication_pad2d, aten.replication_pad3d)(partial(_pad, mode="replicate"))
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
