"""Running one call of a ComfyUI model as a whole call, so that no prompt has to wait for tuning."""

import functools
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor, nn

from amdtune.intercept.stay import outside_scopes
from amdtune.scope.scope import Scope, tuned
from amdtune.tuning import Budget, pending
from amdtune.tuning.idle import TUNER


class Tuning(NamedTuple):
    """A node's settings. It holds no model, so ComfyUI can free any."""

    channels_last: bool
    during_prompts: bool = False

    def run(self, module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The other arguments hold things such as the list of steps, which would make each prompt a new signature.
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        entry = _entry(f"{type(module).__name__}.{name}", self.channels_last)
        result = entry(functools.partial(method, *args, **kwargs), module, *tensors)
        if self.during_prompts:
            with outside_scopes():
                pending.work_through(UntilCancelled())
            import_module("comfy.model_management").throw_exception_if_processing_interrupted()
        return result


class UntilCancelled(Budget):
    """It never runs out, however long the server runs. Cancel ends it for the prompt that is waiting."""

    is_waited_for = False  # or a race would wait for self-tests, where it cannot be cancelled

    def __init__(self) -> None:
        super().__init__()
        self.warned = True

    @property
    def remaining(self) -> float:
        # ComfyUI's flag may stay set until the next prompt, so tuning between prompts must ignore it.
        is_prompt = threading.current_thread().name != TUNER
        return 0 if is_prompt and import_module("comfy.model_management").processing_interrupted() else self.seconds

    def is_replaced_by(self, other: Budget) -> bool:
        return other.remaining > 0


@functools.cache
def _entry(name: str, channels_last: bool) -> Callable[..., Any]:
    """Each has a scope of its own, so that the sizes of one model do not use up another's verdicts."""

    def entry(call: Callable[[], Any], *_signature: object) -> Any:
        return call()

    entry.__qualname__ = name
    scope: Scope = tuned(on_miss="later", keep_strides=not channels_last)
    scope.budget = UntilCancelled()
    return scope(entry)
