"""Private inputs for trials, and the check of a candidate's result on them."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import Kernel
from amdtune.cache import Check
from amdtune.ops import Args, Op, TensorSpec
from amdtune.ops.spec import DTYPES, Arg, scalar_value
from amdtune.tuning.conform import WrongResult, require_like

logger = logging.getLogger("amdtune")

GROSS_ERROR = 0.1  # of the result's scale: no rounding explains it
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _memory(tensor: Tensor) -> Tensor:
    """All memory from a tensor's first element to its last, as integers, which compare equal even if NaN."""
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).view(_BITS[tensor.element_size()])


def _allocate(spec: TensorSpec, device: torch.device) -> Tensor:
    dtype = DTYPES[spec.dtype]
    skip = spec.offset // dtype.itemsize
    return torch.empty(skip + spec.span, dtype=dtype, device=device).as_strided(spec.shape, spec.strides, skip)


def _clone(value: Any) -> Any:
    """With the same strides and alignment."""
    if not isinstance(value, Tensor):
        return value
    copy = _allocate(TensorSpec.of(value), value.device)
    _memory(copy).copy_(_memory(value))
    return copy


def random_args(op: Op, specs: Iterable[Arg], device: torch.device) -> Args:
    """Arguments with these sizes and strides, and data that exposes a wrong kernel. Torch's generator is untouched."""
    generator = torch.Generator(device).manual_seed(0)
    args = tuple(_allocate(spec, device) if isinstance(spec, TensorSpec) else scalar_value(spec) for spec in specs)
    for tensor in (arg for arg in args if isinstance(arg, Tensor)):
        flat = _memory(tensor).view(tensor.dtype)
        if tensor.element_size() > 1 and tensor.is_floating_point():
            flat.normal_(generator=generator)
        else:
            noise = torch.randn(flat.shape, generator=generator, dtype=torch.float16, device=device)
            flat.copy_(noise > -1 if tensor.dtype == torch.bool else noise)
    op.condition(*map(_without_broadcast, args))
    return args


def _without_broadcast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]


class Sample:
    """One set of inputs, with the reference for them. Candidates get copies, so the originals stay as they are."""

    def __init__(self, op: Op, originals: Args, synthetic: bool, run_stock: Kernel | None = None) -> None:
        self._originals = originals
        self.args = tuple(map(_clone, originals))
        stock = (run_stock or op.stock)(*self.args)
        self.result = TensorSpec.of(stock)
        self._reference = op.reference(*self.args)
        self._unjudged = self._not_finite = None
        if not math.isfinite(_largest(self._reference) + _largest(stock)):
            self._unjudged = ~(self._reference.isfinite() & stock.isfinite())
            self._not_finite = ~(self._reference.isfinite() | stock.isfinite())
            self._reference.masked_fill_(self._unjudged, 0)
        self._scale = _largest(self._reference)
        self._stock_error = self._error(stock)
        if synthetic and self._stock_error > GROSS_ERROR * self._scale:
            share = self._stock_error / (self._scale or 1)
            logger.warning("stock's %s is off by %.0f%% on random data like this call's", op.name, 100 * share)
            self._stock_error = 0.0  # stock's fault must not excuse a candidate's

    def _error(self, out: Tensor) -> float:
        difference = out - self._reference
        return _largest(difference if self._unjudged is None else difference.masked_fill_(self._unjudged, 0))

    def check(self, out: Any) -> Check:
        """Judge a result, and that the inputs are as they were."""
        if self.restore():
            raise WrongResult("it changed an input")
        require_like(out, self.result, self.args[0].device)
        error = self._error(out)
        if not math.isfinite(error):
            raise WrongResult("its result has NaN or infinity where stock's has none")
        if self._not_finite is not None and bool((self._not_finite & out.isfinite()).any()):
            raise WrongResult("its result is finite where stock's has NaN or infinity")
        return Check(*(float(f"{value:.4g}") for value in (error, self._scale, self._stock_error)))

    def restore(self) -> bool:
        """Undo what a candidate did to its inputs. Returns whether it did anything."""
        pairs = [pair for pair in zip(self.args, self._originals, strict=True) if isinstance(pair[0], Tensor)]
        if all(TensorSpec.of(a) == TensorSpec.of(b) and torch.equal(_memory(a), _memory(b)) for a, b in pairs):
            return False
        self.args = tuple(map(_clone, self._originals))
        return True

    def poison_free_memory(self) -> None:
        """The allocator's next blocks may hold stock's result, which a kernel that writes nothing would return."""
        blocks = [_allocate(self.result, self.args[0].device) for _ in range(2)]
        for block in blocks:
            block.fill_(math.nan)

    def run(self, kernel: Kernel) -> Any:
        self.poison_free_memory()
        return kernel(*self.args)


def _largest(tensor: Tensor) -> float:
    """The largest absolute value; NaN if there is one."""
    low, high = tensor.amin(), tensor.amax()
    return float(torch.maximum(-low, high))
