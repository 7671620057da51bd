"""scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune.ops import switches, tokens
from amdtune.ops.base import Args, Autocast, Bound, Cases, Op, as_float, broadcasts_to, spells, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, freed
from amdtune.ops.pieces import Piece, Share, cut

_SCORES_AT_ONCE = 2**24  # the reference works in chunks: all scores of a video model would not fit in memory


def scale_of(query: Any, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Keys or values for grouped queries, one head for each query head."""
    return tensor if tensor.shape[-3] == heads else tensor.repeat_interleave(heads // tensor.shape[-3], -3)


class Attention(Op):
    autocast: Autocast = "lower"
    may_return_a_slice = True  # where stock pads the heads
    fp32_rtol = 2e-5

    def reference(self, *args: Any) -> Tensor:
        query, key, value, mask, _, causal, scale, grouped = args
        wide = wide_dtype(query)
        key, value = key.to(wide), value.to(wide)
        if grouped:
            key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
        queries, keys = query.shape[-2], key.shape[-2]
        step = max(1, _SCORES_AT_ONCE // (math.prod(query.shape[:-2]) * keys))
        chunks = []
        for start in range(0, queries, step):
            scores = query[..., start : start + step, :].to(wide) @ key.mT * scale_of(query, scale)
            if causal:
                future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(start + 1)
                scores.masked_fill_(future, -math.inf)
            if mask is not None:
                rows = mask.expand(*mask.shape[:-2], queries, keys)[..., start : start + step, :]
                scores = scores + (torch.where(rows, 0.0, -math.inf) if mask.dtype == torch.bool else rows)
            nothing_visible = scores.amax(-1, keepdim=True) == -math.inf
            chunks.append(scores.softmax(-1).masked_fill_(nothing_visible, 0) @ value)
        return torch.cat(chunks, -2)

    def piece(self, share: Share, *args: Any) -> Piece:
        query, key, value, mask, dropout_p, causal, *rest = args
        part = share(query.shape[-2])
        if causal:
            mask = query.new_ones((part.stop - part.start, key.shape[-2]), dtype=torch.bool).tril_(part.start)
        else:
            mask = cut(mask, -2, part)
        return Piece(-2, part, (query[..., part, :], key, value, mask, dropout_p, False, *rest))

    def kin(self, *specs: Any) -> Kin:
        query, key, _, mask, _, causal = specs[:6]
        queries, keys = query.shape[-2], key.shape[-2]
        operands = (freed(spec, [spec.ndim - 2, *[0] * (spec.ndim > 2)]) for spec in specs[:3])
        masked = mask and freed(mask, [0, mask.ndim - 2, mask.ndim - 1])
        rows = queries if queries <= tokens.EXACT_UP_TO else "*"
        fixed = *operands, masked, *self.fold(*specs)[4:], rows, causal and queries == keys
        return Kin(fixed, (math.prod(query.shape[:-2]), queries, keys))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:-1], specs[2].shape[-1])

    def obstacle(self, *specs: Any) -> str | None:
        query, key, value, mask, dropout_p, causal, _, grouped = specs
        if dropout_p:
            return "dropout draws random numbers"
        if not query.ndim == key.ndim == value.ndim >= 2 + grouped or key.shape[:-1] != value.shape[:-1]:
            return "the shapes do not fit"
        batch_end = -3 if grouped else -2
        if any(n not in (1, m) for n, m in zip(key.shape[:batch_end], query.shape, strict=False)):
            return "the queries are broadcast"
        if mask and (causal or mask.ndim < 2 or not broadcasts_to(mask, (*query.shape[:-1], key.shape[-2]))):
            return "the mask does not fit"
        return super().obstacle(*specs)

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        query, key, value = (tokens.resize_dims(spec, resize, -2) for spec in specs[:3])
        if specs[5] and query.shape[-2] == key.shape[-2] and specs[0].shape[-2] != specs[1].shape[-2]:
            # Other kernels serve a causal mask that is not square, so it must not become square here.
            query = tokens.resize_dims(query, lambda size: size - 2, -2)
        return query, key, value, specs[3] and tokens.resize_dims(specs[3], resize, -2, -1), *specs[4:]

    def fold(self, *specs: Any) -> Args:
        query, key = specs[:2]
        grouped = specs[7] and query.shape[-3] != key.shape[-3]
        return *specs[:6], float(f"{scale_of(query, specs[6]):.9g}"), grouped

    def condition(self, *args: Any) -> None:
        query, _, _, mask, _, _, scale, _ = args
        if scale != 0:  # sharp attention: a flat one averages the values, and any error, away
            query.mul_(min(100, 2 / (abs(scale_of(query, scale)) * math.sqrt(query.shape[-1]))))
        if mask is not None and mask.is_floating_point():
            mask.copy_(mask.masked_fill(mask < -1, -math.inf))
        if mask is not None and mask.shape[-2] > 1:  # a query that sees no key gives zeros
            mask[..., 0, :] = -math.inf if mask.is_floating_point() else False

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        reduced = switches.REDUCED_FP32.get((device_type, "matmul"))
        found = switches.ATTENTION + switches.ROCM_ATTENTION * (device_type == "cuda")
        return [*found, reduced] if reduced and dtype == torch.float32 else found

    def work(self, *specs: Any) -> int:
        return math.prod([2, *specs[0].shape, specs[1].shape[-2]])

    def awkward_cases(self, t: str) -> Cases:
        def attention(name: str, queries: int, keys: int, head: int, **options: Any) -> tuple[Any, ...]:
            order, kv_heads = options.get("order"), options.get("kv_heads", 4)
            query = spec(t, options.get("batch", 1), 4, queries, head, order=order)
            key = spec(t, options.get("batch", 1), kv_heads, keys, head, order=order)
            value = key.resized((*key.shape[:3], options.get("value_head", head)))
            flags = options.get("causal", False), options.get("scale"), kv_heads != 4
            return name, query, key, value, options.get("mask"), 0.0, *flags

        yield attention("transposed", 128, 128, 64, order=(0, 2, 1, 3))
        yield attention("causal_grouped", 150, 150, 32, causal=True, kv_heads=2)
        yield attention("causal_not_square", 9, 70, 64, causal=True)
        yield attention("causal_one_query", 1, 33, 64, causal=True)
        yield attention("cross", 50, 77, 40, scale=0.3, batch=2, value_head=24)
        yield attention("bool_mask", 35, 83, 64, mask=spec("bool", 2, 1, 35, 83), batch=2)
        yield attention("additive_mask", 40, 144, 128, mask=spec(t, 40, 144))
        yield attention("decode", 1, 523, 64, kv_heads=1, order=(0, 2, 1, 3))
        yield attention("masked_decode", 1, 300, 128, kv_heads=2, mask=spec("bool", 1, 1, 1, 300))
        yield attention("wide_head", 70, 70, 512, kv_heads=1)

    def tidy_cases(self, t: str) -> Cases:
        for causal in (False, True):
            for name, length, head in [("long", 256, 128), ("short", 72, 96)]:
                heads = spec(t, 2, 4, length, head, order=(0, 2, 1, 3))
                yield name + "_causal" * causal, heads, heads, heads, None, 0.0, causal, None, False


def _stock(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)


ATTENTION = Attention("scaled_dot_product_attention", _stock)


@spells(F.scaled_dot_product_attention, _private.aten.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Bound:
    scale = None if scale is None else as_float(scale)
    return Bound(ATTENTION, (query, key, value, attn_mask, as_float(dropout_p), is_causal, scale, enable_gqa))


# The kernels that a dispatch mode meets in place of the public function, except in inference mode.


@spells(_private.cpu_flash_attention, inside=ATTENTION.name)
def bind_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Bound:
    grouped = query.shape[1:2] != key.shape[1:2]
    return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


@spells(_private.efficient_attention, _private.cudnn_attention, inside=ATTENTION.name)
def _with_bias(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Bound:
    return bind_fused(query, key, value, dropout_p, is_causal, attn_mask=attn_bias, scale=scale)
