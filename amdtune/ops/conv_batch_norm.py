"""A convolution with what follows it in a classifier: batch norm in inference, a residual add, and an activation.

conv_batch_norm(input, weight, bias, stride, padding, dilation, groups,
                running_mean, running_var, norm_weight, norm_bias, eps, activation, residual)

The first seven are a convolution's. The activation is "relu", "silu" or None.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from amdtune.ops.base import Bound, Cases, Op, broadcasts_to, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.conv import CONVS, Conv
from amdtune.ops.family import Kin
from amdtune.ops.fused_conv import with_free_residual
from amdtune.ops.pieces import Piece, Share, cut

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"relu": F.relu, "silu": F.silu}


def conv_batch_norm(*args: Any) -> Tensor:
    mean, var, weight, bias, eps, activation, residual = args[7:]
    out = F.batch_norm(CONVS[len(args[3])].stock(*args[:7]), mean, var, weight, bias, False, 0.0, eps)
    out = out if residual is None else out.add_(residual)
    return ACTIVATIONS[activation](out, inplace=True) if activation else out


class ConvBatchNorm(Conv):
    autocast = "varies"  # type: ignore[assignment]  # the norm's vectors are not cast

    def __init__(self) -> None:
        Op.__init__(self, "conv_batch_norm", conv_batch_norm)

    def reference(self, *args: Any) -> Tensor:
        """Not through torch's batch norm, which would have MIOpen build a kernel for the wider dtype."""
        out = super().reference(*args[:7])
        vectors: Any = (each if each is None else each.to(out).view(-1, *[1] * (out.ndim - 2)) for each in args[7:11])
        (mean, var, weight, bias), (eps, activation, residual) = vectors, args[11:]
        out = (out - mean) * (var + eps).rsqrt() * (1 if weight is None else weight)
        out = sum((term for term in (bias, residual) if term is not None), out)
        return ACTIVATIONS[activation](out) if activation else out

    def piece(self, share: Share, *args: Any) -> Piece:
        dim, part, plain = CONVS[len(args[3])].piece(share, *args[:7])
        return Piece(dim, part, (*plain, *args[7:-1], cut(args[-1], dim, part)))

    def obstacle(self, *specs: Any) -> str | None:
        x, weight, residual = *specs[:2], specs[-1]
        if x.ndim != weight.ndim or any(vector and vector.shape != weight.shape[:1] for vector in specs[7:11]):
            return "there is no batch dimension, or the norm does not fit"
        if not broadcasts_to(residual, self.result_shape(*specs)) or (residual and residual.dtype != x.dtype):
            return "the residual does not fit"
        return super().obstacle(*specs)

    def kin(self, *specs: Any) -> Kin:
        return super().kin(*with_free_residual(*specs))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return super().result_shape(*specs[:7])

    def condition(self, *args: Any) -> None:
        super().condition(*args)
        args[8].abs_().add_(0.5)

    def awkward_cases(self, t: str) -> Cases:
        image, out, ones = in_channels_last(spec(t, 2, 16, 5, 7)), in_channels_last(spec(t, 2, 24, 5, 7)), (1, 1)
        vector, wide = spec(t, 24), spec("float32", 24)
        pointwise = image, spec(t, 24, 16, 1, 1), None, ones, (0, 0), ones, 1
        yield "residual", *pointwise, *[vector] * 4, 1e-5, "relu", out
        stem = spec(t, 2, 3, 11, 9), spec(t, 24, 3, 5, 5), vector, (2, 2), (2, 2), ones, 1
        yield "stem", *stem, *[wide] * 4, 0.25, "silu", None
        sound = spec(t, 2, 32, 41, skip=1), spec(t, 24, 16, 3), vector, (1,), (2,), (2,), 2
        yield "bare_groups", *sound, vector, vector, None, None, 1e-3, None, spec(t, 24, 1)


CONV_BATCH_NORM = ConvBatchNorm()
spells(conv_batch_norm)(lambda *args: Bound(CONV_BATCH_NORM, args))
