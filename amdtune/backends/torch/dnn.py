"""What MIOpen or oneDNN would make of a convolution other than the user's own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends.native import why_not_rocm
from amdtune.ops import switches


def uses_miopen(device: torch.device) -> bool:
    return not why_not_rocm(device) and torch.backends.cudnn.enabled


def miopen_searches(device: torch.device) -> bool:
    return not why_not_rocm(device) and switches.miopen_searches()


def why_search(device: torch.device) -> str | None:
    """Against giving the library other sizes, another layout or another dtype."""
    if miopen_searches(device):
        return "MIOpen would search for a kernel. Set MIOPEN_FIND_MODE=FAST, or name `miopen` in `backends`"
    return None


def why_one_layout(device: torch.device, ndim: int) -> str | None:
    """Against changing the operands' layout."""
    if device.type == "cuda" and not torch.backends.cudnn.enabled:
        return "MIOpen and cuDNN are switched off, and torch's own kernels take only channels-first tensors"
    if uses_miopen(device) and not _private.miopen_keeps_channels_last(max(ndim, 4)):
        return "torch gives MIOpen only channels-first tensors here. See PYTORCH_MIOPEN_SUGGEST_NHWC"
    return None


def why_it_may_crash(weight: Tensor, padding: Sequence[int], dilation: Sequence[int]) -> str | None:
    """In torch 2.13, oneDNN's channels-last fp32 kernels end the process on some such convolutions."""
    dims = zip(weight.shape[2:], padding, dilation, strict=True)
    if weight.is_cpu and any(pad > gap * (taps - 1) for taps, pad, gap in dims):
        return "oneDNN can crash where an output sees only padding"
    return None
