"""A frame: one stay in a scope, as the modes see it."""

import itertools
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from amdtune.cache import STOCK, Line, Trial
from amdtune.ops import Call
from amdtune.tuning import Budget, Limits

if TYPE_CHECKING:
    from amdtune.intercept.routes import Routes

Kind: TypeAlias = Literal["function", "dispatch"]
OnMiss: TypeAlias = Literal["tune", "stock", "record", "error"]

MAX_DISTINCT_CALLS = 4096  # in a report; later ones are counted together


class UntunedError(RuntimeError):
    """A call has no stored result, and the policy is `on_miss="error"`."""


class Rules(NamedTuple):
    """The part of a policy that decides where a call goes. Scopes with equal rules share their routes."""

    persist: Path | None
    limits: Limits
    ops: frozenset[str] | None
    on_miss: OnMiss
    keep_strides: bool = True
    weighs_layouts: bool = False  # a channels-last call is tuned in the contiguous layout too, for comparison


@dataclass(eq=False, slots=True)
class Decision:
    """Where one exact call goes, and why."""

    call: Call
    winner: Trial | None = None  # stock's trial where stock won; None if untuned
    trials: tuple[Trial, ...] = ()
    note: str | None = None
    to_record: Line | None = None
    contiguous_time: float | None = None  # of a channels-last call's twin, at its best
    awaits_tuning: bool = False  # it was met during graph capture
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def replaces_stock(self) -> bool:
        return self.winner is not None and self.winner.backend != STOCK


class Frame:
    """A frame that intercepts nothing, because it is disabled, stock-only or closed, has no `kind`."""

    def __init__(self, parent: "Frame | None", kind: Kind | None, routes: "Routes", budget: Budget) -> None:
        self.parent, self.kind, self.routes, self.budget = parent, kind, routes, budget
        self.closed = False
        self.resolving = 0.0  # seconds spent on calls that had no route
        self.sights = 0  # how many those were
        self.counts: defaultdict[Decision | None, int] = defaultdict(int)  # None counts calls of excluded ops

    def spill(self) -> None:
        """Called when `counts` has grown large, to hand them on."""


CURRENT: ContextVar[Frame | None] = ContextVar("amdtune_frame", default=None)


def first_open(frame: Frame | None) -> Frame | None:
    """A task can outlive the scope in which it was started. It is then in the scopes around that one."""
    while frame is not None and frame.closed:
        frame = frame.parent
    return frame
