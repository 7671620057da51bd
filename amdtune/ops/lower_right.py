"""Attention whose causal mask is aligned at the bottom right, as a block of new tokens on a cache needs it.

attention_lower_right has the arguments of scaled_dot_product_attention. There is no mask, and `is_causal` is True.
"""

from typing import Any

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops import tokens
from amdtune.ops.attention import ATTENTION, Attention, bind_fused
from amdtune.ops.base import Args, Bound, Cases, spells
from amdtune.ops.cases import spec
from amdtune.ops.pieces import Piece, Share
from amdtune.ops.spec import TensorSpec


def with_mask(*args: Any) -> Args:
    """The same call as plain attention. It takes tensors or specs."""
    query, key, value, _, dropout_p, _, *rest = args
    queries, keys = query.shape[-2], key.shape[-2]
    room = keys + -keys % 16  # fused kernels want aligned rows
    if isinstance(query, Tensor):
        mask: Any = query.new_ones((queries, room), dtype=torch.bool).tril_(keys - queries)[:, :keys]
    else:
        mask = TensorSpec((queries, keys), (room, 1), "bool")
    return query, key, value, mask, dropout_p, False, *rest


class LowerRight(Attention):
    autocast = "varies"

    def reference(self, *args: Any) -> Tensor:
        return ATTENTION.reference(*with_mask(*args))

    def piece(self, share: Share, *args: Any) -> Piece:
        query, key, value, *rest = args
        part = share(query.shape[-2])
        seen = slice(key.shape[-2] - query.shape[-2] + part.stop)
        return Piece(-2, part, (query[..., part, :], key[..., seen, :], value[..., seen, :], *rest))

    def obstacle(self, *specs: Any) -> str | None:
        reason = super().obstacle(*specs)
        return reason or (None if specs[0].shape[-2] < specs[1].shape[-2] else "its first queries see no key")

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        query, key, *rest = super().resize(resize, *specs)
        return tokens.resize_dims(query, lambda size: min(size, key.shape[-2] - 1), -2), key, *rest

    def awkward_cases(self, t: str) -> Cases:
        for name, queries, keys, kv_heads in [("draft", 5, 77, 2), ("chunk", 70, 101, 4)]:
            query, key = spec(t, 1, 4, queries, 64, order=(0, 2, 1, 3)), spec(t, 1, kv_heads, keys, 64)
            yield name, query, key, key, None, 0.0, True, None, kv_heads != 4

    def tidy_cases(self, t: str) -> Cases:
        query, key = (spec(t, 2, 4, length, 128, order=(0, 2, 1, 3)) for length in (256, 384))
        yield "long", query, key, key, None, 0.0, True, None, False


def _stock(*args: Any) -> Tensor:
    query, key, value, _, dropout_p, _, scale, grouped = args
    return _private.attend_lower_right(query, key, value, dropout_p, scale, grouped)


LOWER_RIGHT = LowerRight("attention_lower_right", _stock)
spells(_stock)(lambda *args: Bound(LOWER_RIGHT, args))


@spells(_private.flash_attention, inside=ATTENTION.name)
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Bound:
    """This kernel aligns its causal mask at the bottom right."""
    bound = bind_fused(query, key, value, dropout_p, is_causal, scale=scale)
    return bound._replace(op=LOWER_RIGHT) if is_causal and query.shape[-2] != key.shape[-2] else bound
