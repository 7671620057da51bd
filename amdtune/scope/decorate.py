"""Putting a function, a module class or a module in a scope."""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from amdtune.scope import steps
from amdtune.scope.whole_call import CallableAccount

Target = TypeVar("Target")

_ACCOUNT = "_amdtune_account"
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # `functools.wraps` copies attributes, so none can mark ours


def decorate(target: Target, account: CallableAccount) -> Target:
    account.list_in_process_report()
    if isinstance(target, nn.Module):
        _decorate_module(target, account)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _wrap(target.forward, account)
    elif isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(target.__func__, account))
    elif callable(target) and not isinstance(target, type):
        return _wrap(target, account)  # type: ignore[no-any-return]
    else:
        raise TypeError(
            f"amdtune.tuned takes a function, a method, an nn.Module or its class, not {target!r}. "
            "A policy goes in keywords, as in tuned(backends=[...])."
        )
    return target


def account_of(decorated: Any) -> CallableAccount:
    module = (
        decorated.__self__
        if getattr(decorated, "__name__", None) == "forward" and inspect.ismethod(decorated)
        else None
    )
    for holder in (decorated, module, getattr(decorated, "forward", None)):
        if isinstance(account := getattr(holder, _ACCOUNT, None), CallableAccount):
            return account
    name = getattr(decorated, "__qualname__", type(decorated).__qualname__)
    raise ValueError(f"{name} is not decorated with amdtune.tuned. For a `with` block, use its scope's report().")


def call_in_scope(account: CallableAccount, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    return account.call(function, args, kwargs)


def _wrap(function: Any, account: CallableAccount) -> Any:
    if isinstance(function, Hashable) and function in _wrappers:  # decorating again replaces the policy
        function = cast(Any, function).__wrapped__
    wrapper: Any
    if inspect.isasyncgenfunction(function):
        wrapper = steps.async_generator_function(account, function)
    elif inspect.iscoroutinefunction(function):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await steps.run_coroutine(account, function(*args, **kwargs))

    elif inspect.isgeneratorfunction(function):

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (yield from steps.run_generator(account, function(*args, **kwargs)))

    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if is_dynamo_compiling() else account.call(function, args, kwargs)

    functools.update_wrapper(wrapper, function)
    setattr(wrapper, _ACCOUNT, account)
    _wrappers.add(wrapper)
    return wrapper


def _decorate_module(module: nn.Module, account: CallableAccount) -> None:
    """The scope goes in a subclass, whose `forward` gets each copy or replica as `self`."""
    if not hasattr(type(module), "_amdtune_base"):
        module.__class__ = _tuned_class(cast(Any, type(module)))
    vars(module)[_ACCOUNT] = account
    if own := vars(module).get("forward"):  # hooks such as accelerate's put one on the instance
        own = own.args[1] if isinstance(own, functools.partial) and own.func is call_in_scope else own
        module.forward = functools.update_wrapper(functools.partial(call_in_scope, account, own), own)


@functools.cache
def _tuned_class(base: Any) -> type[nn.Module]:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        account = self.__dict__.get(_ACCOUNT)  # `type(module)(...)` makes a module that has none
        if account is None or is_dynamo_compiling():
            return base.forward(self, *args, **kwargs)
        return account.call(base.forward, (self, *args), kwargs)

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
