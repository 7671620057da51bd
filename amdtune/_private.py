"""Every private name of torch and Triton that amdtune relies on, and their differences by version."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_torch: Any = torch
aten: Any = torch.ops.aten
_PRE_DISPATCH = _C.DispatchKey.PreDispatch

# Operators beneath the public functions. None where this torch has no such operator.

convolution = _torch._convolution
scaled_mm = _torch._scaled_mm
scaled_mm_spellings = (scaled_mm, aten._scaled_mm)
scaled_mm_v2_spellings = (getattr(torch, "_scaled_mm_v2", None), getattr(aten, "_scaled_mm_v2", None))
fused_rms_norm = getattr(aten, "_fused_rms_norm", None)
flash_attention = aten._scaled_dot_product_flash_attention
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu
efficient_attention = aten._scaled_dot_product_efficient_attention
cudnn_attention = aten._scaled_dot_product_cudnn_attention
math_attention = aten._scaled_dot_product_attention_math
nearest_exact_upsampling = (aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)


def schema_of(overload: Any) -> Any:
    return overload._schema


def decompose(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ body of a composite operator, as autograd's dispatch keys would."""
    return overload._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def ignoring_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's that runs its body where it would hand itself to a mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


# Guards: torch.compile's checks in C++, several times cheaper than reading attributes from Python.


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that tensors equal these in type, dtype, device, sizes, strides and `requires_grad`.

    It compares dispatch keys too, the thread's included. That tells apart sparse, negated and wrapped tensors,
    autocast, inference mode and torch.jit's tracing. It overlooks the dispatch modes that torch.compile ignores.
    """
    if len(set(map(id, tensors))) < len(tensors):  # one guard rejects a tensor that it is given twice
        guards = [tensor_guard([tensor]) for tensor in tensors]
        return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))
    guard = _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
    return guard.check  # type: ignore[no-any-return]


def global_state_guard() -> Callable[[], bool]:
    """A test that grad mode, deterministic mode and the reduced-precision GEMM flags are as they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check  # type: ignore[no-any-return]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep torch.compile from compiling this function as a frame of its own, without importing dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Mode stacks, bottom first.


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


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


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the calls inside from every mode, from autocast and from autograd."""
    modes = dispatch_modes()
    set_dispatch_modes([])
    try:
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


# Readers of process-wide switches. The public properties cost ten times as much, and every hit reads some.

deterministic = _C._get_deterministic_algorithms
cudnn_enabled = _C._get_cudnn_enabled
cudnn_benchmark = _C._get_cudnn_benchmark
cudnn_deterministic = _C._get_cudnn_deterministic
mkldnn_enabled = _C._get_mkldnn_enabled
preferred_blas = _C._get_blas_preferred_backend
fp16_accumulation = _C._get_cublas_allow_fp16_accumulation
fp16_reduction = _C._get_cublas_allow_fp16_reduced_precision_reduction
bf16_reduction = _C._get_cublas_allow_bf16_reduced_precision_reduction
flash_sdp_enabled = _C._get_flash_sdp_enabled
efficient_sdp_enabled = _C._get_mem_efficient_sdp_enabled
cudnn_sdp_enabled = _C._get_cudnn_sdp_enabled
math_sdp_enabled = _C._get_math_sdp_enabled


def reduced_fp32(library: str, op: str) -> bool:
    """Whether "cuda" or "mkldnn" may run an fp32 "matmul" or "conv" in TF32 or bf16."""
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9, where the older readers may raise
        return _C._get_fp32_precision_getter(library, op) in ("tf32", "bf16")
    if library == "cuda":
        return bool(_C._get_cublas_allow_tf32() if op == "matmul" else _C._get_cudnn_allow_tf32())
    return op == "matmul" and torch.get_float32_matmul_precision() == "medium"


def fp32_precision_reader(library: str, op: str) -> Callable[[], Any]:
    """Changes its answer whenever `reduced_fp32` does, at half the cost."""
    return functools.partial(getattr(_C, "_get_fp32_precision_getter", reduced_fp32), library, op)


def set_reduced_fp32(library: str, op: str, reduced: bool) -> None:
    if hasattr(_C, "_set_fp32_precision_setter"):
        lower = "tf32" if library == "cuda" else "bf16"
        _C._set_fp32_precision_setter(library, op, lower if reduced else "ieee")
    elif op == "conv":
        _C._set_cudnn_allow_tf32(reduced)
    else:
        torch.set_float32_matmul_precision(("high" if library == "cuda" else "medium") if reduced else "highest")


# Launching kernels.


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Reads the raw handle of the device's current stream."""
    return functools.partial(_C._cuda_getCurrentRawStream, device.index)


def is_interpreted(kernel: Any) -> bool:
    return type(kernel).__name__ == "InterpretedFunction"


class TritonPointer:
    """Stands for a tensor while Triton compiles, with all that Triton specialises a binary on."""

    def __init__(self, dtype: torch.dtype, misalignment: int, nbytes: int) -> None:
        self.dtype, self._misalignment, self._nbytes = dtype, misalignment, nbytes

    def data_ptr(self) -> int:
        return self._misalignment

    def ptr_range(self) -> int:  # within 2 GiB, AMD's backend uses 32-bit buffer addressing
        return self._nbytes


def compile_triton(kernel: Any, args: Sequence[Any], options: dict[str, int]) -> Any:
    return kernel.warmup(*args, grid=(1,), **options)


def triton_launcher(
    binary: Any, grid: Sequence[int], stream: Callable[[], int], scalars: Sequence[Any]
) -> Callable[..., None]:
    """Launches as Inductor does, without binding the arguments again and without Triton's profiling hooks."""
    run = functools.partial(binary.run, *grid)  # reading `run` loads the binary, and so sets `function`
    fixed = binary.function, binary.packed_metadata, None, None, None

    def launch(*tensors: Tensor | None) -> None:
        run(stream(), *fixed, *[None if tensor is None else tensor.data_ptr() for tensor in tensors], *scalars)

    return launch


def gpu_allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """On the current device, and past the dispatcher, which takes most of `torch.empty_strided`'s time."""
    return functools.partial(_C._dynamo.guards._empty_strided_cuda, tuple(shape), tuple(strides), dtype)


# Graph capture, and nested arguments.

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map
tree_nodes: dict[type, Any] = _pytree.SUPPORTED_NODES
copy_all = _torch._foreach_copy_
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
SYNCHRONISING_BUILTINS = ("_cuda_synchronize", "_cuda_emptyCache", "synchronize", "query")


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
