"""The right result, in higher precision, and how far another is from it. Both are computed piece by piece."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from amdtune.ops import Args, Op
from amdtune.ops.pieces import Piece
from amdtune.tuning.conform import WrongResult

_ELEMENTS_AT_ONCE = 2**23
_GLANCE_WORK, _GLANCE_ELEMENTS = 2**28, 2**19  # of each piece that a glance takes


def pieces_of(op: Op, args: Args, numbers: Iterable[int], count: int) -> Iterator[Piece]:
    """Some of about `count` pieces."""

    def share(number: int, length: int) -> slice:
        start = number * length // count
        return slice(start, max(start + 1, (number + 1) * length // count))

    last = None
    for number in numbers:
        piece = op.piece(partial(share, number), *args)
        if piece.part != last:
            last = piece.part
            yield piece


def _elements(op: Op, args: Args) -> int:
    return max(math.prod(op.result_shape(*args)), *(arg.numel() for arg in args if isinstance(arg, Tensor)))


def all_pieces(op: Op, args: Args) -> Iterator[Piece]:
    count = -(-_elements(op, args) // _ELEMENTS_AT_ONCE)
    return pieces_of(op, args, range(count), count)


def first_and_last_piece(op: Op, args: Args) -> list[Piece]:
    """Where kernels go wrong at a new size. A small call is taken whole."""
    count = max(op.work(*args) // _GLANCE_WORK, _elements(op, args) // _GLANCE_ELEMENTS)
    return list(pieces_of(op, args, [0, count - 1], count) if count > 2 else pieces_of(op, args, [0], 1))


class Reference:
    """It judges a result wherever it has a number that the result's dtype can hold, whatever stock gives there."""

    def __init__(self, op: Op, pieces: Iterable[Piece], dtype: torch.dtype, stock: Tensor | None = None) -> None:
        self._pieces = [(piece._replace(args=()), op.reference(*piece.args)) for piece in pieces]
        self.scale, limit = (
            _largest(values.abs() for _, values in self._pieces),
            (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max,
        )
        self.is_finite = self.scale <= limit
        self._masks: list[tuple[Tensor, Tensor]] = []  # where it cannot judge, and where stock is not finite
        if not self.is_finite:
            for piece, values in self._pieces:
                unjudged = ~(values.abs() <= limit)
                self._masks.append((unjudged, ~piece.of(stock).isfinite() if stock is not None else unjudged))
                values.masked_fill_(unjudged, 0)
            self.scale = _largest(values.abs() for _, values in self._pieces)

    def error(self, out: Tensor) -> float:
        """The largest absolute one. It is not finite if `out` has NaN or infinity where it should have none."""
        return _largest(self._differences(out))

    def _differences(self, out: Tensor) -> Iterator[Tensor]:
        for number, (piece, values) in enumerate(self._pieces):
            difference = (piece.of(out) - values).abs_()
            if self._masks:  # the inputs are spoilt, and the result may be so as widely as stock's
                unjudged, spoilt = self._masks[number]
                finite = piece.of(out).isfinite()
                if (unjudged & spoilt & finite).any():
                    raise WrongResult("its result is finite where stock's has NaN or infinity")
                difference.masked_fill_(unjudged | (spoilt & ~finite), 0)
            yield difference


def _largest(magnitudes: Iterable[Tensor]) -> float:
    """NaN if there is one."""
    return float(torch.stack([each.amax() for each in magnitudes]).amax())
