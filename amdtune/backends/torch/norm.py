"""Norms without MIOpen or cuDNN, as other norms, and from their parts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.backends.torch.routes import WithStatistics, streaming_route
from amdtune.ops.channel_norm import BATCH_NORM_TRAINING, INSTANCE_NORM, moments, update_running_statistics
from amdtune.ops.norm import NORMALIZE
from amdtune.ops.norm_backward import BATCH_NORM_BACKWARD, Operands, native_batch_norm_gradients


def _why_mixed(x: Tensor, *others: Any) -> str | None:
    return (
        "the parameters have another dtype"
        if any(isinstance(t, Tensor) and t.dtype != x.dtype for t in others)
        else None
    )


def _why_no_library(x: Tensor, *_: Any) -> str | None:
    return None if x.is_cuda and torch.backends.cudnn.enabled else "stock does not use MIOpen or cuDNN here"


@streaming_route(INSTANCE_NORM, "as_group_norm", _why_mixed)
def _in_groups(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Stock makes it a batch norm, with copies of the parameters for each sample."""
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # not every kernel of group norm adds a bias without a weight
    return F.group_norm(x, x.shape[1], weight, bias, eps)


@streaming_route(INSTANCE_NORM, "without_dnn", _why_no_library)
def _native_instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if each is None else each.repeat(len(x)) for each in (weight, bias))
    planes = x.contiguous().view(1, -1, *x.shape[2:])
    return torch.native_batch_norm(planes, weight, bias, None, None, True, 0.0, eps)[0].view(x.shape)


def _why_not_one_sample(x: Tensor, running_mean: Tensor | None, *others: Any) -> str | None:
    return _why_mixed(x, *others) if len(x) == 1 and running_mean is None else "it has a batch, or running statistics"


@streaming_route(BATCH_NORM_TRAINING, "as_group_norm", _why_not_one_sample)
def _one_sample(*args: Any) -> Tensor:
    """A dispatch mode meets instance norm in this form."""
    return _in_groups(args[0], *args[3:5], args[6])


@streaming_route(BATCH_NORM_TRAINING, "without_dnn", _why_no_library)
@WithStatistics
def _native_batch_norm(*args: Any) -> Any:
    x, running_mean, running_var, weight, bias, momentum, eps = args
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, True, momentum, eps)


@streaming_route(
    BATCH_NORM_BACKWARD, "without_dnn", lambda *args: None if args[-1] == "library" else "stock runs this kernel"
)
@WithStatistics
def _native_batch_norm_backward(*args: Any) -> Any:
    return native_batch_norm_gradients(Operands(*args))


@streaming_route(BATCH_NORM_TRAINING, "by_moments", lambda *_: None)
@WithStatistics
def _by_moments(*args: Any) -> Any:
    """Stock gives a channel to one block of threads, which leaves a GPU idle if there are few. A reduction does not."""
    x, _, _, weight, bias, _, eps = args
    variance, mean = moments(x)
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    results = (
        torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0],
        mean,
        (variance + eps).rsqrt(),
    )
    update_running_statistics(mean, variance, *args)
    return results


@streaming_route(
    NORMALIZE, "by_squares", lambda x, *_: "squares overflow in fp16" if x.dtype == torch.float16 else None
)
def _by_squares(x: Tensor, dim: int, eps: float) -> Tensor:
    """Across the outer dimensions, torch's sum has faster kernels than its norm."""
    norm = (x * x).sum(dim, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32)).sqrt_()
    return x / norm.clamp_min_(eps).to(x.dtype)
