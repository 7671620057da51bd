"""The forward pass of torch's fused attention when backward will follow, which only a dispatch mode sees.

attention_training(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, kernel)

`kernel` is "flash", "efficient" or "cudnn". The call's one statistic is the natural log-sum-exp of each query's scores.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune.ops import switches
from amdtune.ops.attention import ATTENTION, bind_fused, repeat_heads, scale_of
from amdtune.ops.base import Args, Cases, wide_dtype
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin
from amdtune.ops.pieces import Piece, Share
from amdtune.ops.training import Step, TrainingOp, steps

_SCORES_AT_ONCE = 2**23
_LENGTHS = slice(4, 6)  # among the results of the flash and cuDNN operators


def fused_forward(kernel: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: Any) -> Any:
    if query.is_cpu:
        return _private.cpu_flash_attention(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
    if kernel == "flash":
        return _private.flash_attention(query, key, value, 0.0, causal, scale=scale)
    if kernel == "cudnn":
        return _private.cudnn_attention(query, key, value, mask, True, 0.0, causal, scale=scale)
    mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return _private.efficient_attention(query, key, value, mask, True, 0.0, causal, scale=scale)


class Dialect(NamedTuple):
    """How one of torch's kernels writes the log-sum-exp. That varies with the kernel and the build."""

    unit: float  # of its logarithm, in natural ones
    step: int  # its rows are padded to a multiple of this
    ndim: int
    others: Sequence[Any]  # the operator's further results, without dropout

    def read(self, written: Tensor, queries: int) -> Tensor:
        natural = written.flatten(2)[..., :queries]
        return natural if self.unit == 1 else natural * self.unit

    def write(self, natural: Tensor) -> Tensor:
        written = natural.contiguous() if self.unit == 1 else natural.contiguous() / self.unit
        if padding := -natural.shape[2] % self.step:
            written = F.pad(written, (0, padding), value=math.inf)
        return written if self.ndim == 3 else written[..., None]


@functools.cache
def dialect_of(kernel: str, dtype: torch.dtype, device: torch.device) -> Dialect | None:
    """From a call whose 16 scores are all 2. None if its answer is of no known kind."""
    query, key = (torch.full((1, 1, length, 64), 0.5, dtype=dtype, device=device) for length in (3, 16))
    _, written, *others = fused_forward(kernel, query, key, key, None, False, None)
    unit = (2 + math.log(16)) / float(written.flatten()[0])
    known = [each for each in (1, math.log(2)) if math.isclose(unit, each, rel_tol=0.01)]
    if not known or written.shape[:2] != (1, 1) or written.shape[3:] not in ((), (1,)):
        return None
    return Dialect(known[0], 1 if written.shape[2] == 3 else written.shape[2], written.ndim, others)


def require_dialect(kernel: str, query: Tensor) -> Dialect:
    if (dialect := dialect_of(kernel, query.dtype, query.device)) is None:
        raise ValueError(f"the log-sum-exp of torch's {kernel} kernel is of an unknown kind")
    return dialect


def _logsumexp(*args: Any) -> tuple[Tensor]:
    query, key, _, _, _, causal, scale = args[:7]
    key, parts = repeat_heads(key.to(wide_dtype(query)), query.shape[1]), []
    step = max(1, _SCORES_AT_ONCE // math.prod(key.shape[:3]))
    for start in range(0, query.shape[2], step):
        scores = (query[:, :, start : start + step].to(key.dtype) @ key.mT).mul_(scale_of(query, scale))
        if causal:
            scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(start + 1), -math.inf)
        parts.append(scores.logsumexp(-1))
    return (torch.cat(parts, -1),)


class AttentionInTraining(TrainingOp):
    fp32_rtol = ATTENTION.fp32_rtol
    statistics = staticmethod(_logsumexp)
    statistics_dtype = staticmethod(lambda dtype, *_: torch.promote_types(dtype, torch.float32))

    def wants_statistics(self, *args: Any) -> bool:
        return True

    def reference(self, *args: Any) -> Tensor:
        return ATTENTION.reference(*args[:-1])

    def piece(self, share: Share, *args: Any) -> Piece:
        piece = ATTENTION.piece(share, *args[:-1])
        return piece._replace(args=(*piece.args, args[-1]))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return ATTENTION.result_shape(*specs[:-1])

    def obstacle(self, *specs: Any) -> str | None:
        query, key, _, mask, _, causal = specs[:6]
        if mask:
            return "it has a mask, and kernels differ in what they save for a query that sees nothing"
        if query.ndim != 4 or query.shape[0] != key.shape[0]:
            return "the shapes do not fit"
        if specs[-1] == "flash" and causal and query.shape[2] != key.shape[2]:
            return "its causal mask may be aligned at the bottom right"
        return ATTENTION.obstacle(*specs[:-1])

    def kin(self, *specs: Any) -> Kin:
        fixed, sizes = ATTENTION.kin(*specs[:-1])
        return Kin((*fixed, specs[-1]), sizes)

    def condition(self, *args: Any) -> None:
        ATTENTION.condition(*args[:-1])

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return ATTENTION.switches(device_type, dtype)

    def work(self, *specs: Any) -> int:
        return ATTENTION.work(*specs[:-1])

    def awkward_cases(self, t: str) -> Cases:
        query, key = (spec(t, 2, 3, length, 40, order=(0, 2, 1, 3)) for length in (70, 77))
        yield "cross", query, key, key, None, 0.0, False, None, False, "efficient"
        yield (
            "causal",
            *[spec(t, 1, 2, 96, 64)] * 3,
            None,
            0.0,
            True,
            0.3,
            False,
            "efficient" if t == "float32" else "flash",
        )


def _stock(*args: Any) -> Tensor:
    out: Tensor = fused_forward(args[-1], *args[:4], *args[5:7])[0]
    return out


ATTENTION_TRAINING = AttentionInTraining("attention_training", _stock)


def _step(kernel: str, args: Args, wants_debug_mask: bool = False) -> Step | None:
    query, key = args[:2]
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in args[:3])):
        return None

    def unpack(results: tuple[Tensor, Tensor]) -> Sequence[Any] | None:
        if (dialect := dialect_of(kernel, query.dtype, query.device)) is None:
            return None
        others = [each.detach() if isinstance(each, Tensor) else each for each in dialect.others]
        whole = [results[0], dialect.write(results[1]), *others]
        if len(whole) > _LENGTHS.stop:
            whole[_LENGTHS] = query.shape[2], key.shape[2]
        return whole

    return Step(ATTENTION_TRAINING, (*args, kernel), unpack, "it returns its scores" if wants_debug_mask else None)


@steps(_private.cpu_flash_attention)
def _cpu_flash(*args: Any, **options: Any) -> Step | None:
    return _step("flash", bind_fused(*args, **options).args)


@steps(_private.flash_attention)
def _flash(*args: Any, scale: float | None = None) -> Step | None:
    return _step("flash", bind_fused(*args[:5], scale=scale).args, any(args[5:]))


def _with_bias(kernel: str) -> Callable[..., Step | None]:
    def bind(*args: Any, scale: float | None = None) -> Step | None:
        mask, wants_logsumexp = args[3:5]
        bound = bind_fused(*args[:3], *args[5:7], attn_mask=mask, scale=scale)
        return _step(kernel, bound.args, any(args[7:])) if wants_logsumexp else None

    return bind


steps(_private.efficient_attention)(_with_bias("efficient"))
steps(_private.cudnn_attention)(_with_bias("cudnn"))
