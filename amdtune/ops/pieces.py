"""A piece of a call: a smaller call of the same op, whose result is a slice of the whole one's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

Share: TypeAlias = Callable[[int], slice]  # which of so many rows, channels or groups the piece takes


class Piece(NamedTuple):
    dim: int  # of the result, counted from its end
    part: slice
    args: tuple[Any, ...]

    def of(self, result: Tensor) -> Tensor:
        return result.narrow(self.dim, self.part.start, self.part.stop - self.part.start)


def longest(shape: Sequence[int], but_last: int = 0) -> int:
    """The dimension, counted from the end, along which a tensor can be cut most finely."""
    return max(range(-len(shape), -but_last), key=shape.__getitem__)


def cut(tensor: Any, dim: int, part: slice) -> Any:
    """An operand's share of a piece: all of it, if it is broadcast along that dimension."""
    if tensor is None or tensor.ndim < -dim or tensor.shape[dim] == 1:
        return tensor
    return tensor.narrow(dim, part.start, part.stop - part.start)


def along(dim: int, share: Share, x: Tensor, *others: Any) -> Piece:
    """For an op that treats the slices of its first argument separately."""
    part = share(x.shape[dim])
    return Piece(dim, part, (cut(x, dim, part), *others))
