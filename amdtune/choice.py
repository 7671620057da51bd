"""What serves a call: a pure function of the call, a policy and stored trials, and so the same in every process."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from amdtune.cache import STOCK, Entry, Trial
from amdtune.cache.records import Identity
from amdtune.ops import OPS, Call, Tolerance, family_of, obstacle_to
from amdtune.policy import Policy

MARGIN = 1.05  # the speed-up that replaces stock
DISPATCH_SECONDS = 1e-6  # what sending a hit to a winner costs more than sending it to stock
_COLD_PYTHON_SECONDS = 5e-6  # what a winner's host time gains on stock's in a model, where no code stays in cache
_TIE = 1.02  # candidates this close go by name, so that noise does not reorder them

FASTEST = "it is the fastest that the policy admits"
UNBEATEN = "no candidate that the policy admits beats stock"
NO_RESULT = "it has no stored result"
SKIPPED = "`skip_stock` names this op"
NOT_WORTH_IT = "some of its candidates are costly to try, and wait until this call has taken that much time"


class Choice(NamedTuple):
    call: Call
    reason: str
    winner: Trial | None = None  # stock's trial where stock won. None if the call is untuned, and so runs stock
    trials: tuple[Trial, ...] = ()  # each with its reason, if it is set aside
    wants_tuning: bool = False
    borrowed: bool = False  # the trials are of another size. The winner's times are scaled to this one
    avoids_stock: bool = False  # the winner serves whatever its speed

    @property
    def replaces_stock(self) -> bool:
        return self.winner is not None and self.winner.backend != STOCK

    @property
    def time_saved(self) -> float:
        """Seconds a call."""
        winner = self.winner
        return winner.stock_time - winner.time if winner and winner.time and winner.stock_time else 0.0

    def overruled(self, reason: str) -> "Choice":
        """Stock runs, whatever won."""
        stock = next((trial for trial in self.trials if trial.backend == STOCK), None)
        return self._replace(reason=reason, winner=self.winner and stock, avoids_stock=False)


def choose(call: Call, policy: Policy, stored: Entry | None, absent: Iterable[Trial] = ()) -> Choice:
    """`stored` may be of another call of the family.

    `absent` has a reason for each candidate that cannot run here and now, whatever is stored of it.
    """
    if reason := obstacle_to(call) if policy.covers(call.op) else "the policy leaves this op out":
        return Choice(call, reason)
    known = stored.trials.items() if stored else ()
    trials = {who: trial for who, trial in known if policy.allows(trial.backend) and trial.reason != NOT_WORTH_IT}
    trials |= {trial.identity: trial for trial in absent}
    if not (stored and stored.stock and stored.result) or is_miss(stored, policy):
        return Choice(call, NO_RESULT, trials=tuple(trials.values()), wants_tuning=True)
    tolerances = policy.tolerances_for(call, stored.result)
    listed = tuple(judged(trial, tolerances) for trial in trials.values())
    borrowed = call != stored.call and family_of(call) != family_of(stored.call)
    why_not_stock = why_stock_is_avoided(stored, policy)
    best = by_time(listed) if why_not_stock else winners(listed, in_a_graph=bool(policy.graph))
    winner, reason = (best[0], why_not_stock or FASTEST) if best else (stored.stock, UNBEATEN)
    if borrowed:
        winner = _scaled(winner, growth(stored.call, call))
    return Choice(call, reason, winner, listed, borrowed=borrowed, avoids_stock=bool(best and why_not_stock))


def is_miss(stored: Entry | None, policy: Policy) -> bool:
    """A race that skipped stock says nothing to a policy that does not."""
    if stored is None or (stock := stored.stock) is None:
        return True
    return stock.refused and not policy.skips_stock(stored.call.op)


def why_stock_is_avoided(stored: Entry, policy: Policy) -> str | None:
    if policy.skips_stock(stored.call.op):
        return f"stock is not run: {SKIPPED}"
    stock = stored.stock
    return f"stock is set aside: {stock.reason}" if stock and stock.reason and not stock.refused else None


def is_measured(call: Call, policy: Policy, stored: Entry | None, candidate: Identity) -> bool:
    """Whether another race could tell this policy nothing new of the candidate."""
    if stored is None or (trial := stored.trials.get(candidate)) is None or trial.refused:
        return False
    if trial.time:
        return bool(trial.stock_time or why_stock_is_avoided(stored, policy))
    tolerances = policy.tolerances_for(call, stored.result) if stored.result else ()
    return bool(trial.reason or not is_accurate(trial, tolerances))


def is_accurate(trial: Trial, tolerances: Sequence[Tolerance]) -> bool:
    return bool(trial.checks) and all(
        error <= max(stock_error, tolerance.atol + tolerance.rtol * scale)
        for error, scale, stock_error in trial.checks
        for tolerance in tolerances
    )


def judged(trial: Trial, tolerances: Sequence[Tolerance]) -> Trial:
    """With a reason, if it is too inexact."""
    if trial.checks and not trial.reason and not is_accurate(trial, tolerances):
        return replace(trial, reason=f"its error of {trial.error:.2g} is out of tolerance")
    return trial


def winners(trials: Iterable[Trial], in_a_graph: bool) -> list[Trial]:
    """Of judged trials, those that may replace stock, best first."""
    admitted = (trial for trial in trials if trial.checks and not trial.reason)
    if in_a_graph:  # a replay dispatches nothing, so only device time counts
        replayed = (replace(t, time=t.device_time, host_time=None, stock_time=t.stock_device_time) for t in admitted)
        faster = [trial for trial in replayed if (trial.speedup or 0) >= MARGIN]
    else:
        faster = list(filter(beats_stock, admitted))
    tie = max((trial.speedup or 0 for trial in faster), default=0) / _TIE
    return sorted(faster, key=lambda trial: (-min(trial.speedup or 0, tie), trial.identity))


def by_time(trials: Iterable[Trial]) -> list[Trial]:
    """Of judged trials, those that are right, best first."""
    admitted = [trial for trial in trials if trial.checks and trial.time and not trial.reason]
    return sorted(admitted, key=lambda trial: (trial.time, trial.identity))


def beats_stock(trial: Trial) -> bool:
    if not (trial.time and trial.stock_time):
        return False
    host_time = trial.host_time + _COLD_PYTHON_SECONDS if trial.host_time else 0
    return max(trial.time + DISPATCH_SECONDS, host_time) * MARGIN <= trial.stock_time


def growth(lender: Call, call: Call) -> float:
    work = OPS[call.op].work
    return work(*call.args) / max(1, work(*lender.args))


def _scaled(trial: Trial, factor: float) -> Trial:
    names = "time", "device_time", "stock_time", "stock_device_time"
    times = {name: seconds * factor for name in names if (seconds := getattr(trial, name))}
    return replace(trial, **times, workspace=int(trial.workspace * factor))
