"""Putting a function, a module class or a module in a scope."""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from amdtune.forms.whole_calls import WholeCalls
from amdtune.intercept.stay import Owner
from amdtune.scope import steps

Target = TypeVar("Target")

_SCOPE = "_amdtune_account"  # pickles have this name
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # `functools.wraps` copies attributes, so none can mark ours


class Decorator(Owner, Protocol):
    whole_calls: WholeCalls


def decorate(target: Target, scope: Decorator) -> Target:
    if isinstance(target, nn.Module):
        _decorate_module(target, scope)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _wrap(target.forward, scope)
    elif isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(target.__func__, scope))
    elif callable(target) and not isinstance(target, type):
        return _wrap(target, scope)  # type: ignore[no-any-return]
    else:
        raise TypeError(
            f"amdtune.tuned takes a function, a method, an nn.Module or its class, not {target!r}. "
            "A policy goes in keywords, as in tuned(backends=[...])."
        )
    return target


def scope_of(decorated: Any) -> object:
    is_forward = getattr(decorated, "__name__", None) == "forward" and inspect.ismethod(decorated)
    holders = decorated, decorated.__self__ if is_forward else None, getattr(decorated, "forward", None)
    return next(filter(None, (getattr(holder, _SCOPE, None) for holder in holders)), None)


def call_in_scope(scope: Decorator, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function: it must stay where it is."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    return scope.whole_calls.call(scope, function, args, kwargs)


def _wrap(function: Any, scope: Decorator) -> Any:
    if isinstance(function, Hashable) and function in _wrappers:  # decorating again replaces the policy
        function = cast(Any, function).__wrapped__
    wrapper: Any
    if inspect.isasyncgenfunction(function):
        wrapper = steps.async_generator_function(scope, function)
    elif inspect.iscoroutinefunction(function):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await steps.run_coroutine(scope, function(*args, **kwargs))

    elif inspect.isgeneratorfunction(function):

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (yield from steps.run_generator(scope, function(*args, **kwargs)))

    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (
                function(*args, **kwargs)
                if is_dynamo_compiling()
                else scope.whole_calls.call(scope, function, args, kwargs)
            )

    functools.update_wrapper(wrapper, function)
    setattr(wrapper, _SCOPE, scope)
    _wrappers.add(wrapper)
    return wrapper


def _decorate_module(module: nn.Module, scope: Decorator) -> None:
    """The scope goes in a subclass, whose `forward` gets each copy or replica as `self`."""
    if not hasattr(type(module), "_amdtune_base"):
        module.__class__ = _tuned_class(cast(Any, type(module)))
    vars(module)[_SCOPE] = scope
    if own := vars(module).get("forward"):  # hooks such as accelerate's put one on the instance
        own = own.args[1] if isinstance(own, functools.partial) and own.func is call_in_scope else own
        module.forward = functools.update_wrapper(functools.partial(call_in_scope, scope, own), own)


@functools.cache
def _tuned_class(base: Any) -> type[nn.Module]:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope = self.__dict__.get(_SCOPE)  # `type(module)(...)` makes a module that has none
        if scope is None or is_dynamo_compiling():
            return base.forward(self, *args, **kwargs)
        return scope.whole_calls.call(scope, base.forward, (self, *args), kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        """Pickle cannot find this class by its name, which is the base's."""
        make, args, *rest = base.__reduce_ex__(self, max(2, protocol))
        return (new_tuned_module, (base,), *rest) if make is copyreg.__newobj__ else (make, args, *rest)  # type: ignore[attr-defined]

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, "forward": forward, "__reduce_ex__": reduce, "_amdtune_base": base}
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


def new_tuned_module(base: Any) -> Any:
    """Pickles name this function: it must stay where it is."""
    return base.__new__(_tuned_class(base))
