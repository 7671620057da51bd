"""Mode stacks, bottom first, and what else decides who sees a call."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_torch: Any = torch
_PRE_DISPATCH = _C.DispatchKey.PreDispatch

function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack


def function_modes() -> list[Any]:
    return [function_mode_at(i) for i in range(_C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


def dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def set_dispatch_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


def only_sets_device(mode: Any) -> bool:
    return type(mode).__name__ == "DeviceContext"


def must_be_at_bottom(mode: Any) -> bool:
    """The mode behind `torch.set_default_device` asserts on exit that nothing lies under it."""
    return only_sets_device(mode) and hasattr(mode, "old_device")


class QuietDispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves torch.compile working and the module's "in a mode" globals alone."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports dynamo, which takes seconds: see hide_from_dynamo

    def __enter__(self) -> "QuietDispatchMode":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)


@functools.cache
def let_higher_order_operators_through(mode: Any) -> None:
    """Torch 2.8 ignores `supports_higher_order_operators`, and wants a rule for each operator and class of mode."""
    for operator in _torch._ops._higher_order_ops.values() if torch.__version__ < "2.9" else ():
        operator.py_impl(mode)(lambda _, *args, operator=operator, **kwargs: operator(*args, **kwargs))


without_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
without_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction


@functools.cache
def _import_dynamo_in_time() -> None:
    """In torch 2.8, importing it fails while function modes are off. Any backend or candidate may set that off."""
    if torch.__version__ < "2.9":
        with _C._EnableTorchFunction(), contextlib.suppress(Exception):  # it imports Triton, which may be broken
            importlib.import_module("torch._dynamo")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the calls inside from every mode, from autocast and from autograd."""
    modes = dispatch_modes()
    set_dispatch_modes([])
    try:
        _import_dynamo_in_time()
        with without_function_modes(), without_autocast(), torch.no_grad():
            yield
    finally:
        set_dispatch_modes(modes)


def is_being_traced() -> bool:
    """Whether calls are being recorded or transformed, and not simply run."""
    return bool(
        torch.compiler.is_compiling()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (_C._len_torch_dispatch_stack() and any(mode.is_infra_mode() for mode in dispatch_modes()))
    )


forward_ad_level = functools.partial(vars(forward_ad).__getitem__, "_current_level")  # -1 when it is off


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether a kernel that reads this tensor's memory by its strides sees its values."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_neg())
        and not (tensor._is_zerotensor() or _torch._is_functional_tensor(tensor))
        and _C._has_storage(tensor)
    )


@functools.cache
def has_autocast_rule(operator: str, device_type: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", f"Autocast{device_type.upper()}"))
