"""Entering and leaving: the life of one stay in a scope."""

import atexit
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from amdtune.cache import Line
from amdtune.cache.recorder import recorder_for
from amdtune.intercept import stack, switch
from amdtune.intercept.frame import CURRENT, Decision, Frame, first_open
from amdtune.intercept.routes import routes_for
from amdtune.scope import costs
from amdtune.scope.policy import DEFAULT_BUDGET, Policy
from amdtune.scope.report import Report, Tally, WholeCall
from amdtune.tuning import Budget

_lock = threading.RLock()  # of tallies, and of the open entries whose counts they do not have yet
_open: dict["Entry", None] = {}
_process_tally = Tally()
_accounts: weakref.WeakSet["Account"] = weakref.WeakSet()  # those of decorators
_contiguous_places: set[Hashable] = set()  # `with` statements in which channels-last did not pay


class Form(NamedTuple):
    """One way to run the code in a scope. A decorator races them."""

    intercepts: bool = True
    channels_last: bool = False
    graph: bool = False

    @property
    def name(self) -> str:
        base = "graph" if self.graph else "intercept" if self.intercepts else "stock"
        return base + "+channels_last" * self.channels_last


class Account:
    """What a scope keeps over all its entries."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.budget = Budget(DEFAULT_BUDGET if policy.budget is None else policy.budget)
        self.tally = Tally()

    def whole_calls(self) -> Sequence[WholeCall]:
        return ()

    def list_in_process_report(self) -> None:
        with _lock:
            _accounts.add(self)

    def __reduce__(self) -> tuple[Callable[[Policy], "Account"], tuple[Policy]]:
        """A deep copy or a pickle has the policy, with a fresh budget and report."""
        return type(self), (self.policy,)


class Entry(Frame):
    parent: "Entry | None"

    def __init__(self, account: Account, alone: bool, form: Form | None = None, place: Hashable = None) -> None:
        """Enter. `alone` says that no other task can run on this thread before `close`.

        With no `form`, channels-last flows if the policy lets it, unless it has not paid at this `place` in the code.
        """
        parent = enclosing()
        self.account, self.alone = account, alone
        self.policy: Policy = account.policy.within(parent.policy) if parent else account.policy
        around = parent.tallies if parent else (_process_tally,)
        self.tallies: tuple[Tally, ...] = around if account.tally in around else (*around, account.tally)
        self._own_tallies = self.tallies[len(around) if parent else 0 :]  # the others count this stay in their own
        budget = parent.budget if parent and account.policy.budget is None else account.budget
        self._place = None if form or self.policy.keep_strides is not False else (place, self.policy)
        form = form or Form(channels_last=self._place is not None and self._place not in _contiguous_places)
        rules = self.policy.rules(
            form.channels_last, form.graph, weighs_layouts=bool(self._place and form.channels_last)
        )
        super().__init__(parent, self.policy.kind if form.intercepts else None, routes_for(rules), budget)
        self.last_counts: dict[Decision | None, int] = {}
        if self.kind and not switch.is_off():
            self.routes.table.refresh()
        self._modes = stack.own_modes()
        self._began = self._modes[0].calls, self._modes[1].calls, time.perf_counter()
        with _lock:
            _open[self] = None
        self._outside = CURRENT.get()
        CURRENT.set(self)
        stack.hold(self, alone)

    def stay_so_far(self) -> costs.Stays:
        seconds = time.perf_counter() - self._began[2] - self.resolving if self.kind else 0.0
        calls = self._modes[0].calls - self._began[0], self._modes[1].calls - self._began[1]
        return costs.Stays(*calls, seconds) if self.sights else costs.Stays(*calls, seconds, sum(calls), seconds)

    def close(self) -> None:
        self.stay = self.stay_so_far()
        if self.parent:
            self.parent.resolving += self.resolving
            self.parent.sights += self.sights
        self.closed, self.kind = True, None
        if CURRENT.get() is self:
            CURRENT.set(first_open(self._outside))
        stack.release(self)
        self.spill()
        if self._place and costs.channels_last_pays(self.last_counts) is False:
            _contiguous_places.add(self._place)

    def spill(self) -> None:
        with _lock:
            counts, self.counts = self.counts, defaultdict(int)
            self.last_counts = counts
            if self.closed:
                _open.pop(self, None)
                for tally in self._own_tallies:
                    tally.stays = tally.stays.plus(self.stay)
            for tally in self.tallies:
                tally.add(counts)
        if self.routes.rules.on_miss == "record":
            recorded: defaultdict[Line, int] = defaultdict(int)
            for decision, calls in counts.items():
                if decision and decision.to_record:
                    recorded[decision.to_record] += calls
            recorder_for(self.routes.table).count(recorded)

    def chain(self) -> Iterator["Entry"]:
        """This entry, and those around it."""
        entry: Entry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent


class Aside:
    """A policy with no mode, for a call that has stepped aside outside any other scope. It costs next to nothing,
    as there is nothing to count and no mode to remove. Scopes inside nest in it as in any other."""

    def __init__(self, account: Account) -> None:
        self._entry = Entry(account, alone=True, form=Form(intercepts=False))
        self._entry.close()
        self._entry.closed = False

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside = CURRENT.set(self._entry)
        try:
            return function(*args, **kwargs)
        finally:
            CURRENT.reset(outside)


def current() -> Entry | None:
    frame = first_open(CURRENT.get())
    assert frame is None or isinstance(frame, Entry)
    return frame


def enclosing() -> Entry | None:
    """The entry in which a new one would nest."""
    frame = current() or stack.inherited_frame()
    assert frame is None or isinstance(frame, Entry)
    return frame


def innermost_entry_of(account: Account) -> Entry:
    """The running task's own; or any, if a scope is left from another context than it was entered in."""
    entry = current()
    for each in entry.chain() if entry else ():
        if each.account is account and not each.closed:
            return each
    with _lock:
        for each in reversed(_open):
            if each.account is account:
                return each
    raise RuntimeError("this amdtune scope was left more often than it was entered")


def report_of(account: Account | None) -> Report:
    tally = account.tally if account else _process_tally
    with _lock:
        total, accounts = tally.copy(), [account] if account else list(_accounts)
        for entry in _open:
            if tally in entry.tallies:
                total.add(entry.counts.copy())
            if tally in entry._own_tallies:
                total.stays = total.stays.plus(entry.stay_so_far())
    return total.report([call for each in accounts for call in each.whole_calls()])


@atexit.register
def _save_counts_of_open_entries() -> None:
    for entry in list(_open):
        if entry.routes.rules.on_miss == "record":
            entry.spill()
            recorder_for(entry.routes.table).flush()
