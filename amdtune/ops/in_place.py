"""Ops that change some of their arguments. Races and checks run them on copies, so that they can run again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from amdtune.ops.base import Op


class InPlace(Op):
    """Its `stock` is pure, as every op's is. Its candidates are not, until the registry wraps them in `OnCopies`."""

    stock_stands_in = True
    changes: tuple[int, ...]  # the places of those arguments

    def __init__(self, name: str, stock: Callable[..., Tensor]) -> None:
        super().__init__(name, lambda *args: stock(*self.copies(args)))

    def copies(self, args: tuple[Any, ...]) -> list[Any]:
        return [arg.clone() if at in self.changes and arg is not None else arg for at, arg in enumerate(args)]

    def as_stock(self, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """With what stock does beside computing, and a kernel need not."""
        return kernel


@dataclass(frozen=True)
class OnCopies:
    op: InPlace
    kernel: Callable[..., Tensor]

    def __call__(self, *args: Any) -> Tensor:
        return self.op.as_stock(self.kernel)(*self.op.copies(args))

    @property
    def with_statistics(self) -> Callable[..., Any]:
        """Only if the kernel has it."""
        everything = self.kernel.with_statistics  # type: ignore[attr-defined]
        return lambda *args: everything(*self.op.copies(args))
