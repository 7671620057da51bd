"""Attention's forward pass in training, by another of torch's kernels than the one that torch chose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends.torch import attention, chunked_attention
from amdtune.backends.torch.attention import Attention
from amdtune.backends.torch.routes import WithStatistics, route
from amdtune.ops.attention import scale_of
from amdtune.ops.attention_training import ATTENTION_TRAINING, dialect_of, fused_forward

_TAKES: dict[str, Callable[[Attention], bool | str]] = {
    "flash": attention.flash_supported,
    "efficient": lambda call: call.torch_allows(torch.backends.cuda.can_use_efficient_attention),
    "cudnn": lambda call: call.torch_allows(torch.backends.cuda.can_use_cudnn_attention),
}


def _add(kernel: str) -> None:
    def supports(*args: Any) -> Any:
        call = Attention(*args[:-1])
        if kernel == args[-1] or call.query.is_cpu:
            return "stock runs this kernel, or has no other"
        return _TAKES[kernel](call) if scale_of(call.query, call.scale) > 0 else "fused kernels need a positive scale"

    @route(ATTENTION_TRAINING.name, supports=supports, name=kernel)
    @WithStatistics
    def forward(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        if (dialect := dialect_of(kernel, query.dtype, query.device)) is None:
            raise ValueError("its log-sum-exp is of an unknown kind")
        out, written = fused_forward(kernel, query, *others[:3], *others[4:6])[:2]
        return out, dialect.read(written, query.shape[2])


for _kernel in _TAKES:
    _add(_kernel)


@route(ATTENTION_TRAINING.name, supports=lambda *args: chunked_attention.supported(*args[:-1]))
def chunked(*args: Any) -> Tensor:
    """For chips on which the fused kernel is wrong. The log-sum-exp takes a pass of its own."""
    return chunked_attention.chunked(*args[:-1])
