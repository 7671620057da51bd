"""Calls that differ only in free sizes, such as batch, rows or height, are one family. They can share a winner."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from amdtune.ops import tokens
from amdtune.ops.spec import TensorSpec

Name = TypeVar("Name")

FARTHEST = 4.2  # times as large or small, in each free size: twice an image's height and width, and its padding


class Kin(NamedTuple):
    """A call's place in its family."""

    fixed: tuple[Any, ...]  # all that is not free: it names the family
    sizes: tuple[int, ...] = ()


def nearest(sizes: Sequence[int], others: Mapping[Name, Sequence[int]]) -> Name | None:
    """Of the same family, the one that is near enough to lend its winner."""
    ratios = {name: _ratio(sizes, theirs) for name, theirs in list(others.items())}
    name = min(ratios, key=ratios.__getitem__, default=None)
    return name if name is not None and ratios[name] <= FARTHEST else None


def _ratio(sizes: Sequence[int], others: Sequence[int]) -> float:
    return max([max(a, b) / max(1, min(a, b)) for a, b in zip(sizes, others, strict=True)], default=1)


def freed(spec: TensorSpec | None, dims: Container[int]) -> str | None:
    """As in a key, without these dimensions' sizes. Behind the batch, a size of 1 stays: it blurs the layout."""
    if spec is None:
        return None
    return spec.text(["*" if dim in dims and (size > 1 or not dim) else size for dim, size in enumerate(spec.shape)])


def with_free_rows(spec: TensorSpec, row_dims: int, *others: Any) -> Kin:
    flat, rows = tokens.flatten_rows(spec, row_dims), math.prod(spec.shape[: spec.ndim - row_dims])
    return Kin((freed(flat, range(flat.ndim - row_dims) if rows > tokens.EXACT_UP_TO else ()), *others), (rows,))


def with_free_pixels(spec: TensorSpec, *others: Any) -> Kin:
    """Of [batch, channels, *spatial], only the channels are fixed."""
    free = [0, *range(2, spec.ndim)] if spec.ndim > 2 else []
    return Kin((freed(spec, free), *others), (spec.numel // spec.shape[1],))
