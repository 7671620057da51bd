"""An einsum of two operands as one `bmm`. It is arranged as in torch, so the result's strides and the key are the same
as under a dispatch mode, which meets torch's own `bmm`."""

import functools
import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from amdtune import _private

_TERM = r"([A-Za-z]*(?:\.\.\.)?[A-Za-z]*)"
_EQUATION = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")
_UNNAMED = "".join(map(chr, range(64)))  # labels for the dimensions under an ellipsis. They sort before the letters


class Operand(NamedTuple):
    place: int  # among the einsum's operands
    order: tuple[int, ...]
    shape: tuple[int, int, int]

    def of(self, operands: tuple[Tensor, ...]) -> Tensor:
        return operands[self.place].permute(self.order).reshape(self.shape)


class Contraction(NamedTuple):
    left: Operand
    right: Operand
    shape: tuple[int, ...]  # of the product, with a dimension for each label
    order: tuple[int, ...]

    def result(self, product: Tensor) -> Tensor:
        return product.view(self.shape).permute(self.order)


@functools.lru_cache(maxsize=1024)
def contraction(equation: str, *shapes: tuple[int, ...]) -> Contraction | None:
    """None for an einsum that is more or less than one product, or that stock rejects."""
    if (labels := _labels(equation, shapes)) is None or 0 in (*shapes[0], *shapes[1]):
        return None
    *terms, output = labels
    left, right = (
        {label: n for label, n in zip(*pair, strict=True) if n > 1} for pair in zip(terms, shapes, strict=True)
    )
    sizes, dropped = left | right, sorted(set("".join(terms)) - set(output))
    summed = [label for label in dropped if label in sizes]
    if not summed or any(label not in left or label not in right for label in summed) or right | left != sizes:
        return None
    kept = [*output, *(label for label in dropped if label not in sizes)]
    batch = [label for label in kept if label in left and label in right]
    rows = [label for label in kept if label in left and label not in right]
    columns = [label for label in kept if label not in left]
    first = int(bool(rows and columns) and kept.index(columns[-1]) < kept.index(rows[0]) and _swaps_operands())
    if first:
        rows, columns = columns, rows

    def operand(place: int, *groups: list[str]) -> Operand:
        term, wanted = terms[place], [label for group in groups for label in group]
        order = [term.index(label) for label in dict.fromkeys([*wanted, *term]) if label in term]
        count, height, width = (math.prod(sizes.get(label, 1) for label in group) for group in groups)
        return Operand(place, tuple(order), (count, height, width))

    stored = [label for label in (*batch, *rows, *columns) if label in output]
    return Contraction(
        operand(first, batch, rows, summed),
        operand(1 - first, batch, summed, columns),
        tuple(sizes.get(label, 1) for label in stored),
        tuple(map(stored.index, output)),
    )


def _labels(equation: str, shapes: tuple[tuple[int, ...], ...]) -> list[str] | None:
    """Of both operands and of the result: one character for each dimension, and no two alike."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    if not match or len(shapes) != 2 or equation.count(".") != 3 * equation.count("...") or "- " in equation:
        return None
    *terms, output = match.groups()
    hidden = [max(0, len(shape) - len(term) + 3) * ("." in term) for term, shape in zip(terms, shapes, strict=True)]
    unnamed, named = _UNNAMED[: max(hidden)], "".join(terms).replace(".", "")
    if output is None:
        output = "..." + "".join(sorted(label for label in named if named.count(label) == 1))
    left, right = (term.replace("...", unnamed[len(unnamed) - n :]) for term, n in zip(terms, hidden, strict=True))
    labels = [left, right, output.replace("...", unnamed)]
    fits = [len(left), len(right)] == list(map(len, shapes)) and set(labels[2]) <= set(left + right)
    return labels if fits and all(len(set(each)) == len(each) for each in labels) else None


@functools.cache
def _swaps_operands() -> bool:
    """Later versions of torch do so where it makes the result contiguous."""
    with _private.unobserved():
        square = torch.zeros(2, 2, dtype=torch.int64, device="cpu")
        return torch.einsum("ik,kj->ji", square, square).is_contiguous()
