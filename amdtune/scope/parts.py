"""Where work enters a model: the methods that run it, and the modules that are called from outside."""

import contextlib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from amdtune import _private

OTHER_ENTRIES = re.compile(r"forward_\w+|(tiled_)?(encode|decode)(_\w+)?|get_\w+_features")

_DEEPEST = 2  # objects on the way from a holder to its modules, itself included
_LARGEST_CONTAINER = 1024  # a larger one is data, such as a vocabulary


def main_entry(kind: type[nn.Module]) -> str:
    """`forward`, unless torch makes it anew or compiles it from TorchScript."""
    is_plain = inspect.isfunction(inspect.getattr_static(kind, "forward")) and not _private.forward_is_generated(kind)
    return "forward" if is_plain else "__call__"


def other_entries(kind: type[nn.Module]) -> list[str]:
    """The methods beside `forward` that run a model, going by their names."""
    found = {name: inspect.getattr_static(kind, name) for name in dir(kind) if OTHER_ENTRIES.fullmatch(name)}
    suspends = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return [name for name, code in found.items() if inspect.isfunction(code) and not any(is_(code) for is_ in suspends)]


def has_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """An `encode` that takes text is a loop around the model, and not a way into it."""
    return any(isinstance(item, Tensor) for each in (*args, *kwargs.values()) for item in (each, *_items(each)))


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Its modules that run without its own `forward`."""
    if main_entry(type(module)) != "forward":
        return
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):  # a ModuleDict, say
        for child in module.children():
            yield from (child, *parts_of(child))
    elif callable(getattr(type(module), "generate", None)) or callable(getattr(module, "generate", None)):
        trunk = getattr(type(module), "base_model_prefix", None)  # of a model of transformers': `forward` runs it
        for name, each in module.named_modules():
            is_another_model = name and name.partition(".")[0] != trunk and hasattr(type(each), "base_model_prefix")
            if name.endswith("encoder") or is_another_model:
                yield each


def modules_held_by(holder: object) -> list[nn.Module]:
    """The outermost modules among its attributes, or theirs, in containers or not."""
    found: dict[int, nn.Module] = {}
    opened: dict[int, int] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            found[id(value)] = value
        elif opened.get(id(value), _DEEPEST + 1) > depth:
            opened[id(value)] = depth
            for item in _items(value):
                visit(item, depth)
            for item in _attributes(value) if depth < _DEEPEST else ():
                visit(item, depth + 1)

    visit(holder, 0)
    return list(found.values())


def _items(value: Any) -> Any:
    if not isinstance(value, (dict, list, tuple)) or len(value) > _LARGEST_CONTAINER:
        return ()
    return dict.values(value) if isinstance(value, dict) else value


def _attributes(value: Any) -> Iterator[Any]:
    """As they are stored: a property may load a model."""
    stored = getattr(value, "__dict__", {})
    if isinstance(value, (type, types.ModuleType)) or inspect.isroutine(value) or "__wrapped__" in stored:
        return
    yield from list(stored.values())
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield slot.__get__(value)
