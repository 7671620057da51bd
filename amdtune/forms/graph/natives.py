"""What is known of functions and objects that are written in C, whose work no tracing can see."""

import gc
import io
import struct
import types
from typing import Any

import torch

from amdtune import _private
from amdtune.forms.graph.code import is_library

# The modules of Python whose functions compute from their arguments alone, without a leading underscore.
_PURE = {
    *("abc", "array", "ast", "binascii", "bisect", "blake2", "builtins", "cmath", "codecs", "collections"),
    *("contextvars", "ctypes", "decimal", "functools", "hashlib", "heapq", "itertools", "json", "math", "operator"),
    *("re", "sre", "statistics", "string", "struct", "sys", "types", "typing", "unicodedata", "warnings", "weakref"),
    *("amdtune", "numpy", "torch", "triton"),
}
_NEVER_WAITS = {"__enter__", "__exit__", "get_ident", "release"}
_REASONS = {
    "random": "it draws random numbers in Python",
    "thread": "it works with other threads",
    "queue": "it works with other threads",
}
_IMMUTABLE = (
    *(int, float, complex, str, bytes, type(None), property, staticmethod, classmethod),
    *(types.CodeType, types.UnionType, types.GenericAlias, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
)
_DESCRIBE_CODE = ("dataclasses", "inspect", "re", "typing")  # their objects are made once, and only read
_POINTER = struct.calcsize("P")
_IS_HEAP_TYPE, _HOLDS_OBJECTS = 1 << 9, 1 << 14  # flags of a type


def why_no_replay(function: Any) -> str | None:
    """Why a built-in function must run at every call. Those of other extensions are taken to launch kernels."""
    name, owner = function.__name__, function.__self__
    kind = owner if isinstance(owner, type) else type(owner)
    if issubclass(kind, torch.Generator):
        return "it sets or reads the state of a random generator"
    if issubclass(kind, _private.EVENTS):
        return None if name == "__new__" else "it uses GPU events"
    module = function.__module__ or _module_of_method(kind, name)
    package = module.partition(".")[0].lstrip("_")
    if package == "torch" and name in _private.SYNCHRONISING_BUILTINS:
        return "it waits for the GPU"
    if (package in _PURE and name not in ("input", "setprofile")) or not is_library(module):
        return None
    if package == "thread" and (name in _NEVER_WAITS or kind.__name__ == "RLock"):
        return None
    return _REASONS.get(package, f"it calls {package}.{name}, which a replay would leave out")


def _module_of_method(kind: type, name: str) -> str:
    return next((base for base in reversed(kind.__mro__) if name in vars(base)), kind).__module__


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` may run the object's own code."""
    return issubclass(type(value), kinds)


def is_value(value: Any) -> bool:
    """Whether it can never change, and keeps nothing of the program's alive."""
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return not kind.__dictoffset__ and all(map(is_value, value))
    if issubclass(kind, type):
        return not value.__flags__ & _IS_HEAP_TYPE
    if kind is types.BuiltinFunctionType:
        owner = type(value.__self__)
        return owner is types.ModuleType or owner.__module__ == "pybind11_builtins" or is_value(value.__self__)
    if issubclass(kind, _IMMUTABLE) or kind.__module__ in _DESCRIBE_CODE:
        return True
    if kind.__flags__ & _HOLDS_OBJECTS or kind.__hash__ is None or hasattr(kind, "__next__"):
        return False
    is_scalar = kind.__module__ == "numpy" and kind.__name__ != "void"
    return is_scalar or (is_library(kind.__module__) and not kind.__dictoffset__ and not has_memory(value))


def has_memory(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def memory_of(value: Any) -> tuple[Any, ...]:
    with memoryview(value) as view:
        return view.format, view.shape, view.strides, view.tobytes()


def has_fields(kind: type) -> bool:
    """Whether its objects store anything beside their `__dict__`: slots, or the members of a C struct."""
    usual = object.__basicsize__ + _POINTER * ((kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0))
    return kind.__basicsize__ > usual or kind.__itemsize__ > 0


def why_opaque(value: Any) -> str | None:
    """Why a change in an object that has fields could go unseen."""
    kind = type(value)
    native = [base for base in kind.__mro__ if has_fields(base)]
    if "__slots__" in vars(native[-1]):
        return None
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return "an iterator"
    if issubclass(kind, _private.SCRIPT_OBJECTS):
        return "TorchScript"
    if not callable(value) and not any(is_library(base.__module__) for base in native):
        return f"a native {kind.__name__}"
    builtins = (each for each in gc.get_referents(value) if type(each) is types.BuiltinFunctionType)
    return next((f"a wrapper of {each.__name__}" for each in builtins if why_no_replay(each)), None)
