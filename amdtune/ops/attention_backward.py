"""The backward pass of torch's fused attention, which only a dispatch mode sees.

attention_backward(grad_output, query, key, value, out, logsumexp, attn_mask, is_causal, scale, kernel)

`kernel` is "flash", "efficient" or "cudnn". An op has one result, so the three gradients lie side by side, in one row
for each head of the keys.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune.ops import switches
from amdtune.ops.attention import ATTENTION, scale_of
from amdtune.ops.attention_training import fused_forward, require_dialect
from amdtune.ops.base import Cases, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin
from amdtune.ops.pieces import Piece, Share, cut
from amdtune.ops.training import Step, TrainingOp, steps

_SCORES_AT_ONCE = 2**23
_PACKED = "its sequences are packed"
_BY_POSITION = (0, 2, 1, 3)  # the order in which the fused kernels store their results


class Backward(NamedTuple):
    """The arguments, as tensors or as specs."""

    grad: Any
    query: Any
    key: Any
    value: Any
    out: Any
    logsumexp: Any  # its padding and its base vary with the kernel and the build
    mask: Any
    causal: bool
    scale: float | None
    kernel: str

    @property
    def widths(self) -> list[int]:
        """Of the three gradients, within a row of the result."""
        return [math.prod(each.shape[1:]) // self.key.shape[1] for each in self[1:4]]

    def forward_specs(self) -> tuple[Any, ...]:
        return *self[1:4], self.mask, 0.0, self.causal, self.scale, self.query.shape[1] != self.key.shape[1]

    def natural_logsumexp(self) -> Tensor:
        return require_dialect(self.kernel, self.query).read(self.logsumexp, self.query.shape[2])

    def joined(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.reshape(*self.key.shape[:2], -1) for each in gradients[:3]], -1)

    def split(self, joined: Tensor) -> tuple[Tensor | None, ...]:
        """As stock's operator returns them."""
        gradients = []
        for part, like in zip(joined.split_with_sizes(self.widths, -1), self[1:4], strict=True):
            like_input = like.is_cuda and self.kernel != "efficient"
            out = torch.empty_like(like) if like_input else like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)
            by_group = out.unflatten(1, (joined.shape[1], -1))
            by_group.copy_(part.view(by_group.shape))
            gradients.append(out)
        return *gradients, *[None] * (self.kernel == "efficient")

    def in_chunks(self, dtype: torch.dtype, product: Callable[[Tensor, Tensor], Tensor] = torch.bmm) -> Tensor:
        """From the operands alone, a few queries at a time. `product` takes `dtype`, and gives at least fp32."""
        (batch, heads, keys, _), queries, scale = self.key.shape, self.query.shape[2], scale_of(self.query, self.scale)
        key, value = (each.to(dtype).flatten(0, 1) for each in (self.key, self.value))
        joined = key.new_zeros((len(key), sum(self.widths)), dtype=torch.promote_types(dtype, torch.float32))
        shapes = (-1, queries, key.shape[-1]), key.shape[1:], value.shape[1:]
        parts = zip(joined.split_with_sizes(self.widths, -1), shapes, strict=True)
        to_query, to_key, to_value = (part.unflatten(-1, shape) for part, shape in parts)
        step = max(1, _SCORES_AT_ONCE // (batch * self.query.shape[1] * keys))
        for start in range(0, queries, step):
            rows, seen = slice(start, start + step), slice(start + step if self.causal else keys)
            # The query heads of a group become more rows.
            query, grad = (t[:, :, rows].to(dtype).reshape(len(key), -1, t.shape[3]) for t in (self.query, self.grad))
            shares = self._shares(product(query, key[:, seen].mT).mul_(scale), rows)
            scores = product(grad, value[:, seen].mT).mul_(shares)
            scores = scores.addcmul_(shares, scores.sum(-1, keepdim=True), value=-1).to(dtype)
            to_query[:, :, rows] = product(scores, key[:, seen]).mul_(scale).unflatten(1, (to_query.shape[1], -1))
            to_key[:, seen].add_(product(scores.mT, query), alpha=scale)
            to_value[:, seen] += product(shares.to(dtype).mT, grad)
        return joined.view(batch, heads, -1)  # type: ignore[no-any-return]

    def _shares(self, scores: Tensor, rows: slice) -> Tensor:
        """The softmax of these rows' scores."""
        by_head = scores.view(*self.query.shape[:2], -1, scores.shape[-1])
        if self.causal:
            future = scores.new_ones(by_head.shape[-2:], dtype=torch.bool).triu_(rows.start + 1)
            by_head.masked_fill_(future, -math.inf)
        if self.mask is None:
            return scores.softmax(-1)
        by_head += self.mask.expand(*self.query.shape[:3], self.key.shape[2])[:, :, rows, : scores.shape[-1]]
        return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)


@functools.cache
def _idle_random_state(kernel: str, dtype: torch.dtype, device: torch.device) -> Any:
    """What the forward pass hands to backward without dropout. Its form varies with the build."""
    head = torch.zeros(1, 1, 32, 64, dtype=dtype, device=device)
    return fused_forward(kernel, head, head, head, None, False, None)[
        slice(2, 4) if kernel == "efficient" else slice(6, 8)
    ]


def _stock(*args: Any) -> Tensor:
    call = Backward(*args)
    if call.query.is_cpu:
        return call.joined(
            _private.cpu_flash_backward(*call[:6], 0.0, call.causal, attn_mask=call.mask, scale=call.scale)
        )
    state = _idle_random_state(call.kernel, call.query.dtype, call.query.device)
    lengths = None, None, call.query.shape[2], call.key.shape[2]
    if call.kernel == "cudnn":
        return call.joined(
            _private.cudnn_backward(*call[:6], *state, call.mask, *lengths, 0.0, call.causal, scale=call.scale)
        )
    if call.kernel == "flash":
        return call.joined(_private.flash_backward(*call[:6], *lengths, 0.0, call.causal, *state, scale=call.scale))
    options = 0.0, [True, True, True, False], call.causal
    return call.joined(
        _private.efficient_backward(*call[:4], call.mask, *call[4:6], *state, *options, scale=call.scale)
    )


class AttentionBackward(TrainingOp):
    may_return_a_slice = True
    fp32_rtol = 2e-5

    def reference(self, *args: Any) -> Tensor:
        return Backward(*args).in_chunks(wide_dtype(args[0]))

    def piece(self, share: Share, *args: Any) -> Piece:
        call = Backward(*args)
        part, group = share(call.key.shape[1]), call.query.shape[1] // call.key.shape[1]
        heads = slice(part.start * group, part.stop * group)
        operands = call.grad[:, heads], call.query[:, heads], call.key[:, part], call.value[:, part]
        return Piece(-2, part, (*operands, call.out[:, heads], None, cut(call.mask, -3, heads), *call[7:]))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[2].shape[:2], sum(Backward(*specs).widths))

    def obstacle(self, *specs: Any) -> str | None:
        call = Backward(*specs)
        if call.query.ndim != 4 or call.query.shape[0] != call.key.shape[0] or call.query.shape[1] % call.key.shape[1]:
            return "the shapes do not fit"
        if any(n > 1 and not step for each in call[1:6] for n, step in zip(each.shape, each.strides, strict=True)):
            return "an operand is broadcast"
        if call.kernel == "flash" and call.causal and call.query.shape[2] != call.key.shape[2]:
            return "its causal mask may be aligned at the bottom right"
        return ATTENTION.obstacle(*call.forward_specs())

    def kin(self, *specs: Any) -> Kin:
        fixed, sizes = ATTENTION.kin(*Backward(*specs).forward_specs())
        return Kin((*fixed, specs[0].layout(), specs[-1]), sizes)

    def condition(self, *args: Any) -> None:
        call = Backward(*args)
        out, logsumexp = fused_forward(call.kernel, *call[1:4], *call[6:9])[:2]
        call.out.copy_(out)
        call.logsumexp.copy_(logsumexp)

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return ATTENTION.switches(device_type, dtype)

    def work(self, *specs: Any) -> int:
        return math.prod([5, *specs[1].shape, specs[2].shape[2]])

    def awkward_cases(self, t: str) -> Cases:
        query, key = (spec(t, 2, 3, length, 40, order=_BY_POSITION) for length in (64, 80))
        sums, fastest = spec("float32", 2, 3, 64), "efficient" if t == "float32" else "flash"
        yield "causal", *[query] * 5, sums, None, True, 0.3, fastest
        yield "masked", query, query, key, key, query, sums, spec(t, 2, 3, 64, 80), False, None, "efficient"


ATTENTION_BACKWARD = AttentionBackward("attention_backward", _stock)


def _step(args: Sequence[Any], dropout_p: float, obstacle: str | None = None) -> Step:
    call = Backward._make(args)
    return Step(ATTENTION_BACKWARD, call, call.split, "dropout draws random numbers" if dropout_p else obstacle)


@steps(_private.cpu_flash_backward)
def _cpu_flash(*args: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Step:
    dropout_p, causal = args[6:]
    return _step((*args[:6], attn_mask, causal, scale, "flash"), dropout_p)


@steps(_private.flash_backward)
def _flash(*args: Any, scale: float | None = None) -> Step:
    lengths, _, _, _, dropout_p, causal = args[6:12]
    return _step((*args[:6], None, causal, scale, "flash"), dropout_p, None if lengths is None else _PACKED)


@steps(_private.efficient_backward)
def _efficient(*args: Any, scale: float | None = None) -> Step:
    mask, out, logsumexp, _, _, dropout_p, wanted, *causal = args[4:]
    obstacle = "the mask needs a gradient" if wanted[3] else None
    return _step((*args[:4], out, logsumexp, mask, any(causal), scale, "efficient"), dropout_p, obstacle)


@steps(_private.cudnn_backward)
def _cudnn(*args: Any, scale: float | None = None) -> Step:
    mask, lengths, _, _, _, dropout_p, causal = args[8:]
    return _step((*args[:6], mask, causal, scale, "cudnn"), dropout_p, None if lengths is None else _PACKED)
