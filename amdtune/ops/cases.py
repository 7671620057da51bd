"""Cases: described calls on which every candidate must be right. Each op lists its own."""

from collections.abc import Sequence
from typing import NamedTuple

from amdtune.ops.base import OPS, Args
from amdtune.ops.spec import DTYPES, TensorSpec


class Case(NamedTuple):
    op: str
    name: str
    specs: Args

    def __str__(self) -> str:
        return f"{self.op}-{self.name}-{self.specs[0].dtype}"


def cases(*dtypes: str, tidy: bool = False) -> list[Case]:
    """Every op's awkward cases in these dtypes, and its tidy ones if asked."""
    return [
        Case(op.name, name, tuple(specs))
        for dtype in dtypes
        for op in OPS.values()
        if op.takes(dtype)
        for name, *specs in (*op.awkward_cases(dtype), *(op.tidy_cases(dtype) if tidy else ()))
    ]


def spec(dtype: str, *shape: int, order: Sequence[int] | None = None, gap: int = 0, skip: int = 0) -> TensorSpec:
    """A tensor with its dimensions stored in `order`, `gap` unused elements after each innermost run, and its
    first element `skip` elements past an aligned address."""
    strides, extent = [0] * len(shape), 1
    for place, dim in enumerate(reversed(order or range(len(shape)))):
        strides[dim] = extent
        extent = extent * shape[dim] + (0 if place else gap)
    return TensorSpec(shape, tuple(strides), dtype, skip * DTYPES[dtype].itemsize)


def in_channels_last(image: TensorSpec) -> TensorSpec:
    return spec(image.dtype, *image.shape, order=(0, *range(2, image.ndim), 1))
