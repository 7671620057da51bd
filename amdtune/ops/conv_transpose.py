"""conv_transpose1d, 2d and 3d(input, weight, bias, stride, padding, output_padding, groups, dilation), with tuples."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import switches
from amdtune.ops.base import Bound, Cases, Op, as_int, as_ints, spells, wide_dtype
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.family import Kin, with_free_pixels
from amdtune.ops.pieces import Piece, Share, longest
from amdtune.ops.spec import TensorSpec


class Transposed(NamedTuple):
    """The arguments, as tensors or as specs."""

    x: Any
    weight: Any
    bias: Any
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    dilation: tuple[int, ...]

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def filters(self) -> int:
        return int(self.weight.shape[1] * self.groups)

    @property
    def reach(self) -> list[int]:
        """From a filter's first tap to its last."""
        return [gap * (taps - 1) for gap, taps in zip(self.dilation, self.kernel, strict=True)]

    @property
    def out_size(self) -> list[int]:
        dims = zip(self.x.shape[2:], self.stride, self.padding, self.reach, self.output_padding, strict=True)
        return [(n - 1) * step - 2 * pad + reach + more + 1 for n, step, pad, reach, more in dims]

    def by_taps(self, sums: torch.dtype, products: torch.dtype) -> Tensor:
        """One GEMM a filter tap, added to every pixel that the stride lets it reach. Beyond the input are zeros."""
        margins = [(reach + max(more, 0)) // step + 1 for reach, more, step in self._dims("reach", "output_padding")]
        x = F.pad(self.x, [side for margin in reversed(margins) for side in (margin, margin)])
        out = x.new_zeros((len(x), self.filters, *self.out_size), dtype=sums)
        for tap in itertools.product(*map(range, self.kernel)):
            target, source = out, x
            for dim, (gap, pad, step) in enumerate(self._dims("dilation", "padding")):
                skipped, start = divmod(tap[dim] * gap - pad, step)
                target = target[(slice(None),) * (2 + dim) + (slice(start, None, step),)]
                source = source.narrow(2 + dim, margins[dim] - skipped, target.shape[2 + dim])
            if target.numel():
                pixels = source.to(products).reshape(len(x), self.groups, -1, target[0, 0].numel())
                filters = self.weight[(..., *tap)].to(products).unflatten(0, (self.groups, -1)).mT
                target += (filters @ pixels).view(target.shape)
        return out if self.bias is None else out.add_(self.bias.view(-1, *[1] * len(margins)))

    def _dims(self, *names: str) -> Any:
        return zip(*(getattr(self, name) for name in names), self.stride, strict=True)


class ConvTranspose(Op):
    autocast = "lower"
    fp32_rtol = 2e-5

    def __init__(self, dims: int) -> None:
        super().__init__(f"conv_transpose{dims}d", getattr(F, f"conv_transpose{dims}d"))

    def reference(self, *args: Any) -> Tensor:
        wide = wide_dtype(args[0])
        return Transposed(*args).by_taps(wide, wide)

    def piece(self, share: Share, *args: Any) -> Piece:
        """Some rows of the result, from the input's rows that reach them. The paddings crop it to those."""
        conv = Transposed(*args)
        size = conv.out_size
        part = share(size[dim := longest(size)])
        step, start, last = conv.stride[dim], part.start + conv.padding[dim], conv.x.shape[dim] - 1
        first = min(max(0, (start - conv.reach[dim]) // step), last)
        rows = min((part.stop + conv.padding[dim]) // step, last) - first + 1
        padding, more = list(conv.padding), list(conv.output_padding)
        padding[dim] = start - first * step
        more[dim] = part.stop - part.start - ((rows - 1) * step - 2 * padding[dim] + conv.reach[dim] + 1)
        x = conv.x.narrow(dim, first, rows)
        return Piece(dim, part, conv._replace(x=x, padding=tuple(padding), output_padding=tuple(more)))

    def obstacle(self, *specs: Any) -> str | None:
        conv = Transposed(*specs)
        x, weight, bias, stride, padding, output_padding, groups, dilation = conv
        if x.ndim != weight.ndim:
            return "the input has no batch dimension"
        overhangs = any(not 0 <= more < max(ways) for more, *ways in zip(output_padding, stride, dilation, strict=True))
        if overhangs or min(padding) < 0 or min(groups, *stride, *dilation) < 1:
            return "the options do not fit"
        if x.shape[1] != weight.shape[0] or x.shape[1] % groups or (bias and bias.shape != (conv.filters,)):
            return "the channels or the bias do not fit"
        return super().obstacle(*specs) if min(conv.out_size) > 0 else "the padding leaves no result"

    def kin(self, *specs: Any) -> Kin:
        """A result's side of 1 blurs its layout."""
        return with_free_pixels(*specs, tuple(n == 1 for n in Transposed(*specs).out_size))

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        conv = Transposed(*specs)
        return conv.x.shape[0], conv.filters, *conv.out_size

    def condition(self, *args: Any) -> None:
        args[1].mul_(args[1][:, 0].numel() ** -0.5)

    def switches(self, device_type: str, dtype: torch.dtype) -> list[switches.Switch]:
        return switches.of_convolution(device_type, dtype)

    def work(self, *specs: Any) -> int:
        return math.prod([*specs[0].shape, *specs[1].shape[1:]])

    def awkward_cases(self, dtype: str) -> Cases:
        return (case for case in _awkward_cases(dtype) if TRANSPOSED[case[1].ndim - 2] is self)


def _awkward_cases(t: str) -> Cases:
    def conv(name: str, x: TensorSpec, weight: TensorSpec, *, groups: int = 1, **options: Any) -> tuple[Any, ...]:
        defaults = {"stride": 2, "padding": 0, "output_padding": 0, "dilation": 1}
        *geometry, dilation = (as_ints(options.get(key, n), x.ndim - 2) for key, n in defaults.items())
        bias = spec(t, weight.shape[1] * groups) if options.get("bias", True) else None
        return name, x, weight, bias, *geometry, groups, dilation

    image, video = spec(t, 2, 16, 7, 9), spec(t, 1, 8, 3, 4, 5)
    yield conv("vocoder", spec(t, 1, 16, 37), spec(t, 16, 5, 16), stride=8, padding=4)
    yield conv("gaps_between", spec(t, 2, 6, 21, gap=3, skip=1), spec(t, 6, 4, 2), stride=3, output_padding=2)
    yield conv("doubling", in_channels_last(image), spec(t, 16, 8, 2, 2), bias=False)
    yield conv("in_groups", image, spec(t, 16, 3, 4, 3), stride=(2, 1), padding=1, output_padding=(1, 0), groups=2)
    yield conv("uneven", image, spec(t, 16, 5, 3, 3), padding=(1, 3), output_padding=1, dilation=(1, 2))
    yield conv("volume", video, spec(t, 8, 4, 1, 4, 2), stride=(1, 2, 2), padding=(0, 1, 0))


TRANSPOSED = {dims: ConvTranspose(dims) for dims in (1, 2, 3)}


def bind_transposed(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Bound:
    geometry = (as_ints(each, dims) for each in (stride, padding, output_padding))
    return Bound(TRANSPOSED[dims], (input, weight, bias, *geometry, as_int(groups), as_ints(dilation, dims)))


for _dims, _op in TRANSPOSED.items():
    _packet = getattr(aten, _op.name)
    spells(_op.stock, _packet, getattr(_packet, "input", None))(partial(bind_transposed, _dims))
