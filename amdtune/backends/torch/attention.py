"""Each of torch's attention kernels called directly: on the operands as they are, on contiguous copies, and reshaped.

`sdpa_kernel` would choose one for every thread. Direct calls skip the public function's preparations, done here.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends.torch.routes import WORKSPACE_BYTES, route
from amdtune.ops.attention import ATTENTION, repeat_heads, scale_of
from amdtune.ops.spec import ALIGNMENT

_cuda = torch.backends.cuda
_HEAD_STEP = 8  # fused kernels want a multiple of it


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

    def reshaped(self, convert: Callable[[Tensor, tuple[int, ...], int], Tensor]) -> "Attention":
        """As fused kernels want it: 4-D, with nothing broadcast and one head size.

        `convert(operand, batch, width)` gives an operand the query's batch and that head size.
        """
        batch, width = self.query.shape[:-2], max(self.query.shape[-1], self.value.shape[-1])
        query, key, value = (convert(each, batch, width + -width % _HEAD_STEP) for each in self[:3])
        mask = None if self.mask is None else _in_4d(self.mask[(None,) * (self.query.ndim - self.mask.ndim)])
        scale = scale_of(self.query, self.scale)
        return Attention(_in_4d(query), _in_4d(key), _in_4d(value), mask, 0.0, self.causal, scale, False)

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


def _in_4d(tensor: Tensor) -> Tensor:
    """The first dimension stays the batch, and any others before the last two become the heads."""
    return tensor[None, None] if tensor.ndim == 2 else tensor.reshape(len(tensor), -1, *tensor.shape[-2:])


def _padded(operand: Tensor, batch: tuple[int, ...], width: int) -> Tensor:
    length, head = operand.shape[-2:]
    if operand.shape == (*batch, length, width) and operand.is_contiguous() and operand.data_ptr() % ALIGNMENT == 0:
        return operand
    out = (operand.new_empty if head == width else operand.new_zeros)((*batch, length, width))
    if batch:  # each head of keys or values serves a group of query heads
        out.unflatten(-3, (operand.shape[-3], -1))[..., :head] = operand.unsqueeze(-3)
    else:
        out[:, :head] = operand
    return out


def _like_padded(operand: Tensor, batch: tuple[int, ...], width: int) -> Tensor:
    """Its sizes with no memory behind them, which is all that a support check needs."""
    return operand.new_empty(width).expand(*batch, operand.shape[-2], width)


def _why_not_reshaped(call: Attention) -> str | None:
    if not _private.math_sdp_enabled():  # then stock's error is what the user has asked for
        return "the math kernel, which it replaces, is switched off"
    query, key, value = call[:3]
    if query.ndim == 4 and query.shape[:2] == key.shape[:2] and query.shape[3] == value.shape[3]:
        is_fit = query.shape[3] % _HEAD_STEP == 0 and all(each.stride(3) == 1 for each in call[:3])
        return "the operands have that shape already" if is_fit else None
    heads = math.prod(query.shape[1:-2])
    if call.mask is not None and math.prod(call.mask.shape[1 - query.ndim : -2]) not in (1, heads):
        return "the mask would have to be copied for each head"
    return None


def attention_route(takes: Callable[[Attention], bool | str]) -> Callable[[Callable[[Attention], Tensor]], None]:
    def supports(call: Attention) -> bool | str:
        is_positive = scale_of(call.query, call.scale) > 0
        return takes(call) if is_positive else "fused kernels scale after they mask, and need a positive scale"

    def copy_supported(*args: Any) -> bool | str:
        if all(tensor.is_contiguous() for tensor in args[:3]):
            return "the operands are contiguous already"
        return supports(Attention(*args).contiguous())

    def reshaping_supported(*args: Any) -> bool | str:
        call = Attention(*args)
        return _why_not_reshaped(call) or supports(call.reshaped(_like_padded))

    def add(fn: Callable[[Attention], Tensor]) -> None:
        direct = route(ATTENTION.name, supports=lambda *args: supports(Attention(*args)), name=fn.__name__)
        direct(lambda *args: fn(Attention(*args)))
        copying = route(ATTENTION.name, supports=copy_supported, name=f"{fn.__name__}_contiguous")
        copying(lambda *args: fn(Attention(*args).contiguous()))

        @route(ATTENTION.name, supports=reshaping_supported, name=f"{fn.__name__}_reshaped")
        def reshaping(*args: Any) -> Tensor:
            call = Attention(*args)
            return fn(call.reshaped(_padded))[..., : call.value.shape[-1]].reshape(*call.query.shape[:-1], -1)

    return add


def flash_supported(call: Attention) -> bool | str:
    query, key, value = call[:3]
    if query.is_cuda:
        # The kernel's causal mask is aligned at the bottom right, and the public function's at the top left.
        if query.shape[-1] % _HEAD_STEP or (call.causal and query.shape[-2] != key.shape[-2]):
            return "the head size is no multiple of 8, or the causal mask is not square"
        return call.torch_allows(_cuda.can_use_flash_attention)
    if not (query.is_cpu and _private.flash_sdp_enabled()):
        return "it is switched off, or not for this device"
    if query.ndim != 4 or query.shape[0] != key.shape[0] or query.shape[-1] != value.shape[-1]:
        return "the operands are not 4-D with one batch and head size"
    if (query.shape[1] != key.shape[1] and not call.grouped) or any(t.stride(-1) != 1 for t in (query, key, value)):
        return "heads are broadcast, or not dense"
    return call.mask is None or call.mask.dtype in (torch.bool, query.dtype) or "the mask has another dtype"


@attention_route(flash_supported)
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
    mask = call.additive_mask()
    out: Tensor = _private.cudnn_attention(*call[:3], mask, False, 0.0, call.causal, scale=call.scale)[0]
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
    out: Tensor = _private.math_attention(*call[:3], mask, scale=call.scale, enable_gqa=call.grouped)[0]
    return out
