"""gelu(input, approximate), silu(input, inplace), silu_(input) and the three gated activations of one input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune._private import aten
from amdtune.ops import tokens
from amdtune.ops.base import Args, Bound, Cases, Op, spells
from amdtune.ops.cases import in_channels_last, spec
from amdtune.ops.family import Kin, freed, with_free_rows
from amdtune.ops.in_place import InPlace
from amdtune.ops.pieces import Piece, Share, along, longest


class Activation(Op):
    def piece(self, share: Share, *args: Any) -> Piece:
        return along(longest(args[0].shape), share, *args)

    def kin(self, *specs: Any) -> Kin:
        """The width of a row is free too, as it is an image's width or the length of a sound."""
        x = tokens.flatten_rows(specs[0])
        if x.numel <= tokens.EXACT_UP_TO * x.shape[-1]:
            return Kin((freed(x, [x.ndim - 1]), *specs[1:]), (x.numel,))
        return Kin((freed(x, range(x.ndim)), *specs[1:]), (x.numel,))

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        return tokens.resize_rows(specs[0], resize), *specs[1:]

    def fold(self, *specs: Any) -> Args:
        return tokens.flatten_rows(specs[0]), *specs[1:]

    def obstacle(self, *specs: Any) -> str | None:
        return super().obstacle(*specs) if specs[0].ndim else "the input is a scalar"


class Gelu(Activation):
    def awkward_cases(self, t: str) -> Cases:
        yield "exact", spec(t, 33, 131, skip=1), "none"
        yield "tanh", spec(t, 8, 1024), "tanh"


class Silu(Activation):
    def awkward_cases(self, t: str) -> Cases:
        yield "channels_last", in_channels_last(spec(t, 2, 40, 9, 13)), False

    def tidy_cases(self, t: str) -> Cases:
        yield "rows", spec(t, 2, 9, 512), False


class SiluInPlace(InPlace, Activation):
    changes = (0,)

    def as_stock(self, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(input: Tensor) -> Tensor:
            if (out := kernel(input)).data_ptr() != input.data_ptr():
                return input.copy_(out)
            torch.autograd.graph.increment_version(input)  # or backward would not notice the change
            return input

        return run

    def obstacle(self, *specs: Any) -> str | None:
        """A copy of such a view has other strides, and stock rejects one whose elements overlap."""
        return super().obstacle(*specs) if specs[0].is_dense else "the input has gaps or overlaps"

    def awkward_cases(self, t: str) -> Cases:
        yield "channels_last", in_channels_last(spec(t, 2, 40, 9, 13))
        yield "unaligned", spec(t, 33, 131, skip=1)


class Gated(Activation):
    def __init__(self, name: str, activation: Callable[[Tensor], Tensor]) -> None:
        def stock(input: Tensor) -> Tensor:
            if not input.ndim or input.shape[-1] % 2:
                raise ValueError(f"{name} needs an even last dimension, [..., 2d], not {list(input.shape)}")
            width = input.shape[-1] // 2
            return activation(input[..., :width]) * input[..., width:]

        super().__init__(name, stock)
        spells(stock)(lambda input: Bound(self, (input,)))

    def piece(self, share: Share, *args: Any) -> Piece:
        return along(longest(args[0].shape, 1), share, *args) if args[0].ndim > 1 else Op.piece(self, share, *args)

    def kin(self, *specs: Any) -> Kin:
        return with_free_rows(specs[0], 1)

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return (*specs[0].shape[:-1], specs[0].shape[-1] // 2)

    def awkward_cases(self, t: str) -> Cases:
        yield "few_tokens", spec(t, 2, 2 * 5120)
        yield "odd_view", spec(t, 3, 7, 2 * 301, gap=1, skip=1)
        yield "narrow", spec(t, 40, 2 * 3)


GELU = Gelu("gelu", lambda input, approximate: F.gelu(input, approximate=approximate))
SILU = Silu("silu", F.silu)
SILU_IN_PLACE = SiluInPlace("silu_", partial(F.silu, inplace=True))
SILU_AND_MUL = Gated("silu_and_mul", F.silu)
GELU_AND_MUL = Gated("gelu_and_mul", F.gelu)
GELU_TANH_AND_MUL = Gated("gelu_tanh_and_mul", partial(F.gelu, approximate="tanh"))


@spells(F.gelu, aten.gelu)
def _gelu(input: Tensor, *, approximate: str = "none") -> Bound:
    return Bound(GELU, (input, approximate))


@spells(F.silu, aten.silu)
def _silu(input: Tensor, inplace: bool = False) -> Bound:
    return _silu_in_place(input) if inplace else Bound(SILU, (input, False))


@spells(aten.silu_)
def _silu_in_place(input: Tensor) -> Bound:
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise TypeError("stock refuses to change this tensor")
    return Bound(SILU_IN_PLACE, (input,))
