"""Comparing compiled code with stock, though the user's function may run only once.

The compiled graph runs first, as a rehearsal that is undone. Then the function runs eagerly, for the user.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amdtune.forms.arguments import Arguments
from amdtune.ops import Tolerance
from amdtune.tuning import memory

# Relative to the largest element. Roundings add up over a model, and a fused kernel makes other ones than stock.
_RTOL = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-9}
_GPU_FP32_RTOL = 5e-3  # convolutions may use TF32
_OUTLIERS = 3  # times the limit. Among millions of elements, a few have far more rounding error than the rest


class Rehearsal(NamedTuple):
    outputs: list[Any]
    strides: list[Any]  # of the outputs
    written: dict[int, Tensor]  # what it left in the inputs, by their places


def rehearse(graph: Callable[..., Any], inputs: Sequence[Any], writes_to: Collection[int]) -> Rehearsal:
    """Inputs and the random state are left as they were. Of the weights, only those in `writes_to` are copied."""
    tensors = {place: each for place, each in enumerate(inputs) if isinstance(each, Tensor)}
    at_risk = {at: each for at, each in tensors.items() if at in writes_to or not isinstance(each, nn.Parameter)}
    for device in {each.device for each in at_risk.values()}:
        if 2 * sum(each.nbytes for each in at_risk.values() if each.device == device) > memory.recently_free(device):
            raise torch.OutOfMemoryError("there is no memory for copies of its inputs")
    kept = {place: each.detach().clone() for place, each in at_risk.items()}
    gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    if torch.cuda.is_initialized():
        gpus.add(torch.device("cuda", torch.cuda.current_device()))
    with torch.random.fork_rng(gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            outputs = list(graph(*inputs))
            strides = [_strides_of(each) for each in outputs]
            written = {at: tensors[at].detach().clone() for at in kept if not _is_same(tensors[at], kept[at])}
            if written:  # an output may be a view of one of them
                outputs = [each.clone() if isinstance(each, Tensor) else each for each in outputs]
        finally:
            for place, before in kept.items():
                if not _is_same(tensors[place], before):
                    with torch.inference_mode(tensors[place].is_inference()):
                        tensors[place].data.copy_(before)
    return Rehearsal(outputs, strides, written)


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    return torch.equal(tensor, other) or bool(((tensor == other) | (tensor.isnan() & other.isnan())).all())


def _strides_of(value: Any) -> Any:
    return isinstance(value, Tensor) and [step for n, step in zip(value.shape, value.stride(), strict=True) if n > 1]


def is_blank(arguments: Arguments) -> bool:
    """A call on zeros or NaN, as a warm-up may be, would let wrong code pass."""
    floats = [tensor for tensor in arguments.tensors if tensor.dtype in _RTOL]
    return bool(floats) and not any(tensor.nan_to_num(0, 0, 0).any() for tensor in floats)


def tolerance_for(dtypes: Collection[torch.dtype], device: torch.device) -> Tolerance:
    """That of the narrowest of the dtypes in which a graph computes."""
    rtols = _RTOL if device.type == "cpu" else _RTOL | {torch.float32: _GPU_FP32_RTOL}
    return Tolerance(max((rtols[dtype] for dtype in dtypes if dtype in rtols), default=0))


class Check(NamedTuple):
    tolerances: Sequence[Tolerance] | None  # the user's
    default: Tolerance
    keeps_strides: bool

    def graphs_agree(self, compiled: Rehearsal, eager: Rehearsal, inputs: Sequence[Any]) -> bool:
        """This covers what the function does not return, such as a cache that it fills."""
        pairs = list(zip(compiled.outputs, eager.outputs, strict=True))
        for place in compiled.written.keys() | eager.written.keys():
            pairs.append((compiled.written.get(place, inputs[place]), eager.written.get(place, inputs[place])))
        return all(self._agree(*pair) for pair in pairs)

    def result_agrees(self, compiled: Rehearsal, result: Any, given: Sequence[Any]) -> bool:
        """This covers code that takes another path when it is traced. A graph's outputs have an order of their own."""
        passed_through = set(map(id, given))
        made = [tensor for tensor in Arguments((result,), {}).tensors if id(tensor) not in passed_through]
        return all(self._is_among(compiled, tensor) for tensor in made)

    def _is_among(self, compiled: Rehearsal, stock: Tensor) -> bool:
        outputs = zip(compiled.outputs, compiled.strides, strict=True)
        alike = (ours for ours, strides in outputs if not self.keeps_strides or strides == _strides_of(stock))
        return any(self._agree(ours, stock) for ours in alike)

    def _agree(self, ours: Any, stock: Any) -> bool:
        if not isinstance(stock, Tensor):
            return bool(ours == stock)
        if not isinstance(ours, Tensor) or (ours.shape, ours.dtype, ours.device) != (
            stock.shape,
            stock.dtype,
            stock.device,
        ):
            return False
        if not (stock.numel() and (stock.dtype in _RTOL or stock.is_complex())):
            return _is_same(ours, stock)
        scale = stock.abs().nan_to_num_(0, 0, 0).max().item()
        bound = min(tolerance.atol + tolerance.rtol * scale for tolerance in self.tolerances or [self.default])
        is_within = partial(torch.allclose, ours, stock, 0, equal_nan=True)
        if is_within(bound):
            return True
        if self.tolerances or not is_within(_OUTLIERS * bound):
            return False
        error, size = (each.nan_to_num(0, 0, 0).div_(scale).norm().item() for each in (ours - stock, stock))
        return bool(error <= self.default.rtol * size < math.inf)
