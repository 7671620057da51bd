"""A call described without its data: what keys, reports and results files are made of."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import torch
from torch import Tensor

ALIGNMENT = 16  # bytes: the widest vector load

Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Sizes: TypeAlias = Annotated[tuple[Size, ...], msgspec.Meta(max_length=64)]

DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    shape: Sizes
    strides: Sizes
    dtype: str
    offset: Annotated[int, msgspec.Meta(ge=0, lt=ALIGNMENT)] = 0  # bytes past an aligned address

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides):
            raise ValueError("a tensor needs as many strides as sizes")

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), _DTYPE_NAMES[tensor.dtype], tensor.data_ptr() % ALIGNMENT)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: str) -> "TensorSpec":
        return cls(tuple(shape), _contiguous_strides(shape), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * DTYPES[self.dtype].itemsize

    @property
    def order(self) -> list[int]:
        """Dimensions from outermost to innermost, without the broadcast ones.

        Dimensions of size 1 count: their strides decide whether torch takes a tensor for channels-last.
        """
        stored = [dim for dim in range(self.ndim) if self.strides[dim]]
        return sorted(stored, key=lambda dim: (-self.strides[dim], self.shape[dim] == 1))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a run of memory, in any order."""
        return self.span == self.numel and not any(self._gaps().values())

    def _gaps(self) -> dict[int, int]:
        """Unused elements after each step of a dimension; negative where steps overlap."""
        gaps, extent = {}, 1
        for dim in reversed(self.order):
            if self.shape[dim] > 1:
                gaps[dim] = self.strides[dim] - extent
                extent = self.strides[dim] * self.shape[dim]
        return gaps

    def resized(self, shape: Sequence[int]) -> "TensorSpec":
        """Other sizes in the same layout. Only a contiguous tensor can change its rank."""
        if tuple(shape) == self.shape:
            return self
        if len(shape) != self.ndim:
            return TensorSpec.contiguous(shape, self.dtype)
        gaps, strides, extent = self._gaps(), [0] * self.ndim, 1
        for dim in reversed(self.order):
            strides[dim] = max(1, extent + gaps.get(dim, 0))
            extent = strides[dim] * shape[dim]
        return TensorSpec(tuple(shape), tuple(strides), self.dtype, self.offset)

    def layout(self) -> str:
        """The layout class in words; empty for an aligned, contiguous tensor."""
        if not self.offset and self.strides == _contiguous_strides(self.shape):
            return ""
        words = []
        order = self.order
        if order != sorted(order):
            words.append("order=" + ".".join(map(str, order)))
        if broadcast := [dim for dim in range(self.ndim) if self.shape[dim] > 1 and not self.strides[dim]]:
            words.append("broadcast=" + ".".join(map(str, broadcast)))
        gapped = sorted(dim for dim, gap in self._gaps().items() if gap)
        if gapped:
            words.append("gapped=" + ".".join(map(str, gapped)))
        if self.offset or any(self.strides[dim] * DTYPES[self.dtype].itemsize % ALIGNMENT for dim in gapped):
            words.append("unaligned")
        return " ".join(words)

    def text(self, sizes: Sequence[object]) -> str:
        layout = self.layout()
        return f"{self.dtype}[{','.join(map(str, sizes))}{' ' + layout if layout else ''}]"

    def __str__(self) -> str:
        return self.text(self.shape)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


Arg: TypeAlias = TensorSpec | bool | int | float | str | tuple[int, ...] | None


class Call(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One exact call of an op, with the arguments that its candidates get."""

    op: str
    device: str  # the type, such as "cuda"
    args: tuple[Arg, ...]
    switches: tuple[tuple[str, bool | str], ...] = ()  # those that are not at their defaults
    channels_last: bool = False  # the result is wanted in channels-last, whatever stock's layout
    statistics: bool = False  # what backward needs is wanted too

    @property
    def tensors(self) -> list[TensorSpec]:
        return [arg for arg in self.args if isinstance(arg, TensorSpec)]


def describe_arg(value: Any) -> Arg:
    if isinstance(value, Tensor):
        return TensorSpec.of(value)
    return str(value) if isinstance(value, torch.dtype) else value


def scalar_value(arg: Arg) -> Any:
    """The inverse of `describe_arg`, for all but tensors."""
    return DTYPES[arg.removeprefix("torch.")] if isinstance(arg, str) and arg.startswith("torch.") else arg
