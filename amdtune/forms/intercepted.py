"""The call runs eagerly, and each op goes to its winner."""

from collections.abc import Iterator

import torch

from amdtune.forms.form import Form, Invocation, Outcome, channels_last_may_flow, stock_must_not_run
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
        return call.run(channels_last=self.channels_last)
