"""Each of torch's attention kernels called directly, on the operands as they are and on contiguous copies.

`sdpa_kernel` would choose one for every thread. Direct calls skip the public function's preparations, done here.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends.torch.routes import WORKSPACE_BYTES, route
from amdtune.ops.attention import ATTENTION, repeat_heads

_cuda = torch.backends.cuda


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None
    grouped: bool

    def contiguous(self) -> "Attention":
        return Attention(self.query.contiguous(), self.key.contiguous(), self.value.contiguous(), *self[3:])

    def ungrouped(self) -> "Attention":
        if not self.grouped:
            return self
        heads = self.query.shape[-3]
        return self._replace(key=repeat_heads(self.key, heads), value=repeat_heads(self.value, heads), grouped=False)

    def additive_mask(self) -> Tensor | None:
        """In the query's dtype, at the scores' shape, with rows aligned as the fused kernels need."""
        if self.mask is None:
            return None
        keys = self.key.shape[-2]
        mask = self.query.new_zeros((*self.mask.shape[:-1], keys + -keys % 16))[..., :keys]
        if self.mask.dtype == torch.bool:
            mask.masked_fill_(~self.mask, -math.inf)
        else:
            mask.copy_(self.mask)
        return mask.expand(*self.query.shape[:-1], keys)

    def torch_allows(self, can_use: Callable[[Any], bool]) -> bool | str:
        """Torch's own test, which also honours `sdpa_kernel`."""
        if not self.query.is_cuda:
            return "it needs a GPU"
        if self.mask is not None and self.mask.dtype not in (torch.bool, self.query.dtype):
            return "the mask has another dtype"
        params = _cuda.SDPAParams(self.query, self.key, self.value, self.mask, 0.0, self.causal, self.grouped)
        return can_use(params) or "torch does not offer this kernel for the call, or it is switched off"


def attention_route(supports: Callable[[Attention], bool | str]) -> Callable[[Callable[[Attention], Tensor]], None]:
    def copy_supported(*args: Any) -> bool | str:
        if all(tensor.is_contiguous() for tensor in args[:3]):
            return "the operands are contiguous already"
        return supports(Attention(*args).contiguous())

    def add(fn: Callable[[Attention], Tensor]) -> None:
        direct = route(ATTENTION.name, supports=lambda *args: supports(Attention(*args)), name=fn.__name__)
        direct(lambda *args: fn(Attention(*args)))
        copying = route(ATTENTION.name, supports=copy_supported, name=f"{fn.__name__}_contiguous")
        copying(lambda *args: fn(Attention(*args).contiguous()))

    return add


def _flash_supported(call: Attention) -> bool | str:
    query, key, value = call[:3]
    if query.is_cuda:
        # The kernel's causal mask is aligned at the bottom right, and the public function's at the top left.
        if query.shape[-1] % 8 or (call.causal and query.shape[-2] != key.shape[-2]):
            return "the head size is no multiple of 8, or the causal mask is not square"
        return call.torch_allows(_cuda.can_use_flash_attention)
    if not (query.is_cpu and _private.flash_sdp_enabled()):
        return "it is switched off, or not for this device"
    if query.ndim != 4 or query.shape[0] != key.shape[0] or query.shape[-1] != value.shape[-1]:
        return "the operands are not 4-D with one batch and head size"
    if (query.shape[1] != key.shape[1] and not call.grouped) or any(t.stride(-1) != 1 for t in (query, key, value)):
        return "heads are broadcast, or not dense"
    return call.mask is None or call.mask.dtype in (torch.bool, query.dtype) or "the mask has another dtype"


@attention_route(_flash_supported)
def flash(call: Attention) -> Tensor:
    if call.query.is_cuda:
        results = _private.flash_attention(*call[:3], 0.0, call.causal, scale=call.scale)
    else:
        operands, mask = call.ungrouped()[:3], call.additive_mask()
        results = _private.cpu_flash_attention(*operands, 0.0, call.causal, attn_mask=mask, scale=call.scale)
    out: Tensor = results[0]
    return out


@attention_route(lambda call: call.ungrouped().torch_allows(_cuda.can_use_efficient_attention))
def efficient(call: Attention) -> Tensor:
    operands, mask = call.ungrouped()[:3], call.additive_mask()
    out: Tensor = _private.efficient_attention(*operands, mask, False, 0.0, call.causal, scale=call.scale)[0]
    return out


@attention_route(lambda call: call.torch_allows(_cuda.can_use_cudnn_attention))
def cudnn(call: Attention) -> Tensor:
    out: Tensor = _private.cudnn_attention(*call[:3], call.additive_mask(), False, 0.0, call.causal, scale=call.scale)[
        0
    ]
    return out


def _math_supported(*args: Any) -> bool | str:
    query, key = args[:2]
    if not _private.math_sdp_enabled():
        return "it is switched off"
    if Attention(*args).causal:
        return "under a causal mask, a NaN in a later key would reach every query"
    return math.prod(query.shape[:-1]) * key.shape[-2] * 4 <= WORKSPACE_BYTES or "the scores would take too much memory"


@route(ATTENTION.name, supports=_math_supported, name="math")
def unfused(*args: Any) -> Tensor:
    call = Attention(*args)
    mask = call.additive_mask() if call.mask is not None and call.mask.dtype == torch.bool else call.mask
    out: Tensor = _private.math_attention(*call[:3], mask, 0.0, call.causal, scale=call.scale, enable_gqa=call.grouped)[
        0
    ]
    return out
