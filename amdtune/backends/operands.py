"""How AMD's libraries take tensors, and why a call's operands do not suit them.

These libraries often read no strides and check no sizes, or abort. Each test here comes before any call into them.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from amdtune.backends.candidate import Kernel
from amdtune.backends.own_kernels import supports_unless
from amdtune.kernels.chip import Chip
from amdtune.kernels.views import is_contiguous
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.attention import scale_of

ATTENTION, LOWER_RIGHT = "scaled_dot_product_attention", "attention_lower_right"
VECTOR = 8  # elements that compiled kernels load at once
_HALVES = ("float16", "bfloat16")


def library_supports_unless(refusal: Callable[..., str | None], op: str, chip: Chip) -> Callable[..., bool | str]:
    """As `supports_unless`, for a kernel with 32-bit offsets."""

    def why_not(*specs: Any) -> str | None:
        return refusal(*specs) or why_too_large(OPS[op].result_shape(*specs), *specs)

    return supports_unless(why_not, op, chip)


def why_not_half(spec: TensorSpec) -> str | None:
    return None if spec.dtype in _HALVES else "it takes only float16 and bfloat16"


def why_not_alike(*specs: TensorSpec) -> str | None:
    return None if len({spec.dtype for spec in specs}) == 1 else "the tensors differ in dtype"


def why_unaligned(*specs: TensorSpec | None) -> str | None:
    return "a tensor is not aligned to 16 bytes" if any(spec and spec.offset for spec in specs) else None


def why_too_large(result_shape: tuple[int, ...], *args: Any) -> str | None:
    sizes = (max(arg.nbytes, arg.numel) for arg in args if isinstance(arg, TensorSpec))
    return "a tensor is too large for 32-bit offsets" if max(2 * math.prod(result_shape), *sizes) >= 2**31 else None


def why_not_parameters(x: TensorSpec, *parameters: TensorSpec | None) -> str | None:
    if not all(each and each.dtype == x.dtype and is_contiguous(each) for each in parameters):
        return "it needs its weight and any bias, dense and in the input's dtype"
    return why_unaligned(*parameters)


def why_not_vectors(x: TensorSpec, width: int) -> str | None:
    return f"the width is not a multiple of {VECTOR}" if width % VECTOR else why_unaligned(x)


def why_not_rows(x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> str | None:
    """Of a layer or RMS norm's arguments, whose last is eps."""
    return why_not_parameters(x, *rest[:-1]) or why_not_vectors(x, math.prod(shape))


def why_not_batched(a: TensorSpec, b: TensorSpec) -> str | None:
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2] or 0 in (*a.strides, *b.strides):
        return "it needs two batches of one shape, with no broadcast"
    return why_not_alike(a, b) or why_not_half(a)


def why_not_flash(query: TensorSpec, key: TensorSpec, value: TensorSpec, *options: Any) -> str | None:
    mask, _, causal, scale, grouped = options
    if mask or scale_of(query, scale) <= 0:
        return "it takes no mask, and only a positive scale"
    if query.ndim != 4 or key.shape != value.shape or query.shape[0] != key.shape[0]:
        return "it needs [batch, heads, length, head], with one batch size and one head size"
    if query.shape[1] % key.shape[1] or not (grouped or query.shape[1] == key.shape[1]):
        return "it does not broadcast heads"
    if causal and query.shape[2] != key.shape[2]:
        return "its causal mask is aligned at the bottom right, and torch's at the top left"
    if query.shape[3] > 256 or query.shape[3] % VECTOR:
        return f"the head size is above 256, or not a multiple of {VECTOR}"
    heads = query, key, value
    if any(spec.strides[3] != 1 or any(not step or step % VECTOR for step in spec.strides[:3]) for spec in heads):
        return "the heads are not dense, aligned vectors"
    return why_not_alike(*heads) or why_not_half(query) or why_unaligned(*heads)


def why_not_lower_right(*specs: Any) -> str | None:
    """That is what these kernels mean by a causal mask, so any lengths will do."""
    return why_not_flash(*specs[:5], False, *specs[6:])


WHY_NOT_FLASH = {ATTENTION: why_not_flash, LOWER_RIGHT: why_not_lower_right}  # by op


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out.add_(bias)


def on_rows(norm: Callable[..., Tensor], width: int, eps: float) -> Kernel:
    """A layer or RMS norm from `norm(rows, *parameters, eps)`, which takes only a dense matrix and flat vectors."""

    def run(x: Tensor, shape: tuple[int, ...], *rest: Any) -> Tensor:
        return norm(x.contiguous().view(-1, width), *[each.view(-1) for each in rest[:-1]], eps).view(x.shape)

    return run


def by_position(attention: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Kernel:
    """torch's attention from one that takes and returns [batch, length, heads, head]."""
    return lambda q, k, v, *_: attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
