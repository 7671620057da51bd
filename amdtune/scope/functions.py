"""Putting a function, or any other callable, in a scope. The callable itself is left as it is."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

from torch.compiler import is_dynamo_compiling

from amdtune.forms.whole_calls import WholeCalls
from amdtune.intercept.stay import Owner
from amdtune.scope import steps

SCOPE = "_amdtune_account"  # the attribute that holds a decorated thing's scope. Pickles have this name

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # `functools.wraps` copies attributes, so none can mark ours


class Decorator(Owner, Protocol):
    whole_calls: WholeCalls


def wrap(target: Any, scope: Decorator) -> Any:
    """Pickles name this function: it must stay where it is."""
    if isinstance(target, TunedCallable) or (inspect.isfunction(target) and target in _wrappers):
        target = cast(Any, target).__wrapped__  # decorating again replaces the policy
    wrapper = _in_scope(target, scope)
    if hasattr(type(target), "__get__") and not isinstance(target, functools.partial) and not inspect.ismethod(target):
        _wrappers.add(functools.update_wrapper(wrapper, target))  # a function, so that in a class it is a method
    else:
        wrapper = functools.update_wrapper(TunedCallable(wrapper), target, updated=())
    vars(wrapper)[SCOPE] = scope
    return wrapper


class TunedCallable(functools.partial[Any]):
    """Stands for a bound method or a callable object, and is copied and pickled with it.

    It is a partial, as `inspect` looks through one to tell a coroutine or a generator.
    """

    def __reduce__(self) -> Any:
        return wrap, (self.__wrapped__, vars(self)[SCOPE])

    if sys.version_info >= (3, 14):  # a partial in a class is then a method. Dynamo trips on this up to torch 2.11

        def __get__(self, *_: object) -> "TunedCallable":
            return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or not hasattr(self.__wrapped__, name):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)


def as_key(target: Any) -> Callable[..., Any]:
    """The callable, with a hash that goes by its identity. An object may have none, or one that changes."""
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        return target
    key = functools.partial(target)
    vars(key).update(__wrapped__=target, __qualname__=getattr(target, "__qualname__", type(target).__qualname__))
    return key


def _in_scope(target: Any, scope: Decorator) -> Any:
    function = as_key(target)
    code = target if function is target else type(target).__call__
    if inspect.isasyncgenfunction(code):
        return steps.async_generator_function(scope, function)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await steps.run_coroutine(scope, function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from steps.run_generator(scope, function(*args, **kwargs)))

    def plain(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return target(*args, **kwargs)
        return scope.whole_calls.call(scope, function, args, kwargs)

    return coroutine if inspect.iscoroutinefunction(code) else generator if inspect.isgeneratorfunction(code) else plain
