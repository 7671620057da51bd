"""A decorated callable finds, for each signature, the form in which it runs fastest: perhaps as stock."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from amdtune import _private
from amdtune.backends import registry
from amdtune.cache import FORMAT, Line, Verdict, machine_of, results_at
from amdtune.intercept import switch
from amdtune.intercept.frame import CURRENT, Decision
from amdtune.ops import key_of
from amdtune.scope import costs
from amdtune.scope.arguments import Arguments, as_text
from amdtune.scope.contest import STOCK_FORM, Contest
from amdtune.scope.entry import Account, Aside, Entry, Form, enclosing
from amdtune.scope.graph.graphs import Graphs, NoGraph
from amdtune.scope.graph.replay import Replay
from amdtune.scope.policy import Policy
from amdtune.scope.report import WholeCall
from amdtune.tuning import timing

# So many signatures are told apart by exact sizes, and then by powers of two. All later ones share a verdict.
_MOST_EXACT, _MOST_COARSE = 16, 64
_MOST_SHORTCUTS = 4096

_registry_changes = 0


def _count_registry_change() -> None:
    global _registry_changes
    _registry_changes += 1


registry.on_change.append(_count_registry_change)


class CallableAccount(Account):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._plans: dict[Hashable, _Plan] = {}
        self._registry_changes = _registry_changes
        # By function and signature, for calls outside any other scope: the last graph, or None for stepping aside.
        self._shortcuts: dict[Hashable, weakref.ref[Replay] | None] = {}
        self._aside: Aside | None = None

    def whole_calls(self) -> Sequence[WholeCall]:
        return [plan.summary() for plan in list(self._plans.values())]

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._registry_changes != _registry_changes:  # there may be new winners
            self._plans, self._shortcuts, self._registry_changes = {}, {}, _registry_changes
        # After a model has run, all this code is out of the CPU's caches and ten times slower. So the way for a call
        # that has stepped aside, or has a graph, is as short as can be.
        if self._aside and CURRENT.get() is None:
            arguments = Arguments(args, kwargs)
            try:
                shortcut = self._shortcuts[function, arguments.signature()]
            except (KeyError, TypeError):  # symbolic sizes have no hash
                pass
            else:
                if shortcut is None:
                    return self._aside.run(function, args, kwargs)
                if (replay := shortcut()) and replay.repeats(arguments) and not switch.is_off():
                    return replay(arguments.tensors)
        parent = enclosing()
        policy = self.policy.within(parent.policy) if parent else self.policy
        idle = policy.enabled is False or not (policy.kind or self.policy.graph) or switch.is_off()
        if idle or policy.on_miss in ("record", "error") or _private.is_being_traced():
            return self.run(None, function, args, kwargs)[0]
        with _private.without_function_modes():
            arguments = Arguments(args, kwargs)
            signature = arguments.signature()
            plan = self._plans.get((function, policy, signature)) or self._plan(function, policy, arguments)
        result = plan.call(arguments)
        graph = plan.graphs.last_replayed if plan.form and plan.form.graph else None
        if (graph or plan.form == STOCK_FORM) and parent is None and len(self._shortcuts) < _MOST_SHORTCUTS:
            self._shortcuts[function, signature] = graph
            self._aside = self._aside or Aside(self)
        return result

    def _plan(self, function: Callable[..., Any], policy: Policy, arguments: Arguments) -> "_Plan":
        signature = arguments.signature() if len(self._plans) < _MOST_EXACT else arguments.coarse_signature()
        if (function, policy, signature) not in self._plans and len(self._plans) >= _MOST_EXACT + _MOST_COARSE:
            signature = None
        key = function, policy, signature
        return self._plans.get(key) or self._plans.setdefault(key, _Plan(self, function, policy, signature, arguments))

    def run(
        self, form: Form | None, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Entry]:
        entry = Entry(self, alone=True, form=form, place=function)
        try:
            return function(*args, **kwargs), entry
        finally:
            entry.close()


class _Plan:
    """How one function runs for one signature under one policy. It never runs more often than it is called."""

    def __init__(
        self,
        account: CallableAccount,
        function: Callable[..., Any],
        policy: Policy,
        signature: Hashable,
        first: Arguments,
    ) -> None:
        self._account, self._function, self._policy, self._signature = account, function, policy, signature
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        shapes = ("nested" if t.is_nested else "x".join(map(str, t.shape)) or "()" for t in first.tensors)
        self._shapes = ", ".join(shapes) if signature else "..."
        self._lock = threading.Lock()  # held by the one call that is being measured
        self.graphs = Graphs(function, lambda form, args, kwargs: account.run(form, function, args, kwargs))
        self.form: Form | None = None  # the verdict
        self._contest: Contest | None = None
        self._place: tuple[Any, str] | None = None  # of the verdict in the table
        self._times: Mapping[str, float] = {}
        self._notes: list[str] = []

    def summary(self) -> WholeCall:
        contest = self._contest
        times, notes = (contest.times, [*self._notes, *contest.notes]) if contest else (self._times, self._notes)
        return WholeCall(self._name, self._shapes, self.form and self.form.name, times, tuple(dict.fromkeys(notes)))

    def call(self, arguments: Arguments) -> Any:
        form = self.form
        if form is not None:
            return self._replay(form, arguments) if form.graph else self._eager(form, arguments)[0]
        if _is_capturing() or not self._lock.acquire(blocking=False):
            return self._eager(Form(), arguments)[0]
        try:
            if self.form is not None:
                return self._eager(Form(), arguments)[0]
            return self._race(self._contest, arguments) if self._contest else self._first_call(arguments)
        finally:
            self._lock.release()

    def _eager(self, form: Form, arguments: Arguments) -> tuple[Any, Entry]:
        return self._account.run(form, self._function, arguments.args, arguments.kwargs)

    def _replay(self, form: Form, arguments: Arguments) -> Any:
        outcome = self.graphs.call(form, arguments)
        if isinstance(outcome.trouble, NoGraph):  # from now on, the best of the other forms
            self._notes.append(f"no graph: {outcome.trouble.reason}")
            eager = [each for each in _FORMS if not each.graph and each.name in self._times]
            self.form = min(eager, key=lambda each: self._times[each.name], default=Form())
        return outcome.result

    def _first_call(self, arguments: Arguments) -> Any:
        result, entry = self._eager(Form(), arguments)
        counts = {decision: calls for decision, calls in entry.last_counts.items() if decision}
        device = _device_of(arguments, counts)
        self._place = machine_of(device), self._key(counts)
        forms = self._forms(counts, device)
        stored = entry.routes.table.verdicts.get(self._place)
        followed = next((form for form in forms if stored and form.name == stored.form), None)
        if stored and followed:
            self.form, self._times = followed, dict(stored.times)
        elif self._policy.on_miss == "stock" and (len(forms) > 1 or not all(decision.winner for decision in counts)):
            self.form = Form(channels_last=any(form.channels_last for form in forms))
            self._notes.append('there is no stored verdict, and only on_miss="tune" races whole calls')
        elif len(forms) == 1:
            self._settle(forms[0], {})
        else:
            self._contest = Contest(forms)
        return result

    def _forms(self, counts: Mapping[Decision, int], device: torch.device) -> list[Form]:
        """Those worth a race, plainest first."""
        flows = self._policy.keep_strides is False and any(each.call.op in ("conv2d", "conv3d") for each in counts)
        wins = any(decision.replaces_stock for decision in counts)
        graph = bool(self._account.policy.graph)
        if graph and device.type != "cuda":
            graph = False
            self._notes.append("no graph: the call runs on the CPU")
        if not (wins or flows or graph):
            self._notes.append("no candidate beats stock here")
        wanted = (form for form in _FORMS if (flows or not form.channels_last) and (graph or not form.graph))
        return [form for form in wanted if wins or form != Form()]

    def _race(self, contest: Contest, arguments: Arguments) -> Any:
        form, spent = contest.next_form(), self._budget_spent()
        if form.graph:
            outcome, seconds = timing.time_whole_call(partial(self.graphs.call, form, arguments))
            result = outcome.result
            if isinstance(outcome.trouble, NoGraph):
                for each in [each for each in contest.forms if each.graph]:
                    contest.withdraw(each, f"no graph: {outcome.trouble.reason}")
            else:
                contest.record(form, None if outcome.trouble else seconds)
        else:
            (result, entry), seconds = timing.time_whole_call(partial(self._eager, form, arguments))
            contest.record(form, seconds if self._budget_spent() == spent else None, steady=not entry.sights)
            if contest.forms == [STOCK_FORM, Form()] and _gains_clearly(entry, seconds):
                contest.withdraw(STOCK_FORM, "its winners save far more than intercepting costs")
        if contest.winner:
            self._notes += contest.notes
            self._settle(contest.winner, contest.times)
        return result

    def _budget_spent(self) -> float:
        parent = enclosing()
        return (parent.budget if parent and self._account.policy.budget is None else self._account.budget).spent

    def _settle(self, form: Form, times: Mapping[str, float]) -> None:
        self.form, self._times, self._contest = form, times, None
        self.graphs.keep_only(form)
        if times and self._place and self._policy.on_miss != "stock":
            verdict = Verdict(form.name, tuple((name, float(f"{seconds:.4g}")) for name, seconds in times.items()))
            results_at(self._policy.rules().persist).add(
                [Line(FORMAT, self._place[1], self._place[0], verdict=verdict)]
            )

    def _key(self, counts: Mapping[Decision, int]) -> str:
        """A verdict holds for the same code, signature, forms and winners."""
        winners = {(key_of(each.call), each.winner.identity) for each in counts if each.winner and each.replaces_stock}
        forms = self._policy.kind, self._policy.keep_strides is False, bool(self._account.policy.graph)
        digest = hashlib.sha256(repr((as_text(self._signature), forms, sorted(winners))).encode()).hexdigest()
        return f"{self._name} {digest[:16]}"


_FORMS = [STOCK_FORM, Form(), Form(channels_last=True), Form(graph=True), Form(channels_last=True, graph=True)]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _device_of(arguments: Arguments, counts: Mapping[Decision, int]) -> torch.device:
    for tensor in arguments.tensors:
        if tensor.is_cuda:
            return tensor.device
    ran_on = {decision.call.device for decision in counts} or {tensor.device.type for tensor in arguments.tensors}
    if "cuda" in ran_on or (not ran_on and torch.cuda.is_initialized()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _gains_clearly(entry: Entry, seconds: float) -> bool:
    """Only if kernels fill most of the call: where the host is the slower side, their savings are not the call's."""
    counts = [(decision, calls) for decision, calls in entry.last_counts.items() if decision]
    saved, busy = (sum(part(*count) for count in counts) for part in (costs.time_saved, costs.kernel_time))
    intercepting = entry.stay.time_intercepting(sum(calls for _, calls in counts))
    return saved > costs.CLEAR_GAIN * intercepting and 2 * busy > seconds
