"""Norms that compute a mean and a variance for each channel.

instance_norm(input, weight, bias, eps), with no running statistics
batch_norm_training(input, running_mean, running_var, weight, bias, momentum, eps)
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import switches
from amdtune.ops.base import Args, Bound, Cases, ImageOp, Op, as_float, spells, wide_dtype
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.family import Kin, with_free_pixels, with_free_rows
from amdtune.ops.in_place import InPlace
from amdtune.ops.pieces import Piece, Share, cut


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


class ChannelNorm(Op):
    pools_the_batch = False

    def reference(self, *args: Any) -> Tensor:
        """Written out, as stock would have MIOpen compile a kernel for each piece."""
        x, (weight, bias) = args[0].to(wide_dtype(args[0])), args[3:5] if self.pools_the_batch else args[1:3]
        dims = [0] * self.pools_the_batch + list(range(2, x.ndim))
        variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        out: Tensor = (x - mean).mul_((variance + args[-1]).rsqrt())
        out = out if weight is None else out.mul_(per_channel(weight, x))
        return out if bias is None else out.add_(per_channel(bias, x))

    def piece(self, share: Share, *args: Any) -> Piece:
        x, part = args[0], share(args[0].shape[1])
        others = (cut(each, -1, part) if isinstance(each, Tensor) else each for each in args[1:])
        return Piece(1 - x.ndim, part, (x[:, part], *others))

    def obstacle(self, *specs: Any) -> str | None:
        x, vectors = specs[0], [each for each in specs[1:] if hasattr(each, "shape")]
        if x.ndim < 2 or math.prod(x.shape[2:]) * x.shape[0] ** self.pools_the_batch < 2:
            return "a channel has only one value"
        if specs[-1] <= 0 or any(each.shape != x.shape[1:2] for each in vectors):
            return "eps or a parameter does not fit"
        return super().obstacle(*specs)

    def condition(self, *args: Any) -> None:
        x = args[0]
        x.add_(per_channel(torch.linspace(-1, 3, x.shape[1], device=x.device), x))
        if x.shape[1] > 1:
            x[:, 0].mul_(max(args[-1], 1e-7) ** 0.5)  # one channel in which eps matters

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return switches.BATCH_NORM * (device_type == "cuda")


class InstanceNorm(ChannelNorm, ImageOp):
    def awkward_cases(self, t: str) -> Cases:
        yield "image", spec(t, 2, 3, 40, 36), spec(t, 3), spec(t, 3), 1e-5
        yield "channels_last", in_channels_last(spec(t, 2, 5, 9, 13)), None, None, 1e-3
        yield "sound", spec(t, 1, 5, 301, gap=2, skip=1), spec(t, 5), None, 1e-5


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's variance and mean, over the batch too."""
    return torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)], correction=0)


def update_running_statistics(mean: Tensor, variance: Tensor, *args: Any) -> None:
    """Through `data`: stock's update is hidden from autograd too, which has saved these tensors for backward."""
    x, running_mean, running_var, _, _, momentum, _ = args
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * count / (count - 1))


def _batch_statistics(*args: Any) -> tuple[Tensor, Tensor]:
    variance, mean = moments(args[0])
    return mean, (variance + args[-1]).rsqrt()


@functools.cache
def _statistics_dtype(dtype: torch.dtype, parameters: torch.dtype, device: torch.device) -> torch.dtype:
    x, weight = torch.ones(2, 1, dtype=dtype, device=device), torch.ones(1, dtype=parameters, device=device)
    return torch.native_batch_norm(x, weight, weight, None, None, True, 0.0, 1e-5)[1].dtype


class BatchNormTraining(InPlace, ChannelNorm):
    changes, pools_the_batch = (1, 2), True
    statistics, statistics_dtype = staticmethod(_batch_statistics), staticmethod(_statistics_dtype)

    def obstacle(self, *specs: Any) -> str | None:
        return super().obstacle(*specs) if bool(specs[1]) == bool(specs[2]) else "one running statistic is missing"

    def fold(self, *specs: Any) -> Args:
        """Without the momentum, which is new in each call of a layer that keeps a plain average."""
        return *specs[:5], specs[6]

    def kin(self, *specs: Any) -> Kin:
        x, *others = self.fold(*specs)
        return with_free_pixels(x, *others) if x.ndim > 2 else with_free_rows(x, 1, *others)

    def awkward_cases(self, t: str) -> Cases:
        image, vectors = spec(t, 2, 5, 20, 18), [spec(t, 5)] * 4
        yield "image", image, *vectors, 0.1, 1e-5
        yield "channels_last", in_channels_last(image), *[spec("float32", 5)] * 4, 0.3, 1e-3
        yield "features", spec(t, 37, 5, gap=3, skip=1), *vectors[:2], None, None, 1.0, 1e-5
        yield "one_sound", spec(t, 1, 5, 77), None, None, *vectors[:2], 0.1, 1e-5


def _train(*args: Any) -> Tensor:
    x, running_mean, running_var, weight, bias, momentum, eps = args
    return F.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)


INSTANCE_NORM = InstanceNorm(
    "instance_norm", lambda x, weight, bias, eps: F.instance_norm(x, None, None, weight, bias, eps=eps)
)
BATCH_NORM_TRAINING = BatchNormTraining("batch_norm_training", _train)


@spells(F.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Bound:
    as_float(momentum)
    has_own_statistics = use_input_stats and running_mean is None and running_var is None
    return Bound(
        INSTANCE_NORM, (input, weight, bias, as_float(eps)), None if has_own_statistics else "it has running statistics"
    )


@spells(torch.instance_norm, aten.instance_norm)
def _aten_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Bound:
    return _instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
