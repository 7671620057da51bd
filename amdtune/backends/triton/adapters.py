"""Our kernels at work on other ops. Stored trials go by name, so rename an offer when its adapter changes."""

import math
from typing import Any

import torch
from torch import Tensor

from amdtune.kernels.triton import activation, gemm
from amdtune.kernels.views import scratch


def with_scales(product: gemm.Product, beta: float) -> gemm.Product:
    """As `ScaledSum` computes it."""
    addend = product.bias if product.bias is None or beta == 1 else scratch(*product.bias.shape)
    return product._replace(bias=addend, scales=(scratch(), scratch()), fast_accum=True)


class ScaledSum(gemm.Tiled):
    """`addmm`. The kernel has a scale for each operand, as FP8 needs, and each gets the root of alpha."""

    def __call__(self, a: Tensor, b: Tensor, *others: Any) -> Tensor:
        addend, beta, alpha = others
        if addend is not None and beta != 1:
            addend = addend.new_empty(addend.shape, dtype=torch.float32).copy_(addend).mul_(beta)
        root = a.new_full((), math.sqrt(abs(alpha)), dtype=torch.float32)
        return super().__call__(a, b, root if alpha > 0 else -root, root, addend)


class InPlace(activation.Plain):
    """Each lane reads an element before it writes it."""

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        self._launch(x, x)
        return x
