"""Norms with the SiLU that follows them.

group_norm_silu(input, num_groups, weight, bias, eps)
channel_rms_norm_silu(input, weight, bias, eps), over the channels of each pixel, as in Wan's VAE
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.ops.base import Bound, Cases, ImageOp, as_float, as_int, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.norm import NORMALIZE, GroupNorm
from amdtune.ops.pieces import Piece, Share


def group_norm_silu(input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.silu(F.group_norm(input, num_groups, weight, bias, eps))


def channel_rms_norm_silu(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    channels = input.shape[1]
    shape = channels, *[1] * (input.ndim - 2)
    out = F.normalize(input.to(torch.promote_types(input.dtype, torch.float32)), dim=1, eps=eps) * channels**0.5
    if weight is not None:
        out = out * weight.reshape(shape)
    if bias is not None:
        out = out + bias.reshape(shape)
    return F.silu(out).to(input.dtype)


class GroupNormSilu(GroupNorm):
    autocast, statistics = "varies", None  # type: ignore[assignment]

    def awkward_cases(self, t: str) -> Cases:
        yield "planar", spec(t, 2, 6, 9, 7, skip=1), 3, spec(t, 6), None, 1e-5
        yield "channels_last", in_channels_last(spec(t, 2, 24, 5, 8)), 8, spec(t, 24), spec(t, 24), 1e-6


class ChannelRmsNormSilu(ImageOp):
    def piece(self, share: Share, *args: Any) -> Piece:
        piece = NORMALIZE.piece(share, args[0], 1, args[3])
        return piece._replace(args=(piece.args[0], *args[1:]))

    def obstacle(self, *specs: Any) -> str | None:
        x, weight, bias, eps = specs
        if any(each and x.shape[1:2] != (each.numel,) for each in (weight, bias)):
            return "the weight or the bias is not one value for each channel"
        return NORMALIZE.obstacle(x, 1, eps)

    def condition(self, *args: Any) -> None:
        NORMALIZE.condition(args[0], 1, args[3])

    def awkward_cases(self, t: str) -> Cases:
        yield "video", spec(t, 2, 40, 2, 4, 9), spec(t, 40, 1, 1, 1), None, 1e-12
        yield "ragged_planes", spec(t, 2, 3, 7, 11, skip=1), None, spec(t, 3), 1e-2
        yield "channels_last", in_channels_last(spec(t, 1, 96, 5, 7)), spec(t, 96), spec(t, 96), 1e-12


GROUP_NORM_SILU = GroupNormSilu("group_norm_silu", group_norm_silu)
CHANNEL_RMS_NORM_SILU = ChannelRmsNormSilu("channel_rms_norm_silu", channel_rms_norm_silu)


@spells(group_norm_silu)
def _group_norm_silu(input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Bound:
    return Bound(GROUP_NORM_SILU, (input, as_int(num_groups), weight, bias, as_float(eps)))


@spells(channel_rms_norm_silu)
def _channel_rms_norm_silu(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Bound:
    return Bound(CHANNEL_RMS_NORM_SILU, (input, weight, bias, as_float(eps)))
