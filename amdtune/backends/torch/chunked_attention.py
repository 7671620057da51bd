"""The math kernel's attention, a few scores at a time. It takes any call, on any chip."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.backends import own_kernels
from amdtune.backends.torch.attention import Attention
from amdtune.backends.torch.routes import blocks, route
from amdtune.ops.attention import ATTENTION, scale_of
from amdtune.ops.attention_backward import ATTENTION_BACKWARD, Backward
from amdtune.ops.lower_right import LOWER_RIGHT, with_mask

_GPU_SCORES, _CPU_SCORES = 2**24, 2**19  # at once: enough to fill a GPU, and few enough for a CPU's cache
_CAUSAL_QUERIES = 128  # at once. They skip the keys after the last of them, as a fused kernel's tile does


def supported(*args: Any) -> bool | str:
    query, key, value, mask = args[:4]
    if not _private.math_sdp_enabled():
        return "the math kernel is switched off"
    masks = (torch.bool, torch.float32, query.dtype)
    if not query.dtype == key.dtype == value.dtype or (mask is not None and mask.dtype not in masks):
        return "the operands differ in dtype"
    return query.numel() * key.shape[-2] >= own_kernels.LEAST_MULTIPLY_ADDS or "the call is too small to gain"


@route(ATTENTION.name, supports=supported)
def chunked(*args: Any) -> Tensor:
    call = Attention(*args)
    query, key, value, mask = call[:4]
    keys, scale = key.shape[-2], scale_of(query, call.scale)
    out = target = query.new_empty((*query.shape[:-1], value.shape[-1]))
    mask = None if mask is None else mask.expand(*query.shape[:-1], keys)
    if call.grouped:  # the query heads of a group become one more dimension, along which the keys are broadcast
        groups = key.shape[-3], -1
        query, target = query.unflatten(-3, groups), out.unflatten(-3, groups)
        key, value, mask = key.unsqueeze(-3), value.unsqueeze(-3), None if mask is None else mask.unflatten(-3, groups)
    batch, wide = query.shape[:-2], torch.promote_types(query.dtype, torch.float32)
    key, value = key.expand(*batch, -1, -1), value.expand(*batch, -1, -1)

    room = (_CPU_SCORES if query.is_cpu else _GPU_SCORES) // keys
    chunks = [rows for (rows,) in blocks(query.shape[-2:-1], min(room, _CAUSAL_QUERIES) if call.causal else room)]
    for heads in blocks(batch, room // (chunks[0].stop + key.shape[-1] + value.shape[-1])):
        wide_key, wide_value = key[heads].to(wide), value[heads].to(wide)
        for rows in chunks:
            here, seen = (*heads, rows), min(rows.stop, keys) if call.causal else keys
            scores = (query[here].to(wide) * scale) @ wide_key[..., :seen, :].mT
            if call.causal:
                _hide_future(scores[..., rows.start :])
            elif mask is not None:
                scores = scores.where(mask[here], -math.inf) if mask.dtype == torch.bool else scores.add_(mask[here])
            sees_nothing = scores.amax(-1, keepdim=True) == -math.inf
            scores = scores.softmax(-1)
            target[here] = (scores @ wide_value[..., :seen, :]).masked_fill_(sees_nothing, 0)
            del scores
    return out


route(LOWER_RIGHT.name, supports=supported, name="chunked")(lambda *args: chunked(*with_mask(*args)))


@route(LOWER_RIGHT.name, supports=lambda *args: args[0].is_cuda or "stock builds the mask on a CPU")
def masked(*args: Any) -> Tensor:
    """With the mask written out, which lets torch choose another kernel."""
    return ATTENTION.stock(*with_mask(*args))


def _hide_future(scores: Tensor) -> None:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
    scores.masked_fill_(future, -math.inf)


@route(ATTENTION_BACKWARD.name, supports=lambda *args: supported(*Backward(*args).forward_specs()), name="chunked")
def chunked_backward(*args: Any) -> Tensor:
    """With products from the BLAS library, for chips on which the fused kernel's backward pass is slow or wrong."""
    dtype = args[0].dtype
    return Backward(*args).in_chunks(torch.promote_types(dtype, torch.float32)).to(dtype)


def _has_wide_sums(*args: Any) -> bool | str:
    if args[0].is_cpu or args[0].element_size() != 2:
        return "it needs 16-bit operands on a GPU"
    return supported(*Backward(*args).forward_specs())


@route(ATTENTION_BACKWARD.name, supports=_has_wide_sums)
def chunked_16bit(*args: Any) -> Tensor:
    """It rounds where a fused kernel does, so the products run on the matrix units."""
    dtype = args[0].dtype
    return Backward(*args).in_chunks(dtype, partial(torch.bmm, out_dtype=torch.float32)).to(dtype)
