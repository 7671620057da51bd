"""The blocks that a model repeats. Those of one kind share their compiled code, which is far quicker to build."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import nn

from amdtune import _private
from amdtune.forms.form import Invocation
from amdtune.intercept.stay import tallying

_handler: ContextVar[Callable[..., Any]] = ContextVar("amdtune_blocks", default=_private.call_undiverted)
_users: Counter[nn.Module] = Counter()  # several threads may run one model
_diversion = _private.Diversion(lambda module, /, *args, **kwargs: _handler.get()(module, *args, **kwargs))


def models_of(call: Invocation) -> list[nn.Module]:
    """The modules that the function is given, is bound to, or names."""
    function = inspect.unwrap(call.function)
    found = [*call.arguments.objects, function, getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        found += [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
    return [each for each in found if isinstance(each, nn.Module)]


def repeated_blocks(models: Sequence[nn.Module]) -> dict[nn.Module, int]:
    """The outermost that have a twin, each with its kind. A single layer has too little to fuse."""
    kinds = {part: _kind_of(part) for model in models for part in model.modules() if _is_a_block(part)}
    counts = Counter(kinds.values())

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        if module in kinds and counts[kinds[module]] > 1:
            yield module
        else:
            for child in module.children():
                yield from outermost(child)

    found = {block: kinds[block] for model in models for block in outermost(model)}
    found_counts = Counter(found.values())  # a twin inside another block has that one's code
    return {block: kind for block, kind in found.items() if found_counts[kind] > 1}


def _is_a_block(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.children(), None) is not None


def _kind_of(module: nn.Module) -> int:
    """A number is quick to look up on every call. Two kinds that share one only share a limit on compilations."""
    return hash((*map(type, module.modules()), *(weight.shape for weight in module.parameters())))


@contextlib.contextmanager
def diverted(blocks: Sequence[nn.Module], to: Callable[..., Any]) -> Iterator[None]:
    """For this task alone, and with no trace afterwards."""
    global _users
    outside = _handler.set(to)
    with tallying:
        _users.update(blocks)
        _private.divert_calls(blocks, _diversion)
    try:
        yield
    finally:
        with tallying:
            _users -= Counter(blocks)
            _private.undivert_calls([block for block in blocks if block not in _users], _diversion)
        _handler.reset(outside)
