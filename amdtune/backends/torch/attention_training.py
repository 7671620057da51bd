"""Attention's two passes in training, each by another of torch's kernels than the one that torch chose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends.torch import attention, chunked_attention
from amdtune.backends.torch.attention import Attention
from amdtune.backends.torch.routes import WithStatistics, route
from amdtune.ops.attention import scale_of
from amdtune.ops.attention_backward import ATTENTION_BACKWARD, Backward
from amdtune.ops.attention_training import ATTENTION_TRAINING, fused_forward, require_dialect

_TAKES: dict[str, Callable[[Attention], bool | str]] = {
    "flash": attention.flash_supported,
    "efficient": lambda call: call.torch_allows(torch.backends.cuda.can_use_efficient_attention),
    "cudnn": lambda call: call.torch_allows(torch.backends.cuda.can_use_cudnn_attention),
}


def _takes(kernel: str, stocks_kernel: str, call: Attention) -> bool | str:
    if kernel == stocks_kernel or call.query.is_cpu:
        return "stock runs this kernel, or has no other"
    if call.mask is not None or scale_of(call.query, call.scale) <= 0:
        return "it has a mask, or a scale that is not positive"
    return _TAKES[kernel](call)


def _add(kernel: str) -> None:
    def takes_backward(*args: Any) -> bool | str:
        query, *others = Backward(*args).forward_specs()
        with torch.enable_grad():  # torch offers some kernels only where no gradient is needed
            return _takes(kernel, args[-1], Attention(query.detach().requires_grad_(), *others))

    @route(ATTENTION_TRAINING.name, supports=lambda *args: _takes(kernel, args[-1], Attention(*args[:-1])), name=kernel)
    @WithStatistics
    def forward(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        out, written = fused_forward(kernel, query, *others[:3], *others[4:6])[:2]
        return out, require_dialect(kernel, query).read(written, query.shape[2])

    @route(ATTENTION_BACKWARD.name, supports=takes_backward, name=kernel)
    def backward(*args: Any) -> Tensor:
        call = Backward(*args)
        written = require_dialect(kernel, call.query).write(call.natural_logsumexp())
        return ATTENTION_BACKWARD.stock(*call._replace(logsumexp=written, kernel=kernel))


for _kernel in _TAKES:
    _add(_kernel)


@route(ATTENTION_TRAINING.name, supports=lambda *args: chunked_attention.supported(*args[:-1]))
def chunked(*args: Any) -> Tensor:
    """For chips on which the fused kernel is wrong. The log-sum-exp takes a pass of its own."""
    return chunked_attention.chunked(*args[:-1])
