"""The operators of training, which only a dispatch mode sees. Each has several results, where an op has one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from amdtune.ops.base import Args, Bound, Op, spells


class Step(NamedTuple):
    """A call of such an operator, as a call of an op."""

    op: "TrainingOp"
    args: Args
    unpack: Callable[[Any], Sequence[Any] | None]  # from what a winner returns to what the operator does, if it can
    obstacle: str | None = None


Binder: TypeAlias = Callable[..., Step | None]  # None if this call of the operator is no part of training
STEPS: dict[int, Binder] = {}  # by the id of an operator


class TrainingOp(Op):
    """Its `stock` function is its one spelling."""

    stock_stands_in = True

    def __init__(self, name: str, stock: Callable[..., Any]) -> None:
        super().__init__(name, stock)
        spells(stock)(lambda *args, obstacle=None: Bound(self, args, obstacle))


def steps(*operators: Any) -> Callable[[Binder], Binder]:
    """Register the decorated binder for the default overloads of these aten packets. It gets their arguments."""

    def register(bind: Binder) -> Binder:
        STEPS.update({id(each.default): bind for each in operators if each})
        return bind

    return register
