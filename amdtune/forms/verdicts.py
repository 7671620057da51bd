"""Where a verdict is stored. It holds for the same code, signature, forms and winners."""

import hashlib
import inspect
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from amdtune.cache import Place, machine_of
from amdtune.forms.arguments import as_text
from amdtune.forms.form import Invocation
from amdtune.intercept.stay import Stay
from amdtune.intercept.tally import Tally
from amdtune.ops import key_of


def places_of(name: str, signature: Hashable, call: Invocation, first: Stay) -> tuple[Place, Place]:
    """Its place, and the one that 0.1.0 gave it, which callables of one name shared."""
    choices = (choice for choice, _ in first.served() if choice.replaces_stock)
    winners = {(key_of(choice.call), choice.winner.identity) for choice in choices if choice.winner}
    forms = first.policy.kind, first.policy.keep_strides is False, bool(call.scope.policy.graph)
    compiles = ("compile",) * bool(call.scope.policy.compile)  # without it, the place is as it has always been
    shared = as_text(signature), forms + compiles, sorted(winners)
    # One function, or one class of module, can run very different models. They differ in how many ops they call.
    tally, code = first.add_to(Tally()), getattr(inspect.unwrap(call.function), "__code__", None)
    counts = (n.bit_length() for n in (tally.function_calls + tally.dispatch_calls, tally.recognised_calls))
    own = *shared, code and (code.co_firstlineno, code.co_names, code.co_varnames), *counts
    machine = machine_of(device_of(call.arguments.tensors, first))
    return (machine, f"{name} {_digest(own)}"), (machine, f"{name} {_digest(shared)}")


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def device_of(tensors: Sequence[Tensor], first: Stay) -> torch.device:
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    ran_on = {choice.call.device for choice, _ in first.served()} or {t.device.type for t in tensors}
    if "cuda" in ran_on or (not ran_on and torch.cuda.is_initialized()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
