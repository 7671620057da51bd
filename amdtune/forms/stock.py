"""Stepping aside: the call runs with no interception."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Form, Function, Invocation, Outcome, stock_must_not_run
from amdtune.intercept.stay import CURRENT, Owner, Stay


class Stock(Form):
    rank, name = 0, "stock"

    def __init__(self, scope: Owner) -> None:
        self._alone = Stay(scope, None, intercepts=False)

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form]:
        if not stock_must_not_run(first):
            yield cls(scope)

    def run(self, call: Invocation) -> Outcome:
        return call.run(intercepts=False)

    def shortcut(self, arguments: Arguments) -> Callable[[Function, Arguments], Any]:
        return self._run_alone

    def _run_alone(self, function: Function, arguments: Arguments) -> Any:
        """There is no mode to remove and nothing to count. The stay is only there for scopes inside to nest in."""
        outside = CURRENT.set(self._alone)
        try:
            return function(*arguments.args, **arguments.kwargs)
        finally:
            CURRENT.reset(outside)
