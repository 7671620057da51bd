"""What a form is: one way to run a whole call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.intercept import layout
from amdtune.intercept.enter import call_as_stock_would, enclosing, staying
from amdtune.intercept.routes import Expiry
from amdtune.intercept.stay import Owner, Stay
from amdtune.ops import OPS
from amdtune.tuning import Budget

Function: TypeAlias = Callable[..., Any]

FORMS: list[type["Form"]] = []  # plainest first


class Refusal(NamedTuple):
    """Why a form does not serve such calls."""

    of: str  # the parts of a form's name that are at fault, such as "graph"
    reason: str
    is_circumstantial: bool = False  # as a lack of memory is, which must not bind a later process
    until: Expiry | None = None  # when it ends after all, and the forms race anew

    def __str__(self) -> str:
        return f"no {self.of}: {self.reason}"

    def spreads_to(self, name: str) -> bool:
        """Whether it holds for another form too. One that is ready may need no more memory or time."""
        return not (self.is_circumstantial or self.until) and set(self.of.split("+")) <= set(name.split("+"))


class Outcome(NamedTuple):
    result: Any
    stay: Stay | None = None  # in which the function ran, if it did
    prepared: bool = False  # the form used this call to get ready, so its time says nothing
    refusal: Refusal | None = None


class Invocation(NamedTuple):
    """One whole call, as the user made it."""

    scope: Owner
    function: Function
    arguments: Arguments
    sizes_vary: bool = False  # so much that they share their races

    @property
    def size(self) -> Hashable:
        return self.arguments.coarse_signature() if self.sizes_vary else self.arguments.signature()

    @property
    def budget(self) -> Budget:
        around = enclosing()
        return around.budget if around and self.scope.policy.budget is None else self.scope.budget

    def run(self, **how: bool) -> Outcome:
        """Eagerly, in a stay with these keywords."""
        stay = Stay(self.scope, enclosing(), **how)
        if not how.get("graph"):  # a call before a capture must run the winners that the graph will hold
            stay.is_in_whole_call = lambda: True
        return Outcome(self.run_in(stay, self.arguments.args, self.arguments.kwargs), stay)

    def run_in(self, stay: Stay, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with staying(stay):
            result = call_as_stock_would(self.function, args, kwargs)
        if stay.routes.policy.keep_strides is False:
            # The caller gets the layout that it gave, whichever form ran: its own `view` must not fail now and then.
            with _private.without_function_modes():
                if not any(map(layout.is_channels_last, self.arguments.tensors)):
                    for tensor in filter(layout.is_channels_last, Arguments((result,), {}).tensors):
                        layout.restride(tensor)
        return result


class Form(ABC):
    """An instance serves one function for one signature. It runs the function at most once a call."""

    rank: ClassVar[int]  # a form must beat those of lower rank, which are plainer, by a margin
    name: str  # stable: results files refer to it
    channels_last = False
    compiles: ClassVar[bool] = False  # which takes long, so it starts when the others have been timed

    def __init_subclass__(cls) -> None:
        FORMS.append(cls)
        FORMS.sort(key=lambda form: form.rank)

    @classmethod
    @abstractmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator["Form | str"]:
        """Those worth a race, going by the first call, which was intercepted. Text is a note for the report."""

    @classmethod  # noqa: B027
    def foresee(cls, call: Invocation, first: Stay, device: torch.device) -> None:
        """A race will come. Work for it may be queued already."""

    @abstractmethod
    def run(self, call: Invocation) -> Outcome: ...

    def shortcut(self, arguments: Arguments) -> Callable[[Function, Arguments], Any] | None:
        """A quicker way for a call outside any other scope, once this form has won and run.

        After a model has run, all of our code is out of the CPU's caches and ten times slower.
        """
        return None

    def release(self) -> None:  # noqa: B027
        """It has lost: free what it holds."""


def channels_last_may_flow(first: Stay) -> bool:
    starts = (OPS[choice.call.op].starts_channels_last for choice, _ in first.served())
    return first.policy.keep_strides is False and any(starts)


def stock_must_not_run(first: Stay) -> bool:
    return any(choice.avoids_stock or first.policy.skips_stock(choice.call.op) for choice, _ in first.served())
