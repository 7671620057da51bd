"""The call runs eagerly, and each op goes to its winner."""

from collections.abc import Iterator

import torch

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Form, Invocation, Outcome, channels_last_may_flow, stock_must_not_run
from amdtune.intercept import layout
from amdtune.intercept.stay import Owner, Stay


class Intercepted(Form):
    rank = 1

    def __init__(self, channels_last: bool = False) -> None:
        self.channels_last, self.name = channels_last, "intercept" + "+channels_last" * channels_last

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form]:
        if stock_must_not_run(first) or any(choice.replaces_stock for choice, _ in first.served()):
            yield cls()
        if channels_last_may_flow(first):
            yield cls(channels_last=True)

    def run(self, call: Invocation) -> Outcome:
        outcome = call.run(channels_last=self.channels_last)
        if self.channels_last:
            end_channels_last(call.arguments, outcome.result)
        return outcome


def end_channels_last(arguments: Arguments, result: object) -> None:
    """The caller gets the layout that it gave, whichever form ran: its own `view` must not fail now and then."""
    with _private.without_function_modes():
        if not any(map(layout.is_channels_last, arguments.tensors)):
            for tensor in filter(layout.is_channels_last, Arguments((result,), {}).tensors):
                layout.restride(tensor)
