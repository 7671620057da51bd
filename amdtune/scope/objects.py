"""Putting a module, or an object that holds modules, in a scope in place.

The object moves to a subclass that has the same name and compares equal, whose methods get each copy or replica as
`self`. Its scope is an attribute. `type(module)(...)` makes an object that has none, and runs as the base class does.
"""

import contextlib
import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from amdtune import _private
from amdtune.forms.graph import generation
from amdtune.intercept.stay import CURRENT
from amdtune.scope import parts
from amdtune.scope.functions import SCOPE, Decorator, as_key

_BASE = "_amdtune_base"  # what one of our subclasses, or of our methods, stands for
_IS_PART = "_amdtune_part"  # of a module that has the scope of a module around it
_ENTERS = "_amdtune_enters"  # of a `forward` that enters the scope. Hooks that wrap one copy its attributes


def decorate_module(module: nn.Module, scope: Decorator) -> None:
    """A part that was decorated by itself keeps its policy."""
    former = vars(module).get(SCOPE)
    for part in parts.parts_of(module):
        if vars(part).get(SCOPE) in (None, former) and not _private.is_compiled(type(part)):
            vars(_adopt(part, scope))[_IS_PART] = True
    vars(_adopt(module, scope)).pop(_IS_PART, None)


def decorate_holder(holder: object, modules: list[nn.Module], scope: Decorator) -> None:
    for module in modules:
        _decorate_component(module, scope)
    with contextlib.suppress(TypeError):  # a list, say, has no way to notice a new module
        _adopt(holder, scope)


def decorate_other_entries(kind: type[nn.Module], scope: Decorator) -> None:
    """Of a whole class."""
    for name in parts.other_entries(kind):
        method = getattr(kind, name)
        entry = _other_entry(getattr(method, _BASE, method), kind, name, lambda _: scope)
        setattr(entry, SCOPE, scope)
        setattr(kind, name, entry)


def _decorate_component(module: nn.Module, scope: Decorator) -> None:
    if not _private.is_compiled(type(module)):  # there is nothing to intercept, and trying would compile it twice
        decorate_module(module, scope)


def _adopt(target: Any, scope: Decorator) -> Any:
    kind: Any = type(target)
    if not hasattr(kind, _BASE):
        if isinstance(target, nn.Module) and _private.has_class_of_its_own(target):
            kind.__bases__ = (_tuned_class(kind.__base__),)
        else:
            object.__setattr__(target, "__class__", _tuned_class(kind))
    vars(target)[SCOPE] = scope
    if isinstance(target, nn.Module):
        _cover_own_forward(target)
    return target


@functools.cache
def _tuned_class(base: Any) -> type:
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= _module_members(base) if issubclass(base, nn.Module) else _holder_members(base)
    members |= _copying_members(base) | {_BASE: base}
    metaclass: Any = type(base)
    return _equal_to_its_base(metaclass)(base.__name__, (base,), members)  # type: ignore[no-any-return]


@functools.cache
def _equal_to_its_base(metaclass: Any) -> Any:
    """For code that asks `type(module) in kinds`, as diffusers' `from_pipe` does."""

    def plain(kind: object) -> object:
        return vars(kind).get(_BASE, kind) if isinstance(kind, type) else kind

    members = {"__eq__": lambda a, b: plain(a) is plain(b), "__hash__": lambda kind: object.__hash__(plain(kind))}
    return type(metaclass)(metaclass.__name__, (metaclass,), members)


# Entering the scope.


def _module_members(base: Any) -> dict[str, Any]:
    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if name in ("forward", "__class__") and SCOPE in self.__dict__:  # a hook came or went, or it was a lazy module
            _adopt(self, self.__dict__[SCOPE])

    members = {"__setattr__": set_attribute}
    if parts.main_entry(base) == "__call__":
        return members | {"__call__": _call_entry(base)}
    others = {name: _other_entry(getattr(base, name), base, name, _own_scope) for name in parts.other_entries(base)}
    return members | others | generation.members(base, _own_scope) | {"forward": _forward_entry(base)}


def _holder_members(base: Any) -> dict[str, Any]:
    def set_attribute(self: object, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if isinstance(value, nn.Module) and SCOPE in vars(self) and SCOPE not in vars(value):
            _decorate_component(value, vars(self)[SCOPE])

    return {"__setattr__": set_attribute}


def _own_scope(module: nn.Module) -> Decorator | None:
    return module.__dict__.get(SCOPE)


def _is_in(scope: Decorator) -> bool:
    stay = CURRENT.get()
    return stay is not None and stay.tally is scope.tally and not stay.closed


def _forward_entry(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own = self.__dict__
        scope = own.get(SCOPE)
        if scope is None or is_dynamo_compiling() or ((_IS_PART in own or "forward" in own) and _is_in(scope)):
            return base.forward(self, *args, **kwargs)
        return scope.whole_calls.call(scope, base.forward, (self, *args), kwargs)

    setattr(forward, _ENTERS, True)
    return forward


def _call_entry(base: Any) -> Any:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.__call__(self, *args, **kwargs)

    call.__qualname__ = f"{base.__qualname__}.forward"  # for reports
    return lambda self, /, *args, **kwargs: _run(_own_scope(self), call, (self, *args), kwargs)


def _other_entry(method: Any, kind: type, name: str, scope_of: Callable[[nn.Module], Decorator | None]) -> Any:
    is_hidden = getattr(method, "__name__", name) != name  # by a decorator, such as diffusers' for offloading
    function = _named(method, f"{kind.__qualname__}.{name}") if is_hidden else method

    @functools.wraps(method)
    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope = scope_of(self) if not is_dynamo_compiling() and parts.has_tensor(args, kwargs) else None
        return _run(scope, function, (self, *args), kwargs)

    setattr(entry, _BASE, method)
    return entry


def _named(method: Any, name: str) -> Any:
    """For reports and stored verdicts."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    functools.update_wrapper(call, method).__qualname__ = name
    return call


def _run(scope: Decorator | None, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As a whole call, unless it is inside one of the same scope."""
    if scope is None or is_dynamo_compiling() or _is_in(scope):
        return function(*args, **kwargs)
    return scope.whole_calls.call(scope, function, args, kwargs)


def _cover_own_forward(module: nn.Module) -> None:
    """Hooks such as accelerate's put a `forward` on the instance, which hides the class's."""
    own = vars(module).get("forward")
    if isinstance(own, functools.partial) and own.func is call_in_scope:
        own = own.args[1]
    if own and not hasattr(own, _ENTERS) and parts.main_entry(type(module)) == "forward":
        covered = functools.update_wrapper(functools.partial(call_own_forward, module, as_key(own)), own)
        setattr(covered, _ENTERS, True)
        vars(module)["forward"] = covered


def call_own_forward(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function: it must stay where it is."""
    return _run(_own_scope(module), forward, args, kwargs)


def call_in_scope(scope: Decorator, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What pickles of 0.1.0 have in place of `call_own_forward`."""
    return _run(scope, function, args, kwargs)


# Copies and pickles.


def _copying_members(base: Any) -> dict[str, Any]:
    def reduce(self: Any, protocol: int) -> Any:
        """Pickle cannot find this class by its name, which is the base's."""
        make, args, *rest = base.__reduce_ex__(self, max(2, protocol))
        if make is copyreg.__newobj__ and len(args) == 1:  # type: ignore[attr-defined]
            return new_tuned_module, (base,), *rest
        make, *args = (base if each is type(self) else each for each in (make, *args))
        return remake, (make, args, vars(self).get(SCOPE)), *rest

    def shallow(self: Any) -> Any:
        return _with_scope(base.__copy__(self), vars(self).get(SCOPE))

    def deep(self: Any, memo: dict[int, Any]) -> Any:
        return _with_scope(base.__deepcopy__(self, memo), copy.deepcopy(vars(self).get(SCOPE), memo))

    own_ways = {"__copy__": shallow, "__deepcopy__": deep}  # they may leave attributes behind
    return {"__reduce_ex__": reduce} | {name: way for name, way in own_ways.items() if hasattr(base, name)}


def _with_scope(duplicate: Any, scope: Decorator | None) -> Any:
    return _adopt(duplicate, scope) if scope else duplicate


def new_tuned_module(base: Any) -> Any:
    """Pickles name this function: it must stay where it is."""
    return base.__new__(_tuned_class(base))


def remake(make: Callable[..., Any], args: list[Any], scope: Decorator | None) -> Any:
    """Pickles name this function: it must stay where it is."""
    return _with_scope(make(*args), scope)
