"""On RDNA2 and the RX 7600, ComfyUI computes attention in slices. A fused kernel may take such a call whole."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.intercept.modes import route_call
from amdtune.intercept.stay import CURRENT
from amdtune.ops import SPELLINGS
from amdtune.ops.sliced_attention import SLICED_ATTENTION

_ATTENTION, _OVERRIDE = "comfy.ldm.modules.attention", "optimized_attention_override"  # ComfyUI's names


def with_our_attention(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of `transformer_options`. Another node's choice of attention goes first."""
    is_sliced = _is_sliced(import_module(_ATTENTION).optimized_attention)
    return {_OVERRIDE: _attend, **options} if is_sliced else options


def _is_sliced(attention: Callable[..., Tensor]) -> bool:
    return getattr(attention, "__name__", "") in ("attention_sub_quad", "attention_split")


def _attend(theirs: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    stay = CURRENT.get()
    if not _is_sliced(theirs) or stay is None or stay.kind != "function":
        return theirs(*args, **kwargs)
    if len(args) < 3 or any(type(operand) is not Tensor for operand in args[:3]):
        return theirs(*args, **kwargs)
    with _private.without_function_modes():
        if operands := _by_head(*args, **kwargs):
            heads = operands[0].shape[1]
            call = (*operands, None, 0.0, False, kwargs.get("scale"), False)
            spelling = SPELLINGS[SLICED_ATTENTION.stock]
            out: Tensor = route_call(stay, spelling, lambda *_: _split(theirs(*args, **kwargs), heads), call, {})
            return out if kwargs.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)
    return theirs(*args, **kwargs)


def _by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    *positional_options: Any,
    skip_reshape: bool = False,
    enable_gqa: bool = False,
    **_: Any,
) -> list[Tensor] | None:
    """None for a call that is left to ComfyUI."""
    precision = import_module(_ATTENTION).get_attn_precision(attn_precision, query.dtype)
    if mask is not None or enable_gqa or positional_options or precision not in (None, query.dtype):
        return None
    operands = query, key, value
    if any(operand.ndim != 3 + skip_reshape for operand in operands):
        return None
    return [_split(operand, heads) for operand in operands]


def _split(tensor: Tensor, heads: int) -> Tensor:
    if tensor.ndim == 4:
        return tensor
    batch, length, width = tensor.shape
    return tensor.view(batch, length, heads, width // heads).transpose(1, 2)
