"""Entering and leaving: the life of one stay in a scope."""

import atexit
import threading
from collections import defaultdict
from collections.abc import Iterator

from amdtune.cache import Line
from amdtune.cache.recorder import recorder_for
from amdtune.intercept import stack, switch
from amdtune.intercept.frame import CURRENT, Frame, first_open
from amdtune.intercept.routes import routes_for
from amdtune.scope.policy import DEFAULT_BUDGET, Policy
from amdtune.scope.report import Report, Tally
from amdtune.tuning import Budget

_lock = threading.RLock()  # of tallies, and of the open entries whose counts they do not have yet
_open: dict["Entry", None] = {}
_process_tally = Tally()


class Account:
    """What a scope keeps over all its entries."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.budget = Budget(DEFAULT_BUDGET if policy.budget is None else policy.budget)
        self.tally = Tally()

    def __reduce__(self) -> tuple[type["Account"], tuple[Policy]]:
        """A deep copy or a pickle has the policy, with a fresh budget and report."""
        return Account, (self.policy,)


class Entry(Frame):
    parent: "Entry | None"

    def __init__(self, account: Account, alone: bool) -> None:
        """Enter. `alone` says that no other task can run on this thread before `close`."""
        parent = current() or stack.inherited_frame()
        assert parent is None or isinstance(parent, Entry)
        self.account, self.alone = account, alone
        self.policy: Policy = account.policy.within(parent.policy) if parent else account.policy
        around = parent.tallies if parent else (_process_tally,)
        self.tallies: tuple[Tally, ...] = around if account.tally in around else (*around, account.tally)
        budget = parent.budget if parent and account.policy.budget is None else account.budget
        super().__init__(parent, self.policy.kind, routes_for(self.policy.rules), budget)
        if self.kind and not switch.is_off():
            self.routes.table.refresh()
        with _lock:
            _open[self] = None
        self._outside = CURRENT.get()
        CURRENT.set(self)
        stack.hold(self, alone)

    def close(self) -> None:
        self.closed, self.kind = True, None
        if CURRENT.get() is self:
            CURRENT.set(first_open(self._outside))
        stack.release(self)
        self.spill()

    def spill(self) -> None:
        with _lock:
            counts, self.counts = self.counts, defaultdict(int)
            if self.closed:
                _open.pop(self, None)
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


def current() -> Entry | None:
    frame = first_open(CURRENT.get())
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
        return tally.report([entry.counts.copy() for entry in _open if tally in entry.tallies])


@atexit.register
def _save_counts_of_open_entries() -> None:
    for entry in list(_open):
        if entry.routes.rules.on_miss == "record":
            entry.spill()
            recorder_for(entry.routes.table).flush()
