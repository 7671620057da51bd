"""Attention as programs write it by hand for chips with no fused kernel: products and a softmax, slice by slice.

It has the arguments and the candidates of `scaled_dot_product_attention`. Only its stock differs, and with it the time
that a candidate must beat.
"""

import math
from typing import Any

import torch
from torch import Tensor

from amdtune.ops.attention import ATTENTION, Attention, scale_of
from amdtune.ops.base import Bound, Cases, spells
from amdtune.ops.cases import spec

_SCORES_AT_ONCE = 2**26


class SlicedAttention(Attention):
    may_return_a_slice, served_as = False, ATTENTION.name

    def obstacle(self, *specs: Any) -> str | None:
        query, key, _, mask, _, causal, _, grouped = specs
        if mask or causal or grouped or query.ndim != 4 or query.shape[:2] != key.shape[:2]:
            return "it has a mask, or its operands are not 4-D with the same heads"
        return super().obstacle(*specs)

    def awkward_cases(self, t: str) -> Cases:
        query, key = (spec(t, 2, 3, length, 40, order=(0, 2, 1, 3)) for length in (50, 77))
        yield "cross", query, key, key, None, 0.0, False, 0.3, False

    def tidy_cases(self, t: str) -> Cases:
        return ()


def _stock(*args: Any) -> Tensor:
    """The heads of the result lie side by side, as the next layer wants them."""
    (batch, heads, queries, _), keys = args[0].shape, args[1].shape[2]
    query, key, value = (operand.flatten(0, 1) for operand in args[:3])
    out: Tensor = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
    step = math.ceil(_SCORES_AT_ONCE / (batch * heads * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = torch.baddbmm(query.new_empty(()), query[:, rows], key.mT, beta=0, alpha=scale_of(query, args[6]))
        out[:, :, rows] = torch.bmm(scores.softmax(-1), value).unflatten(0, (batch, heads))
    return out


SLICED_ATTENTION = SlicedAttention("sliced_attention", _stock)


@spells(_stock)
def _bind(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Bound:
    return Bound(SLICED_ATTENTION, (query, key, value, *options))
