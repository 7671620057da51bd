"""Reflect padding from copies, and bilinear interpolation in the other layout."""

from typing import Any

import torch
from torch import Tensor

from amdtune.backends.torch.routes import streaming_route
from amdtune.ops.resample import BILINEAR, REFLECTION_PAD, mirror_borders


@streaming_route(REFLECTION_PAD, "by_slices", lambda *_: None)
def _by_slices(x: Tensor, pad: tuple[int, ...]) -> Tensor:
    """All but the borders is a plain copy, in the input's layout."""
    shape = REFLECTION_PAD.result_shape(x, pad)
    out = x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1) if x.stride(1) == 1 else x.new_empty(shape)
    inside = [slice(before, before + n) for before, n in zip(pad[-2::-2], x.shape[2:], strict=True)]
    out[(slice(None), slice(None), *inside)] = x
    return mirror_borders(out, pad)


@streaming_route(BILINEAR, "other_layout", lambda x, *_: "there is one channel" if x.shape[1] == 1 else None)
def _other_layout(x: Tensor, *others: Any) -> Tensor:
    """On a GPU, stock's channels-first kernel has a thread for each pixel, which loops over all channels."""
    layout = torch.contiguous_format if x.stride(1) == 1 else torch.channels_last
    return BILINEAR.stock(x.contiguous(memory_format=layout), *others)
