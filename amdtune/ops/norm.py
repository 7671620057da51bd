"""The normalisations.

group_norm(input, num_groups, weight, bias, eps)
layer_norm(input, normalized_shape, weight, bias, eps)
rms_norm(input, normalized_shape, weight, eps)
batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps), in inference only
normalize(input, dim, eps), by the Euclidean norm
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune._private import aten
from amdtune.ops import switches, tokens
from amdtune.ops.base import Args, Bound, Cases, ImageOp, Op, as_float, as_int, as_ints, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.channel_norm import BATCH_NORM_TRAINING
from amdtune.ops.family import Kin, freed, with_free_rows
from amdtune.ops.pieces import Piece, Share, along, cut, longest
from amdtune.ops.spec import DTYPES, TensorSpec


def rms_eps(dtype: torch.dtype, eps: float | None) -> float:
    """Stock's default is the epsilon of the type that it computes in, not of a 16-bit input's."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if eps is None else eps


def _group_statistics(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    grouped = x.reshape(len(x), groups, -1).to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(grouped, -1, correction=0)
    return mean, (variance + eps).rsqrt()


@functools.cache
def _statistics_dtype(dtype: torch.dtype, parameters: torch.dtype, device: torch.device) -> torch.dtype:
    """In which stock keeps a group's mean, and so in which backward reads it."""
    x, weight = torch.ones(1, 1, 2, dtype=dtype, device=device), torch.ones(1, dtype=parameters, device=device)
    return torch.native_group_norm(x, weight, weight, 1, 1, 2, 1, 1e-5)[1].dtype


class GroupNorm(ImageOp):
    autocast = "float32"
    statistics, statistics_dtype = staticmethod(_group_statistics), staticmethod(_statistics_dtype)

    def piece(self, share: Share, *args: Any) -> Piece:
        x, groups, weight, bias, eps = args
        if x.numel() == len(x) * groups:  # torch rejects a single value
            return super().piece(share, *args)
        some, width = share(groups), x.shape[1] // groups
        part = slice(some.start * width, some.stop * width)
        return Piece(
            1 - x.ndim, part, (x[:, part], some.stop - some.start, cut(weight, -1, part), cut(bias, -1, part), eps)
        )

    def condition(self, *args: Any) -> None:
        x, groups, _, _, eps = args
        channels = x.shape[1]
        x.add_(torch.linspace(-1, 3, channels, device=x.device).view(channels, *[1] * (x.ndim - 2)))
        if groups > 1:
            x[0, : max(1, channels // groups)].mul_(max(abs(eps), 1e-7) ** 0.5)  # one group in which eps matters

    def awkward_cases(self, t: str) -> Cases:
        image, parameter = spec(t, 2, 24, 40, 36), spec(t, 24)
        yield "image", image, 4, parameter, parameter, 1e-6
        yield "channels_last", in_channels_last(image), 8, parameter, parameter, 1e-5
        yield "long_groups", spec(t, 1, 2, 3, 77, 91, skip=1), 2, spec(t, 2), None, 1e-5
        yield "no_parameters", spec(t, 3, 10, 7), 5, None, None, 1e-3


class RowNorm(Op):
    autocast = "float32"

    def piece(self, share: Share, *args: Any) -> Piece:
        x, shape = args[:2]
        return along(longest(x.shape, len(shape)), share, *args) if x.ndim > len(shape) else super().piece(share, *args)

    def kin(self, *specs: Any) -> Kin:
        return with_free_rows(specs[0], len(specs[1]), *specs[1:])

    def obstacle(self, *specs: Any) -> str | None:
        x, shape = specs[:2]
        return super().obstacle(*specs) if shape and x.shape[-len(shape) :] == shape else "the shapes do not fit"

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        return tokens.resize_rows(specs[0], resize, len(specs[1])), *specs[1:]

    def fold(self, *specs: Any) -> Args:
        return tokens.flatten_rows(specs[0], len(specs[1])), *specs[1:]

    def condition(self, *args: Any) -> None:
        x, leading = args[0].add_(1), args[0].ndim - len(args[1])
        if math.prod(x.shape[:leading]) > 1:
            x[(0,) * leading].mul_(max(abs(args[-1] or 0), 1e-7) ** 0.5)  # one row in which eps matters

    def awkward_cases(self, t: str) -> Cases:
        for name, x, shape in [
            ("aligned", spec(t, 2, 9, 768), (768,)),
            ("ragged_view", spec(t, 37, 75, gap=2, skip=1), (75,)),
            ("two_dims", spec(t, 5, 6, 8), (6, 8)),
            ("wide", spec(t, 2, 20000), (20000,)),
        ]:
            weight = None if name == "two_dims" else spec(t, *shape)
            yield name, x, shape, weight, weight, 1e-5


def _row_statistics(x: Tensor, shape: tuple[int, ...], *others: Any) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return mean.contiguous(), (variance + others[-1]).rsqrt().contiguous()


@functools.cache
def _row_statistics_dtype(dtype: torch.dtype, parameters: torch.dtype, device: torch.device) -> torch.dtype:
    x, weight = torch.ones(1, 2, dtype=dtype, device=device), torch.ones(2, dtype=parameters, device=device)
    return torch.native_layer_norm(x, (2,), weight, weight, 1e-5)[1].dtype


def _rms_statistics(x: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float | None) -> tuple[Tensor]:
    squares = x.to(torch.promote_types(x.dtype, torch.float32)).square()
    return ((squares.mean(list(range(-len(shape), 0)), keepdim=True) + rms_eps(x.dtype, eps)).rsqrt().contiguous(),)


class LayerNorm(RowNorm):
    statistics, statistics_dtype = staticmethod(_row_statistics), staticmethod(_row_statistics_dtype)

    def awkward_cases(self, t: str) -> Cases:
        yield from super().awkward_cases(t)
        yield "image_as_tokens", spec(t, 2, 72, 160, order=(0, 2, 1)), (160,), spec(t, 160), spec(t, 160), 1e-5
        yield "ragged_tokens", spec(t, 2, 5, 7, 19, order=(0, 3, 1, 2), skip=1), (19,), spec(t, 19), None, 1e-3


class RmsNorm(RowNorm):
    statistics = staticmethod(_rms_statistics)
    statistics_dtype = staticmethod(lambda dtype, *_: torch.promote_types(dtype, torch.float32))

    def reference(self, *args: Any) -> Tensor:
        return super().reference(*args[:3], rms_eps(args[0].dtype, args[3]))

    def awkward_cases(self, t: str) -> Cases:
        for name, x, shape, weight, _, _ in super().awkward_cases(t):
            yield name, x, shape, weight, None if name == "aligned" else 1e-6


class BatchNorm(ImageOp):
    def piece(self, share: Share, *args: Any) -> Piece:
        x, part = args[0], share(args[0].shape[1])
        return Piece(1 - x.ndim, part, (x[:, part], *(cut(each, -1, part) for each in args[1:5]), *args[5:]))

    def condition(self, *args: Any) -> None:
        args[2].abs_().add_(0.5)

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return switches.BATCH_NORM * (device_type == "cuda")

    def awkward_cases(self, t: str) -> Cases:
        image, parameter = spec(t, 2, 24, 40, 36), spec(t, 24)
        yield "image", image, parameter, parameter, parameter, parameter, False, 0.0, 1e-3
        yield "channels_last", in_channels_last(image), parameter, parameter, None, None, False, 0.0, 1e-5


@functools.lru_cache(maxsize=64)
def least_norm(dtype: str, eps: float) -> float:
    """Stock rounds eps to the input's dtype. In fp16 its default becomes 0, and a vector of zeros gives NaN."""
    return torch.tensor(eps, dtype=DTYPES[dtype], device="cpu").item()


class Normalize(Op):
    autocast = "varies"

    def reference(self, *args: Any) -> Tensor:
        x, dim, eps = args
        return super().reference(x, dim, least_norm(TensorSpec.of(x).dtype, eps))

    def piece(self, share: Share, *args: Any) -> Piece:
        x, dim, _ = args
        return along(longest([n * (at != dim) for at, n in enumerate(x.shape)]), share, *args)

    def obstacle(self, *specs: Any) -> str | None:
        x, dim, eps = specs
        if not 0 <= eps < 1:
            return "eps is negative, or large"
        return super().obstacle(*specs) if x.ndim > 1 and 0 <= dim < x.ndim else "the input is one vector"

    def kin(self, *specs: Any) -> Kin:
        x, dim, _ = specs
        return Kin((freed(x, set(range(x.ndim)) - {dim}), *specs[1:]), (x.numel // x.shape[dim],))

    def condition(self, *args: Any) -> None:
        x, dim, eps = args
        if eps > 1e-4 and x.numel() > x.shape[dim]:  # one vector in which eps matters
            x.movedim(dim, -1)[(0,) * (x.ndim - 1)].mul_(eps / x.shape[dim] ** 0.5 / 2)

    def awkward_cases(self, t: str) -> Cases:
        yield "video", spec(t, 2, 40, 2, 4, 9), 1, 1e-12
        yield "ragged_planes", spec(t, 2, 3, 7, 11, skip=1), 1, 1e-2
        yield "channels_last", in_channels_last(spec(t, 1, 96, 5, 7)), 1, 1e-12
        yield "long_rows", spec(t, 5, 601), 1, 1e-3


NORMALIZE = Normalize("normalize", lambda input, dim, eps: F.normalize(input, 2.0, dim, eps))
BATCH_NORM = BatchNorm("batch_norm", F.batch_norm)
GROUP_NORM = GroupNorm("group_norm", F.group_norm)
LAYER_NORM = LayerNorm("layer_norm", F.layer_norm)
RMS_NORM = RmsNorm("rms_norm", F.rms_norm)


@spells(F.group_norm, torch.group_norm, aten.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Bound:
    return Bound(GROUP_NORM, (input, as_int(num_groups), weight, bias, as_float(eps)))


@spells(aten.native_group_norm, inside="group_norm")
def _native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    eps: float,
) -> Bound:
    if input.shape[:2] != (batch, channels):
        raise TypeError("sizes that are not the input's")
    return _group_norm(input, groups, weight, bias, eps)


@spells(F.layer_norm, torch.layer_norm, aten.layer_norm)
@spells(aten.native_layer_norm, inside="layer_norm")
def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Bound:
    return Bound(LAYER_NORM, (input, as_ints(normalized_shape), weight, bias, as_float(eps)))


@spells(F.rms_norm, torch.rms_norm, aten.rms_norm)
@spells(_private.fused_rms_norm, inside="rms_norm")
def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Bound:
    return Bound(RMS_NORM, (input, as_ints(normalized_shape), weight, None if eps is None else as_float(eps)))


@spells(F.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Bound:
    if training:
        return Bound(
            BATCH_NORM_TRAINING, (input, running_mean, running_var, weight, bias, as_float(momentum), as_float(eps))
        )
    if running_mean is None or running_var is None:
        raise TypeError("stock needs these statistics")
    return Bound(BATCH_NORM, (input, running_mean, running_var, weight, bias, False, 0.0, as_float(eps)))


@spells(torch.batch_norm, aten.batch_norm)
@spells(aten.native_batch_norm, aten.miopen_batch_norm, inside="batch_norm")
def _aten_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Bound:
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@spells(aten.cudnn_batch_norm, inside="batch_norm")
def _cudnn_batch_norm(*args: Any) -> Bound:
    bound = _aten_batch_norm(*args)
    return bound if bound.op is BATCH_NORM else bound._replace(obstacle="cuDNN keeps a buffer of its own for backward")


@spells(F.normalize)
def _normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Bound:
    dim = as_int(dim)
    args = input, dim + input.ndim * (dim < 0), as_float(eps)
    return Bound(NORMALIZE, args, None if as_float(p) == 2 else "the norm is not Euclidean")
