"""The backward passes of the norms.

group_norm_backward(grad_output, input, mean, rstd, weight, with_parameters, num_groups)
layer_norm_backward and rms_norm_backward(..., normalized_shape). RMS norm has no mean
batch_norm_backward(..., kernel), in training. `kernel` is "native", or "library" for MIOpen's or cuDNN's

The result is the input's gradient. If `with_parameters`, those of the weight and the bias are the call's statistics.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amdtune import _private
from amdtune._private import aten
from amdtune.ops import tokens
from amdtune.ops.base import Args, Cases, wide_dtype
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.channel_norm import per_channel
from amdtune.ops.family import Kin, with_free_pixels, with_free_rows
from amdtune.ops.pieces import Piece, Share, cut, longest
from amdtune.ops.spec import TensorSpec
from amdtune.ops.training import Step, TrainingOp, steps

_ELEMENTS_AT_ONCE = 2**23


class Operands(NamedTuple):
    """The arguments, as tensors or as specs."""

    grad: Any
    x: Any
    mean: Any
    rstd: Any
    weight: Any
    with_parameters: bool
    option: Any

    @property
    def wanted(self) -> list[bool]:
        return [True, self.with_parameters, self.with_parameters]


class NormBackward(TrainingOp):
    fp32_rtol = 2e-5
    statistics_dtype = staticmethod(lambda _, weight, device: weight)

    def __init__(self, name: str, gradients: Callable[[Operands], Sequence[Tensor]]) -> None:
        super().__init__(name, lambda *args: gradients(Operands(*args))[0])
        self.statistics = self._parameter_gradients

    def pooled(self, tensor: Tensor, option: Any) -> tuple[Tensor, list[int]]:
        """A view of the input or its gradient, and the dimensions in it along which one mean holds."""
        raise NotImplementedError

    def spread(self, weight: Tensor, x: Tensor) -> Tensor:
        """The weight, ready to be broadcast over the input."""
        return weight

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """A parameter's gradient, from those of the pieces."""
        return torch.stack(list(parts)).sum(0)

    def _normalised(self, call: Operands) -> tuple[Tensor, Tensor]:
        """The input before the weight, and the factor that it took. Both are pooled, and in higher precision."""
        x, dims = self.pooled(call.x.to(wide_dtype(call.x)), call.option)
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        rstd = call.rstd.reshape(shape).to(x.dtype)
        return (x if call.mean is None else x - call.mean.reshape(shape).to(x.dtype)) * rstd, rstd

    def reference(self, *args: Any) -> Tensor:
        call = Operands(*args)
        normal, rstd = self._normalised(call)
        grad = call.grad.to(normal.dtype)
        grad, dims = self.pooled(grad if call.weight is None else grad * self.spread(call.weight, grad), call.option)
        out = grad - normal * (grad * normal).mean(dims, keepdim=True)
        return (out if call.mean is None else out.sub_(grad.mean(dims, keepdim=True))).mul_(rstd).reshape(call.x.shape)

    def wants_statistics(self, *args: Any) -> bool:
        return Operands(*args).with_parameters

    def _parameter_gradients(self, *args: Any) -> tuple[Tensor, ...]:
        count, parts = -(-args[1].numel() // _ELEMENTS_AT_ONCE), []
        pieces = (self.piece(partial(_even_share, number, count), *args) for number in range(count))
        for call in (Operands(*piece.args) for piece in pieces if piece.part.start < piece.part.stop):
            normal = self._normalised(call)[0].reshape(call.x.shape)
            grad, shape = call.grad.to(normal.dtype), self.spread(call.weight, normal).shape
            terms = [grad * normal, grad][: 1 + (call.mean is not None)]
            parts.append([each.sum_to_size(shape).reshape(call.weight.shape) for each in terms])
        return tuple(map(self.joined, zip(*parts, strict=True)))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return tuple(specs[1].shape)

    def obstacle(self, *specs: Any) -> str | None:
        call = Operands(*specs)
        if (call.grad.shape, call.grad.dtype) != (call.x.shape, call.x.dtype):
            return "the gradient does not fit the input"
        if call.with_parameters and not call.weight:
            return "it has a bias and no weight"
        if any(n > 1 and not step for n, step in zip(call.x.shape, call.x.strides, strict=True)):
            return "the input is broadcast"
        if not all(each.is_dense and each.numel == self.pools(call) for each in call[2:4] if each):
            return "the saved statistics do not fit"
        if call.x.numel <= 2 * call.rstd.numel:
            return "a norm of one or two values has no gradient but rounding"
        return super().obstacle(*specs)

    def pools(self, call: Operands) -> int:
        """How many means there are."""
        raise NotImplementedError

    def condition(self, *args: Any) -> None:
        """The gradient has a mean and follows the input. Otherwise the two terms that take these out would not show."""
        call = Operands(*args)
        if call.grad.shape == call.x.shape:
            call.grad.add_(call.x, alpha=0.5).add_(0.7)
        call.grad.mul_(min(1, 2**10 * call.weight.numel() / call.x.numel()) ** 0.75 if call.with_parameters else 1)
        if call.weight is not None:
            call.weight.add_(1)
        call.x.add_(1)
        call.rstd.abs_().mul_(0.2).add_(0.7)
        if call.mean is not None:
            call.mean.mul_(0.3).add_(1)


def _even_share(number: int, count: int, length: int) -> slice:
    return slice(number * length // count, (number + 1) * length // count)


def _dtypes(*specs: TensorSpec | None) -> list[str | None]:
    return [each.dtype if each else None for each in specs]


class ChannelNormBackward(NormBackward):
    def spread(self, weight: Tensor, x: Tensor) -> Tensor:
        return per_channel(weight, x)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def kin(self, *specs: Any) -> Kin:
        grad, x, mean, rstd, *others = specs
        free = with_free_pixels if x.ndim > 2 else lambda rows, *rest: with_free_rows(rows, 1, *rest)
        return free(x, free(grad).fixed[0], *_dtypes(mean, rstd), *others)

    def _cases(self, t: str) -> Cases:
        """Each a name, the gradient, the input, and whether the parameters want gradients."""
        image = spec(t, 2, 12, 10, 20)
        yield "image", image, image, True
        yield "channels_last", *[in_channels_last(spec(t, 3, 12, 7, 11))] * 2, True
        yield "frozen_views", spec(t, 2, 12, 77, order=(0, 2, 1)), spec(t, 2, 12, 77, gap=2, skip=1), False


class GroupNormBackward(ChannelNormBackward):
    def pooled(self, tensor: Tensor, option: Any) -> tuple[Tensor, list[int]]:
        return tensor.unflatten(1, (option, -1)), list(range(2, tensor.ndim + 1))

    def pools(self, call: Operands) -> int:
        return int(call.x.shape[0] * call.option)

    def piece(self, share: Share, *args: Any) -> Piece:
        grad, x, mean, rstd, weight, with_parameters, groups = args
        some, width = share(groups), x.shape[1] // groups
        part = slice(some.start * width, some.stop * width)
        operands = grad[:, part], x[:, part], mean[:, some], rstd[:, some], cut(weight, -1, part)
        return Piece(1 - x.ndim, part, (*operands, with_parameters, some.stop - some.start))

    def awkward_cases(self, t: str) -> Cases:
        for name, grad, x, trains in self._cases(t):
            yield name, grad, x, *[spec(t, x.shape[0], 4)] * 2, spec(t, 12) if trains else None, trains, 4


class BatchNormBackward(ChannelNormBackward):
    def pooled(self, tensor: Tensor, option: Any) -> tuple[Tensor, list[int]]:
        return tensor, [0, *range(2, tensor.ndim)]

    def pools(self, call: Operands) -> int:
        return int(call.x.shape[1])

    def piece(self, share: Share, *args: Any) -> Piece:
        part = share(args[1].shape[1])
        vectors = (cut(each, -1, part) for each in args[2:5])
        return Piece(1 - args[1].ndim, part, (args[0][:, part], args[1][:, part], *vectors, *args[5:]))

    def awkward_cases(self, t: str) -> Cases:
        vectors = [spec("float32", 12)] * 3
        for name, grad, x, trains in self._cases(t):
            yield name, grad, x, *vectors, trains, "library" if name == "image" and t != "bfloat16" else "native"
        yield "features", *[spec(t, 37, 12)] * 2, *vectors, True, "native"


class RowNormBackward(NormBackward):
    def pooled(self, tensor: Tensor, option: Any) -> tuple[Tensor, list[int]]:
        return tensor, list(range(tensor.ndim - len(option), tensor.ndim))

    def pools(self, call: Operands) -> int:
        return math.prod(call.x.shape[: -len(call.option)])

    def piece(self, share: Share, *args: Any) -> Piece:
        x, shape = args[1], args[-1]
        part = share(x.shape[dim := longest(x.shape, len(shape))])
        return Piece(dim, part, (*(cut(each, dim, part) for each in args[:4]), *args[4:]))

    def obstacle(self, *specs: Any) -> str | None:
        _, x, _, rstd, _, _, shape = specs
        if x.ndim == len(shape) or rstd.shape != (*x.shape[: -len(shape)], *[1] * len(shape)):
            return "the input is one row, or the saved statistics do not fit"
        return super().obstacle(*specs)

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        leading = range(-specs[1].ndim, -len(specs[-1]))
        return *(each and tokens.resize_dims(each, resize, *leading) for each in specs[:4]), *specs[4:]

    def kin(self, *specs: Any) -> Kin:
        grad, x, mean, rstd, *others = specs
        row_dims = len(specs[-1])
        return with_free_rows(x, row_dims, with_free_rows(grad, row_dims).fixed[0], *_dtypes(mean, rstd), *others)

    def awkward_cases(self, t: str) -> Cases:
        cases: list[tuple[Any, ...]] = [
            ("aligned", *[spec(t, 2, 11, 320)] * 2, (320,), True),
            ("ragged_views", spec(t, 37, 75, gap=1), spec(t, 37, 75, gap=2, skip=1), (75,), True),
            ("frozen_permuted", spec(t, 2, 19, 40), spec(t, 2, 19, 40, order=(0, 2, 1)), (40,), False),
            ("two_dims", *[spec(t, 5, 6, 8)] * 2, (6, 8), False),
        ]
        for name, grad, x, shape, trains in cases:
            rstd = spec("float32", *x.shape[: -len(shape)], *[1] * len(shape))
            weight = None if name == "two_dims" else spec(t, *shape)
            yield name, grad, x, rstd if self is LAYER_NORM_BACKWARD else None, rstd, weight, trains, shape


def _suggested_layout(x: Tensor) -> torch.memory_format:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
    return layout if not x.is_contiguous() and x.is_contiguous(memory_format=layout) else torch.contiguous_format


def _group_norm_gradients(call: Operands) -> Any:
    """Autograd makes these copies before it calls the operator, which reads no strides."""
    layout = _suggested_layout(call.x) if call.x.is_cpu else torch.contiguous_format
    grad, x = (each.contiguous(memory_format=layout) for each in call[:2])
    sizes = *x.shape[:2], math.prod(x.shape[2:]), call.option
    return aten.native_group_norm_backward(grad, x, *call[2:5], *sizes, call.wanted)


def _layer_norm_gradients(call: Operands) -> Any:
    grad, x, mean, rstd, weight, _, shape = call
    if x.is_cpu:  # whose kernel wants them in the parameters' dtype
        mean, rstd = (each.to(x if weight is None else weight) for each in (mean, rstd))
    return aten.native_layer_norm_backward(grad, x, shape, mean, rstd, weight, weight, call.wanted)


def _rms_norm_gradients(call: Operands) -> Any:
    grad, x, _, rstd, weight, _, shape = call
    if x.is_cuda and _private.fused_rms_norm_backward:
        return _private.fused_rms_norm_backward(grad, x, shape, rstd, weight, call.wanted[:2])
    return [RMS_NORM_BACKWARD.reference(*call).to(x.dtype).contiguous()]  # torch too writes it out here


def native_batch_norm_gradients(call: Operands) -> Any:
    grad, x, mean, rstd, weight = call[:5]
    return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, 0.0, call.wanted)


def _batch_norm_gradients(call: Operands) -> Any:
    grad, x, mean, rstd, weight, _, kernel = call
    if kernel == "native" or not x.is_cuda:
        return native_batch_norm_gradients(call)
    layout = _suggested_layout(x)
    args = x.contiguous(memory_format=layout), grad.contiguous(memory_format=layout), weight, None, None, mean, rstd
    if torch.version.hip:
        return aten.miopen_batch_norm_backward(*args, 1e-5)  # the saved statistics hold the real eps
    return aten.cudnn_batch_norm_backward(*args, 1e-5, x.new_empty(0, dtype=torch.uint8))


GROUP_NORM_BACKWARD = GroupNormBackward("group_norm_backward", _group_norm_gradients)
LAYER_NORM_BACKWARD = RowNormBackward("layer_norm_backward", _layer_norm_gradients)
RMS_NORM_BACKWARD = RowNormBackward("rms_norm_backward", _rms_norm_gradients)
BATCH_NORM_BACKWARD = BatchNormBackward("batch_norm_backward", _batch_norm_gradients)


def _step(op: NormBackward, tensors: Args, option: Any, wanted: Sequence[bool], obstacle: str | None = None) -> Step:
    def unpack(out: Any) -> list[Tensor | None]:
        gradients = out if isinstance(out, tuple) else (out,)
        return [gradients[place] if is_wanted else None for place, is_wanted in enumerate(wanted)]

    obstacle = obstacle if wanted[0] else "the input needs no gradient"
    return Step(op, (*tensors, any(wanted[1:]), option), unpack, obstacle)


@steps(aten.native_group_norm_backward)
def _group_norm(*args: Any) -> Step:
    _, x, mean, rstd, _, batch, channels, _, groups, wanted = args
    fits = x.shape[:2] == (batch, channels) and mean.shape == rstd.shape == (batch, groups)
    return _step(GROUP_NORM_BACKWARD, args[:5], groups, wanted, None if fits else "the sizes are not the tensors'")


@steps(aten.native_layer_norm_backward)
def _layer_norm(*args: Any) -> Step:
    grad, x, shape, mean, rstd, weight, bias, wanted = args
    differ = weight is not None and bias is not None and weight.dtype != bias.dtype
    obstacle = "the weight and the bias differ in dtype" if differ else None
    return _step(LAYER_NORM_BACKWARD, (grad, x, mean, rstd, weight), tuple(shape), wanted, obstacle)


@steps(_private.fused_rms_norm_backward)
def _rms_norm(*args: Any) -> Step:
    grad, x, shape, rstd, weight, wanted = args
    return _step(RMS_NORM_BACKWARD, (grad, x, None, rstd, weight), tuple(shape), wanted)


@steps(aten.native_batch_norm_backward)
def _batch_norm(*args: Any) -> Step:
    grad, x, weight, _, _, mean, rstd, training, _, wanted = args
    obstacle = None if training else "its statistics are frozen"
    return _step(BATCH_NORM_BACKWARD, (grad, x, mean, rstd, weight), "native", wanted, obstacle)


@steps(aten.miopen_batch_norm_backward, aten.cudnn_batch_norm_backward)
def _library_batch_norm(*args: Any) -> Step:
    x, grad, weight, _, _, mean, rstd, _, *buffers = args
    obstacle = "cuDNN kept a buffer of its own" if any(each.numel() for each in buffers) else None
    return _step(BATCH_NORM_BACKWARD, (grad, x, mean, rstd, weight), "library", [True] * 3, obstacle)
