"""The products.

linear(input, weight, bias)
matmul(a, b, bias)
addmm(a, b, addend, beta, alpha), of matrices or of batches. Where beta is 0, there is no addend
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import switches, tokens
from amdtune.ops.base import Args, Autocast, Bound, Cases, Op, as_float, broadcasts_to, spells
from amdtune.ops.cases import spec
from amdtune.ops.family import Kin, freed, with_free_rows
from amdtune.ops.pieces import Piece, Share, cut, longest
from amdtune.ops.spec import TensorSpec

_CAST = {torch.float16, torch.bfloat16, torch.float32}  # by autocast


class Gemm(Op):
    """Its arguments are two operands, a bias, and any options."""

    autocast: Autocast = "lower"
    fp32_rtol = 2e-5

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        a, b, bias, *options = specs
        if b.ndim > 2 or (bias and bias.ndim > 1):
            return tokens.resize_dims(a, resize, -2), b, bias and tokens.resize_dims(bias, resize, -2), *options
        return tokens.resize_rows(a, resize), b, bias, *options

    def fold(self, *specs: Any) -> Args:
        a, b, *others = specs
        return (tokens.flatten_rows(a) if b.ndim == 2 else a), b, *others

    def kin(self, *specs: Any) -> Kin:
        a, b, bias, *options = specs
        if b.ndim == 2:
            fixed, sizes = with_free_rows(a, 1, b, freed(bias, [0] if bias and bias.ndim == 2 else []))
            return Kin((*fixed, *["sliced"] * _is_sliced(a), *options), sizes)
        # Of two activations, all sizes are free but for a few rows.
        rows = a.shape[-2]
        operands = (freed(spec, range(spec.ndim)) for spec in (a, b, bias) if spec)
        sizes = math.prod(batch_shape(a, b)), rows, *b.shape[-2:]
        return Kin((*operands, rows if rows <= tokens.EXACT_UP_TO else "*", *options), sizes)

    def condition(self, *args: Any) -> None:
        args[1].mul_(args[0].shape[-1] ** -0.5)  # or the product would drown the bias

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        found = {"cuda": [switches.BLAS, *switches.GEMM.get(dtype, [])], "cpu": [switches.MKLDNN]}
        if device_type in found and dtype == torch.float32:
            return [*found[device_type], switches.REDUCED_FP32[device_type, "matmul"]]
        return found.get(device_type, [])

    def work(self, *specs: Any) -> int:
        return math.prod(self.result_shape(*specs), start=int(specs[0].shape[-1]))

    def _bias_obstacle(self, *specs: Any) -> str | None:
        return None if broadcasts_to(specs[2], self.result_shape(*specs)) else "the bias does not fit the result"


def _is_sliced(a: TensorSpec) -> bool:
    """As `hidden[:, -1:]` is. Its rows are dense, but its strides make stock take a slower way, with a batch."""
    outer = zip(a.strides[:-2], a.shape[1:-1], a.strides[1:-1], strict=False)
    return any(stride != size * step for stride, size, step in outer)


class Linear(Gemm):
    def piece(self, share: Share, *args: Any) -> Piece:
        (x, weight, bias, *options), shape = args, self.result_shape(*args)
        part = share(shape[dim := longest(shape)])
        operands = (x, weight[part]) if dim == -1 else (cut(x, dim, part), weight)
        return Piece(dim, part, (*operands, cut(bias, dim, part), *options))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:-1], specs[1].shape[0])

    def obstacle(self, *specs: Any) -> str | None:
        x, weight, bias = specs[:3]
        if x.ndim < 1 or weight.ndim != 2:
            return "the weight is not a matrix, or the input is a scalar"
        if bias and bias.ndim != 1 and x.ndim != 2:
            return "the bias is not a vector"
        return super().obstacle(*specs) or self._bias_obstacle(*specs)

    def awkward_cases(self, t: str) -> Cases:
        yield "aligned", spec(t, 2, 64, 128), spec(t, 192, 128), spec(t, 192)
        yield "ragged", spec(t, 67, 75), spec(t, 45, 75), spec(t, 45)
        yield "views", spec(t, 33, 64, gap=8, skip=1), spec(t, 40, 64, gap=3), None
        yield "one_row", spec(t, 1, 1, 1096), spec(t, 72, 1096), spec(t, 72)
        yield "skinny", spec(t, 4, 1024), spec(t, 64, 1024), None
        yield "unflattenable", spec(t, 3, 17, 32, order=(1, 0, 2)), spec(t, 48, 32), spec(t, 48)


class Matmul(Gemm):
    def piece(self, share: Share, *args: Any) -> Piece:
        (a, b, bias, *options), shape = args, self.result_shape(*args)
        part = share(shape[dim := longest(shape)])
        operands = a if dim == -1 else cut(a, dim, part), b if dim == -2 else cut(b, dim, part)
        return Piece(dim, part, (*operands, cut(bias, dim, part), *options))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        a, b = specs[:2]
        return (*batch_shape(a, b), a.shape[-2], b.shape[-1])

    def obstacle(self, *specs: Any) -> str | None:
        a, b, _ = specs
        if a.ndim < 2 or b.ndim < 2:
            return "an operand is a vector"
        batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
        if a.shape[-1] != b.shape[-2] or any(1 != n != m != 1 for n, m in batches):
            return "the shapes do not fit"
        return super().obstacle(*specs) or self._bias_obstacle(*specs)

    def awkward_cases(self, t: str) -> Cases:
        yield "plain", spec(t, 80, 96), spec(t, 96, 112), None
        yield "addend", spec(t, 48, 40, order=(1, 0)), spec(t, 40, 24), spec(t, 48, 24)
        yield "batched", spec(t, 3, 37, 32), spec(t, 3, 32, 50, order=(0, 2, 1)), spec(t, 3, 1, 50)
        yield "broadcast", spec(t, 2, 3, 20, 24, order=(0, 2, 1, 3)), spec(t, 1, 3, 24, 31), None

    def tidy_cases(self, t: str) -> Cases:
        yield "dense_batch", spec(t, 3, 64, 128), spec(t, 3, 128, 192, order=(0, 2, 1)), None
        yield "row_major_batch", spec(t, 2, 40, 64), spec(t, 2, 64, 72), None


class Addmm(Matmul):
    def fold(self, *specs: Any) -> Args:
        return specs

    def obstacle(self, *specs: Any) -> str | None:
        *operands, _, alpha = specs
        return super().obstacle(*operands) if alpha else "alpha is 0, so there is no product"

    def awkward_cases(self, t: str) -> Cases:
        yield "scores", spec(t, 3, 37, 40), spec(t, 3, 40, 50, order=(0, 2, 1)), None, 0.0, 0.158
        yield "update", spec(t, 70, 21, gap=3, skip=1), spec(t, 21, 45), spec(t, 70, 45, order=(1, 0)), 1.0, -0.5
        yield "blend", spec(t, 2, 64, 32), spec(t, 2, 32, 24), spec(t, 1, 24), -0.3, 1.0

    def tidy_cases(self, t: str) -> Cases:
        return ()


def batch_shape(*specs: TensorSpec) -> list[int]:
    """The broadcast of all but the last two dimensions."""
    ndim = max(spec.ndim for spec in specs)
    padded = [(1,) * (ndim - spec.ndim) + spec.shape[:-2] for spec in specs]
    return [max(sizes) for sizes in zip(*padded, strict=True)]


def _stock_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.matmul(a, b)
    return torch.addmm(bias, a, b) if a.ndim == 2 else torch.baddbmm(bias, a, b)


def _stock_addmm(a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> Tensor:
    add = torch.addmm if a.ndim == 2 else torch.baddbmm
    return add(a.new_empty(()) if addend is None else addend, a, b, beta=beta, alpha=alpha)


LINEAR = Linear("linear", F.linear)
MATMUL = Matmul("matmul", _stock_matmul)
ADDMM = Addmm("addmm", _stock_addmm)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None, ndim: int | None = None) -> Bound:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or (ndim and not a.ndim == b.ndim == ndim):
        raise TypeError("stock rejects these operands")
    if ndim == 3 and a.shape[0] != b.shape[0]:
        raise TypeError("bmm does not broadcast")
    if b.ndim == 2 and b.stride(0) == 1 and b.stride(1) > 1:
        return Bound(LINEAR, (a, b.t(), bias))
    return Bound(MATMUL, (a, b, bias))


def _sum(addend: Tensor, a: Tensor, b: Tensor, ndim: int, beta: float, alpha: float) -> Bound:
    plain, beta, alpha = _product(a, b, addend, ndim), as_float(beta), as_float(alpha)
    if beta == alpha == 1:
        return plain
    if beta:
        return Bound(ADDMM, (a, b, addend, beta, alpha))
    # Stock does not read the addend, which may hold NaN, but does check it.
    are_cast = {addend.dtype, a.dtype} <= _CAST and torch.is_autocast_enabled(a.device.type)
    if not (broadcasts_to(addend, (*a.shape[:-1], b.shape[-1])) and (addend.dtype == a.dtype or are_cast)):
        raise TypeError("stock rejects this addend")
    return Bound(ADDMM, (a, b, None, 0.0, alpha))


@spells(F.linear, aten.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Bound:
    return Bound(LINEAR, (input, weight, bias))


@spells(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul)
def _matmul(input: Tensor, other: Tensor) -> Bound:
    return _product(input, other)


@spells(Tensor.__rmatmul__)
def _rmatmul(self: Tensor, other: Tensor) -> Bound:
    return _product(other, self)


@spells(torch.mm, Tensor.mm, aten.mm)
def _mm(input: Tensor, mat2: Tensor) -> Bound:
    return _product(input, mat2, ndim=2)


@spells(torch.bmm, Tensor.bmm, aten.bmm)
def _bmm(input: Tensor, mat2: Tensor) -> Bound:
    return _product(input, mat2, ndim=3)


@spells(torch.addmm, Tensor.addmm, aten.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Bound:
    return _sum(input, mat1, mat2, 2, beta, alpha)


@spells(torch.baddbmm, Tensor.baddbmm, aten.baddbmm)
def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Bound:
    return _sum(input, batch1, batch2, 3, beta, alpha)
