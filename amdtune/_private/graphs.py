"""Graph capture, and nested arguments."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

_C: Any = torch._C
_torch: Any = torch


tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map
tree_nodes: dict[type, Any] = _pytree.SUPPORTED_NODES
copy_all = _torch._foreach_copy_
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
_DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice", "_accelerator_emptyCache")
SYNCHRONISING_BUILTINS = (*_DEVICE_WAITS, "synchronize", "query")
# They read a status or a norm back, and have no tag that says so.
SYNCHRONISING_OPERATORS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_matrix_exp"}
EVENTS = (torch.Event, _C._CudaEventBase)
SCRIPT_OBJECTS = (_C.ScriptObject, _C.ScriptMethod)
VERSION = "_version"  # the attribute that counts the changes to a tensor
COMPILE_WORKERS = "torch._inductor.compile_worker"  # its threads wait for the processes that build kernels
OPERATOR_MODULES = ("torch._ops", "torch._library")
# The dicts of a module that decide what a call without gradients does, and its others.
MODULE_DICTS = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
MODULE_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if name[0] == "_"} - MODULE_DICTS


def _is_in(frame: FrameType, module: str, *functions: str) -> bool:
    return frame.f_globals.get("__name__") == module and frame.f_code.co_name in functions


def runs_hooks(frame: FrameType) -> bool:
    """A module that has no hooks takes a shorter way."""
    return _is_in(frame, "torch.nn.modules.module", "inner")


def finds_module_members(frame: FrameType) -> bool:
    """These look into a module's `__dict__`, but only for names that are in their code or in their caller's."""
    return _is_in(frame, "torch.nn.modules.module", "__getattr__", "__setattr__", "remove_from")


def joins_streams(frame: FrameType) -> bool:
    """Its event is one that a graph can hold."""
    return _is_in(frame, "torch.cuda.streams", "wait_stream")


def runs_compiled_code(frame: FrameType) -> bool:
    return _is_in(frame, "torch._dynamo.eval_frame", "compile_wrapper")


@contextlib.contextmanager
def before_device_waits(action: Callable[[], None]) -> Iterator[None]:
    """Inside, any thread calls `action` before it waits for a whole device or gives memory back to it."""

    def preceded(function: Any) -> Any:
        def wait(*args: Any) -> Any:
            action()
            return function(*args)

        return wait

    originals = {name: getattr(_C, name) for name in _DEVICE_WAITS if hasattr(_C, name)}
    vars(_C).update({name: preceded(function) for name, function in originals.items()})
    try:
        yield
    finally:
        vars(_C).update(originals)


def is_composite(overload: Any) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd"))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def current_stream_handle(index: int) -> int:
    return _C._cuda_getCurrentRawStream(index)  # type: ignore[no-any-return]


def abandon_capture_pool(index: int, pool: Any) -> None:
    """After a capture that could not be ended, the allocator may still serve the stream from the graph's pool."""
    with contextlib.suppress(RuntimeError):  # some versions have stopped already
        _C._cuda_endAllocateToPool(index, pool)
