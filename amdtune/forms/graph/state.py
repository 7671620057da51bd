"""The Python state that a captured call could see. While it stays as it was, a replay gives the call's answer."""

import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

_DEEPEST = 6  # steps from a root or a module
_LARGEST_CONTAINER = 4096
_OPAQUE = (type, types.ModuleType, str, bytes, int, float)


class _Cell:
    """A closure's variable, read as a dict's is."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _: None) -> Any:
        return self.cell.cell_contents


class _Binding(NamedTuple):
    holder: Any
    key: Any
    value: Any

    def holds(self) -> bool:
        try:
            return self.holder[self.key] is self.value
        except (LookupError, ValueError):
            return False


class State:
    """What is reachable from a function and its arguments: tensors, modules, and the objects that hold them."""

    def __init__(self, function: Callable[..., Any], objects: Iterable[Any]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.objects: dict[int, Any] = {}  # everything seen; it keeps the ids from being reused
        self._leads_to_tensors: dict[int, bool] = {}
        self._holders: list[tuple[Any, Any]] = []  # dicts and lists, each with a copy
        self._stateful: set[int] = set()  # the attribute dicts of objects such as KV caches
        self._bindings: list[_Binding] = []  # of tensors and what leads to them
        self._variables: list[_Binding] = []  # of the function's other globals and closure, and of training flags
        self._globals = getattr(_innermost(function), "__globals__", None)
        self._visit(function, 0)
        for each in objects:
            self._visit(each, 0, is_argument=True)

    def _visit(self, value: Any, depth: int, is_argument: bool = False) -> bool:
        """Returns whether a tensor or a module is reachable from the value."""
        if value is None or isinstance(value, _OPAQUE):
            return False
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            return True
        if isinstance(value, nn.Module):
            depth = 0
        if id(value) in self._leads_to_tensors or depth > _DEEPEST:
            return self._leads_to_tensors.get(id(value), False)
        self.objects[id(value)] = value
        self._leads_to_tensors[id(value)] = isinstance(value, nn.Module)
        self._leads_to_tensors[id(value)] = found = self._open(value, depth + 1, is_argument)
        return found

    def _open(self, value: Any, depth: int, is_argument: bool) -> bool:
        if isinstance(value, types.FunctionType):
            return self._open_function(value, depth)
        if isinstance(value, (dict, list)):
            return self._open_holder(value, depth, keep=is_argument)
        if isinstance(value, types.MethodType):
            value = value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            value = value.func, value.args, value.keywords
        if isinstance(value, tuple):
            return sum(self._visit(item, depth) for item in value[:_LARGEST_CONTAINER]) > 0
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return False
        if isinstance(value, nn.Module):
            self._variables.append(_Binding(attributes, "training", value.training))
            for hooks in (attributes["_forward_hooks"], attributes["_forward_pre_hooks"]):
                self._holders.append((hooks, hooks.copy()))
            return self._open_holder(attributes, depth, keep=True) or True
        found = self._open_holder(attributes, depth, keep=is_argument)
        if is_argument or any(isinstance(item, Tensor) for item in attributes.values()):
            self._stateful.add(id(attributes))
        return found

    def _open_holder(self, holder: Any, depth: int, keep: bool) -> bool:
        if len(holder) > _LARGEST_CONTAINER or type(holder).__getitem__ not in (dict.__getitem__, list.__getitem__):
            return False
        copy = dict(holder) if isinstance(holder, dict) else list(holder)
        items = copy.items() if isinstance(copy, dict) else enumerate(copy)
        found = [_Binding(holder, key, item) for key, item in items if self._visit(item, depth)]
        # Comparing a holder with its copy covers its other items. It would take an equal tensor for the same one.
        self._bindings += [binding for binding in found if isinstance(binding.value, Tensor)]
        if found or keep:
            self._holders.append((holder, copy))
        return bool(found)

    def _open_function(self, function: types.FunctionType, depth: int) -> bool:
        variables = []
        for cell in function.__closure__ or ():
            try:
                variables.append(_Binding(_Cell(cell), None, cell.cell_contents))
            except ValueError:  # not assigned yet
                continue
        if function.__globals__ is self._globals:  # the user's own file, and not all the libraries that it calls
            names = _global_names(function.__code__) & function.__globals__.keys()
            variables += [_Binding(function.__globals__, name, function.__globals__[name]) for name in names]
        found = False
        for variable in variables:
            leads_on = self._visit(variable.value, depth)
            (self._bindings if leads_on else self._variables).append(variable)
            found |= leads_on
        return found

    def change_that_replay_would_lose(self, after: "State") -> str | None:
        """What the call did, between this state and `after`, that its result depends on the next time."""
        if self.tensors.keys() != after.tensors.keys() or not all(binding.holds() for binding in self._bindings):
            return "it stores new tensors, as a growing KV cache does"
        if any(id(holder) in self._stateful and not _same(holder, copy) for holder, copy in self._holders):
            return "it changes an argument or a cache object in Python"
        return None

    def guard(self, before: "State") -> Callable[[], bool]:
        """A test that nothing has changed. It leaves out what the call itself changed, such as a counter."""
        volatile = {id(holder) for holder, copy in before._holders if not _same(holder, copy)}
        moved = {(_identity(each.holder), each.key) for each in before._variables if not each.holds()}
        steady = [each for each in self._holders if id(each[0]) not in volatile]
        holders, copies = [holder for holder, _ in steady], [copy for _, copy in steady]
        compared = set(map(id, holders))
        variables = [each for each in self._variables if id(each.holder) not in compared]
        bindings = self._bindings + [each for each in variables if (_identity(each.holder), each.key) not in moved]
        owners, keys, values = zip(*bindings, strict=True) if bindings else ((), (), ())

        def unchanged() -> bool:
            try:  # both comparisons run in C
                return all(map(operator.is_, map(operator.getitem, owners, keys), values)) and holders == copies
            except Exception:  # a key is gone, or a new value cannot be compared
                return False

        return unchanged


def _identity(holder: Any) -> int:
    return id(holder.cell if isinstance(holder, _Cell) else holder)


def _same(holder: Any, copy: Any) -> bool:
    if isinstance(holder, dict):
        return holder.keys() == copy.keys() and all(_alike(holder[key], value) for key, value in copy.items())
    return len(holder) == len(copy) and all(map(_alike, holder, copy))


def _alike(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, (int, float, str)) and a == b)


def _innermost(function: Any) -> Any:
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "__func__", None):
        function = inner
    return function


def _global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))
