"""A policy: what a scope allows, and what it does about a call that has no trials."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from amdtune.cache import STOCK, Results, default_path, results_at
from amdtune.ops import Call, TensorSpec, Tolerance, default_tolerance

Kind: TypeAlias = Literal["function", "dispatch"]
OnMiss: TypeAlias = Literal["tune", "stock", "record", "error", "later"]

_EXACT = Tolerance()


class Policy(NamedTuple):
    """None is a field that is not set. Pickles hold the fields by position, so a new one goes last."""

    backends: frozenset[str] | None = None
    ops: frozenset[str] | None = None
    tolerance: tuple[Tolerance, ...] | None = None  # those of every scope around that has set one
    persist: Path | Literal[False] | None = None
    on_miss: OnMiss | None = None
    budget: float | None = None
    intercept: Kind | None = None
    keep_strides: bool | None = None
    graph: bool | None = None
    enabled: bool | None = None
    skip_stock: frozenset[str] | None = None
    compile: bool | None = None

    def within(self, outer: "Policy") -> "Policy":
        """What holds inside `outer`: its fields where this sets none, and its limits always."""
        inherited = Policy(*(around if own is None else own for own, around in zip(self, outer, strict=True)))  # type: ignore[arg-type]
        return inherited._replace(
            backends=_narrowed(self.backends, outer.backends),
            ops=_narrowed(self.ops, outer.ops),
            skip_stock=(self.skip_stock or frozenset()) | (outer.skip_stock or frozenset()) or None,
            tolerance=tuple(dict.fromkeys((outer.tolerance or ()) + (self.tolerance or ()))) or None,
        )

    def in_form(self, channels_last: bool, graph: bool) -> "Policy":
        """As it holds for each call, once a form has settled what it only permits. Equal ones choose alike."""
        persist = default_path() if self.persist is None else self.persist
        return self._replace(
            persist=persist, keep_strides=not channels_last, graph=graph, budget=None, intercept=None, compile=None
        )

    @property
    def kind(self) -> Kind | None:
        """The mode that this policy needs; None if every call would run stock."""
        stock_only = (self.backends is not None and self.backends <= {STOCK}) or _EXACT in (self.tolerance or ())
        if stock_only or self.enabled is False or self.ops == frozenset():
            return None
        return self.intercept or "function"

    @property
    def results(self) -> Results:
        return results_at(default_path() if self.persist is None else self.persist or None)

    @property
    def tunes(self) -> bool:
        """Whether a miss is raced, now or later."""
        return self.on_miss in (None, "tune", "later")

    def skips_stock(self, op: str) -> bool:
        return self.skip_stock is not None and op in self.skip_stock

    def allows(self, backend: str) -> bool:
        return backend == STOCK or self.backends is None or backend in self.backends

    def covers(self, op: str) -> bool:
        return self.ops is None or op in self.ops

    def tolerances_for(self, call: Call, result: TensorSpec) -> Sequence[Tolerance]:
        """Each of them must admit a candidate."""
        return self.tolerance or [default_tolerance(call, result)]


def _narrowed(own: frozenset[str] | None, around: frozenset[str] | None) -> frozenset[str] | None:
    return own if around is None else around if own is None else own & around
