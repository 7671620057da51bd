"""Private inputs for trials, and the check of a candidate's result on them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import Kernel
from amdtune.cache import Check
from amdtune.ops import Args, Op, TensorSpec
from amdtune.ops.spec import DTYPES, Arg, scalar_value
from amdtune.tuning.conform import WrongResult, require_like
from amdtune.tuning.reference import Reference, all_pieces

GROSS_ERROR = 0.1  # of the result's scale: no rounding explains it
_GARBAGE = 0.9  # the same on a caller's data, where a mask of -1e9 or a huge mean can explain much
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORDS_A_ROW = 61  # of a checksum. It is odd, so that the same change to every word does not cancel out


def _memory(tensor: Tensor) -> Tensor:
    """All memory from a tensor's first element to its last, as integers."""
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).view(_BITS[tensor.element_size()])


def _allocate(spec: TensorSpec, device: torch.device, granule: int = 8 * _WORDS_A_ROW) -> Tensor:
    dtype = DTYPES[spec.dtype]
    elements = -(-(spec.offset + spec.nbytes) // granule) * granule // dtype.itemsize
    memory = torch.empty(elements, dtype=dtype, device=device)
    return memory.as_strided(spec.shape, spec.strides, spec.offset // dtype.itemsize)


def _clone(value: Any) -> Any:
    """With the same strides and alignment."""
    if not isinstance(value, Tensor):
        return value
    copy = _allocate(TensorSpec.of(value), value.device)
    _memory(copy).copy_(_memory(value))
    return copy


def empty_args(specs: Iterable[Arg], device: torch.device) -> Args:
    return tuple(_allocate(spec, device) if isinstance(spec, TensorSpec) else scalar_value(spec) for spec in specs)


def random_args(op: Op, specs: Iterable[Arg], device: torch.device, hard: bool = True) -> Args:
    """Arguments with these sizes and strides, and data that exposes a wrong kernel. Torch's generator is untouched."""
    generator, args = torch.Generator(device).manual_seed(0), empty_args(specs, device)
    for tensor in (arg for arg in args if isinstance(arg, Tensor)):
        flat = _memory(tensor).view(tensor.dtype)
        if tensor.element_size() > 1 and tensor.is_floating_point():
            flat.normal_(generator=generator)
        else:
            noise = torch.randn(flat.shape, generator=generator, dtype=torch.float16, device=device)
            flat.copy_(noise > -1 if tensor.dtype == torch.bool else noise)
    if hard:
        op.condition(*map(_without_broadcast, args))
    return args


def _without_broadcast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]


def _checksums(args: Args) -> list[Tensor]:
    """They stand in for a second copy: sums over the rows and the columns of each input's memory."""
    sums = []
    for tensor in (arg for arg in args if isinstance(arg, Tensor)):
        words = torch.empty(0, dtype=torch.int64, device=tensor.device).set_(tensor.untyped_storage())
        rows = words[: len(words) - len(words) % _WORDS_A_ROW].view(-1, _WORDS_A_ROW)
        sums += [rows.sum(0), rows.sum(1)]
    return sums


class Sample:
    """One set of inputs, with the reference for them. All candidates share one copy, until one of them changes it."""

    def __init__(
        self,
        op: Op,
        inputs: Args | Callable[[], Args],
        synthetic: bool,
        run_stock: Callable[..., Tensor | TensorSpec] | None = None,
    ) -> None:
        """`inputs` are copied, or made anew. Where stock is not to run, `run_stock` only describes its result."""
        self._make = inputs if callable(inputs) else lambda: tuple(map(_clone, inputs))
        self._fill()
        self.device, stock = self.args[0].device, (run_stock or op.stock)(*self.args)
        self.result, out = (TensorSpec.of(stock), stock) if isinstance(stock, Tensor) else (stock, None)
        self._reference = reference = Reference(op, all_pieces(op, self.args), DTYPES[self.result.dtype], out)
        self.scale, self.stock_error = reference.scale, 0.0 if out is None else reference.error(out)
        self.stock_fault: str | None = None
        if not self.stock_error <= GROSS_ERROR * self.scale:
            error, self.stock_error = self.stock_error, 0.0  # stock's fault must not excuse a candidate's
            data = "random data like this call's" if synthetic else "a caller's data"
            if not math.isfinite(error):
                self.stock_fault = f"it gives NaN or infinity on {data}"
            elif synthetic or error > max(_GARBAGE * self.scale, 1):
                self.stock_fault = f"it is off by {error / (self.scale or 1):.0%} on {data}"

    def _fill(self) -> None:
        self.args: Args = ()  # first, so that the new ones take the old ones' memory
        self.args = self._make()
        self._specs, self._sums = self._layouts(), _checksums(self.args)

    def _layouts(self) -> list[TensorSpec]:
        return [TensorSpec.of(arg) for arg in self.args if isinstance(arg, Tensor)]

    def check(self, out: Any) -> Check:
        """Judge a result, and that the inputs are as they were."""
        if self.restore():
            raise WrongResult("it changed an input")
        require_like(out, self.result, self.device)
        if not math.isfinite(error := self._reference.error(out)):
            raise WrongResult("its result has NaN or infinity where the reference has none")
        return Check(*(float(f"{value:.4g}") for value in (error, self.scale, self.stock_error)))

    def check_statistics(self, op: Op, kernel: Kernel) -> list[Check]:
        """Those that are results in their own right, such as a weight's gradient, if the kernel computes them."""
        if not (op.statistics and op.wants_statistics(*self.args) and hasattr(kernel, "with_statistics")):
            return []
        results, checks = kernel.with_statistics(*self.args), []
        self.check(results[0])
        for out, right in zip(results[1:], op.statistics(*self.args), strict=True):
            error = float((out - right).abs().max()) if out.shape == right.shape else math.nan
            if not math.isfinite(error):
                raise WrongResult("one of its other results has the wrong shape, NaN or infinity")
            checks.append(Check(float(f"{error:.4g}"), float(f"{right.abs().max():.4g}"), 0.0))
        return checks

    def restore(self) -> bool:
        """Undo what a candidate did to its inputs. Returns whether it did anything."""
        if self._layouts() == self._specs and all(map(torch.equal, _checksums(self.args), self._sums)):
            return False
        self._fill()
        return True

    def poison_free_memory(self) -> None:
        """The allocator's next blocks may hold stock's result, which a kernel that writes nothing would return."""
        blocks = [_allocate(self.result, self.device, granule=1) for _ in range(2)]
        for block in blocks:
            block.fill_(math.nan if block.is_floating_point() else -1)

    def run(self, kernel: Kernel) -> Any:
        self.poison_free_memory()
        return kernel(*self.args)
