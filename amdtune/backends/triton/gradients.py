"""The offers for a convolution's gradients."""

from typing import Any

import torch

from amdtune.backends.torch import dnn
from amdtune.backends.triton.offer import Offer
from amdtune.kernels.triton import library_gradient
from amdtune.kernels.views import as_planes
from amdtune.ops import TensorSpec


def _why_not_library(grad: TensorSpec, x: TensorSpec, *_: Any) -> str | None:
    if x.ndim == 3 or x.strides[1] == 1 or None in (as_planes(grad), as_planes(x)) or 0 in grad.strides:
        return "the operands are 1-D, have gaps, or are channels-last already"
    return dnn.why_one_layout(torch.device("cuda"), x.ndim) or dnn.why_search(torch.device("cuda"))


OF_INPUT, OF_WEIGHT = (
    Offer("library_channels_last", [library_gradient], _why_not_library, lambda *_: [None], kernel)
    for kernel in (library_gradient.OfInput, library_gradient.OfWeight)
)
