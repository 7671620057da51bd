"""GEMM with operands transposed, padded, folded or upcast. BLAS libraries have other kernels for each."""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune import _private
from amdtune.backends.candidate import Kernel, Supports
from amdtune.backends.torch.routes import WORKSPACE_BYTES, route, why_not_upcast
from amdtune.ops.block_scaled_mm import BLOCK_SCALED_MM, dequantised
from amdtune.ops.gemm import ADDMM, batch_shape
from amdtune.ops.int_mm import EXACT_TERMS, INT_MM
from amdtune.ops.spec import ALIGNMENT, TensorSpec

_MIN_WORK = 2**15  # multiply-adds; below this, one more call costs more than the whole product


def _worthwhile(supports: Supports, a: Tensor, b: Tensor, bias: Tensor | None) -> Any:
    work = max(a.numel() * b.shape[-1], b.numel() * a.shape[-2] if a.ndim > 1 else 0)
    return supports(a, b, bias) if work >= _MIN_WORK else "the product is too small to gain"


def gemm_route(supports: Supports) -> Callable[[Kernel], Kernel]:
    """Add a function of (a, b, bias) as a route of both matmul and linear."""
    worthwhile = partial(_worthwhile, supports)

    def add(fn: Kernel) -> Kernel:
        route("matmul", supports=worthwhile)(fn)
        as_linear = route("linear", supports=lambda x, w, bias: worthwhile(x, w.t(), bias), name=fn.__name__)
        as_linear(lambda x, weight, bias: fn(x, weight.t(), bias))
        return fn

    return add


def copying_route(supports: Supports) -> Callable[[Kernel], Kernel]:
    """As `gemm_route`, for a function that hands other operands to its fourth argument. It serves addmm too."""

    def add(fn: Kernel) -> Kernel:
        @route(ADDMM.name, supports=lambda *args: _worthwhile(supports, *args[:3]), name=fn.__name__)
        def scaled(a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> Tensor:
            return fn(a, b, addend, partial(ADDMM.stock, beta=beta, alpha=alpha))

        return gemm_route(supports)(fn)

    return add


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if b.ndim == 2:
        return F.linear(a, b.t(), bias)
    return a @ b if bias is None else torch.baddbmm(bias, a, b)


@gemm_route(lambda *_: True)
def swapped(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The transposed product, which exchanges the roles of M and N."""
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    out = (b.mT @ rows.mT).mT
    if bias is not None:
        out = torch.add(out, bias, out=out.new_empty(out.shape))
    return out.reshape(*a.shape[:-1], -1) if b.ndim == 2 else out


@route(ADDMM.name, supports=lambda *args: _worthwhile(lambda *_: True, *args[:3]), name="swapped")
def swapped_sum(a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> Tensor:
    addend = None if addend is None else addend.expand(*a.shape[:-1], b.shape[-1]).mT
    return ADDMM.stock(b.mT, a.mT, addend, beta, alpha).mT


def _copy_is_cheap(a: Tensor, b: Tensor, bias: Tensor | None) -> bool | str:
    rows = a.numel() // a.shape[-1] if b.ndim == 2 else a.shape[-2]
    return (rows >= 64 and b.nbytes <= WORKSPACE_BYTES) or "copying the second operand would cost more than it gains"


@copying_route(_copy_is_cheap)
def transposed(a: Tensor, b: Tensor, bias: Tensor | None, product: Kernel = _product) -> Tensor:
    """With a copy of the second operand in the other order."""
    return product(a, b.mT.contiguous().mT if b.stride(-1) == 1 else b.contiguous(), bias)


def _shortfall(b: Tensor) -> tuple[int, int]:
    """What K and N lack to be whole vectors."""
    vector = ALIGNMENT // b.element_size()
    return -b.shape[-2] % vector, -b.shape[-1] % vector


@copying_route(lambda a, b, bias: any(_shortfall(b)) or "its sizes are aligned already")
def padded(a: Tensor, b: Tensor, bias: Tensor | None, product: Kernel = _product) -> Tensor:
    more_k, more_n = _shortfall(b)
    columns = b.shape[-1]
    b = F.pad(b, (0, more_n, 0, more_k)) if b.stride(-1) == 1 else F.pad(b.mT, (0, more_k, 0, more_n)).mT
    if bias is not None and bias.shape[-1:] == (columns,):
        bias = F.pad(bias, (0, more_n))
    return product(F.pad(a, (0, more_k)) if more_k else a, b, bias)[..., :columns]


def _without_repeats(matrices: Tensor) -> Tensor:
    """Undoes an `expand` of the batch."""
    return matrices[tuple(slice(None if step else 1) for step in matrices.stride()[:-2])]


def _is_broadcast(a: Tensor, b: Tensor, bias: Tensor | None) -> bool | str:
    left, right = (_without_repeats(each).shape[:-2] for each in (a, b))
    is_broadcast = any(n != m for n, m in itertools.zip_longest(left[::-1], right[::-1], fillvalue=1))
    return (b.ndim > 2 and is_broadcast) or "no batch of matrices is broadcast"


@route("matmul", supports=partial(_worthwhile, _is_broadcast))
def folded(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Where stock copies one operand for each sample of the other, `einsum` makes those samples rows or columns."""
    out = torch.einsum("...mk,...kn->...mn", _without_repeats(a), _without_repeats(b))
    out = out.expand(*batch_shape(TensorSpec.of(a), TensorSpec.of(b)), -1, -1)
    return out if bias is None else torch.add(out, bias, out=out.new_empty(out.shape))


def _upcast_may_gain(a: Tensor, b: Tensor, bias: Tensor | None) -> bool | str:
    if reason := why_not_upcast(a, b, bias):
        return reason
    return not a.is_cuda or 2 * b.nbytes <= WORKSPACE_BYTES or "the second operand is too large to copy"


@copying_route(_upcast_may_gain)
def upcast(a: Tensor, b: Tensor, bias: Tensor | None, product: Kernel = _product) -> Tensor:
    """In fp32, for processors that emulate 16-bit arithmetic."""
    return product(a.float(), b.float(), None if bias is None else bias.float()).to(a.dtype)


def _has_an_epilogue(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> bool | str:
    """The libraries have ReLU too. But at some sizes theirs turns NaN into 0."""
    return (x.is_cuda and bias is not None and activation == "gelu_tanh") or "it needs a GPU, a bias and tanh GELU"


@route("linear_activation", supports=_has_an_epilogue)
def epilogue(x: Tensor, weight: Tensor, bias: Tensor, _: str) -> Tensor:
    """The library applies the activation before it stores the product."""
    out: Tensor = _private.addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=True)
    return out.view(*x.shape[:-1], -1)


def _gathering_may_gain(rows: Tensor, weights: Tensor, _: Tensor | None) -> bool | str:
    return len(rows) * weights[0].nbytes <= WORKSPACE_BYTES or "a matrix for each row would take too much memory"


@route("grouped_mm", supports=partial(_worthwhile, _gathering_may_gain))
def gathered(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """One `bmm` with a copy of each row's matrix. Where stock loops over the groups, it first waits for the GPU."""
    each = torch.arange(len(rows), dtype=offsets.dtype, device=rows.device)
    group = torch.searchsorted(offsets[:-1].contiguous(), each, right=True)
    return torch.bmm(rows[:, None], weights[group] if weights.stride(2) == 1 else weights.mT[group].mT)[:, 0]


def _has_rows_to_transpose(a: Tensor, b: Tensor) -> Any:
    return (
        "the second operand is dense along K already" if b.stride(0) == 1 else _worthwhile(_copy_is_cheap, a, b, None)
    )


@route("int_mm", supports=_has_rows_to_transpose, name="transposed")
def transposed_integers(a: Tensor, b: Tensor) -> Tensor:
    """Libraries have their fast int8 kernels for a second operand that is dense along K."""
    return INT_MM.stock(a, b.mT.contiguous().mT)


def _floats_fit(a: Tensor, b: Tensor, _: None) -> bool | str:
    elements = (len(a) + b.shape[1]) * min(len(b), EXACT_TERMS) + 2 * len(a) * b.shape[1]
    return 4 * elements <= WORKSPACE_BYTES or "it would take too much memory in fp32"


@route("int_mm", supports=lambda a, b: _worthwhile(_floats_fit, a, b, None), name="upcast")
def integers_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """For chips whose library has no good int8 kernel."""
    parts = zip(torch.split(a, EXACT_TERMS, 1), torch.split(b, EXACT_TERMS), strict=True)
    return reduce(Tensor.add_, ((left.float() @ right.float()).int() for left, right in parts))


def _fits_in_16_bits(a: Tensor, b: Tensor, *_: Any) -> bool | str:
    return 2 * b.nbytes <= WORKSPACE_BYTES or "the second operand is too large to copy"


@route(BLOCK_SCALED_MM.name, supports=_fits_in_16_bits, name="upcast")
def upcast_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    """In the result's dtype, which needs no FP8 matrix units."""
    return _product(*dequantised(a, b, scale_a, scale_b, dtype), None if bias is None else bias.to(dtype))
