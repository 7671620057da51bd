"""Compiling and launching kernels."""

import contextlib
import copy
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_LAUNCHER_WORDS = 32
_building_launcher, _hashing = threading.Lock(), threading.Lock()


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Reads the raw handle of the device's current stream."""
    return functools.partial(_C._cuda_getCurrentRawStream, device.index)


def triton_version() -> tuple[int, ...]:
    """Major and minor."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def is_interpreted(kernel: Any) -> bool:
    return type(kernel).__name__ == "InterpretedFunction"


def constant_parameters(kernel: Any) -> list[bool]:
    return [parameter.is_constexpr for parameter in kernel.params]


@dataclass(frozen=True)
class TritonPointer:
    """Stands for a tensor while Triton compiles, with all that Triton specialises a binary on."""

    dtype: torch.dtype
    aligned: bool
    within_2_gib: bool  # AMD's backend then uses 32-bit buffer addressing

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return 0 if self.within_2_gib else 2**31


def start_triton() -> None:
    """Raises if Triton cannot build the C half of its driver. Its digest of itself is worked out meanwhile."""
    import triton

    threading.Thread(target=_hash_triton, name="amdtune-hash", daemon=True).start()
    triton.runtime.driver.active.get_current_target()


def _hash_triton() -> None:
    """Triton reads all of itself for its first key. Threads that compile side by side would each do so."""
    from triton.compiler import compiler
    from triton.runtime import cache

    with _hashing, contextlib.suppress(AttributeError, OSError):  # compiling will say what is wrong
        (cache if hasattr(cache, "triton_key") else compiler).triton_key()  # it moved in 3.5


def compile_triton(kernel: Any, args: Sequence[Any], options: dict[str, int]) -> Any:
    _hash_triton()
    return kernel.warmup(*args, grid=(1,), **options)


class LoadedTriton:
    """A binary on the current device.

    Up to 3.6, Triton has the C compiler build a launcher for each signature. The driver reads only the parameters that
    a kernel has, and only their low bytes. So all our kernels share one signature: a fixed number of 64-bit words.
    """

    def __init__(self, binary: Any) -> None:
        self._passed = [kind != "constexpr" for kind in binary.src.signature.values()]
        # What a profiler adds, and the addresses of scratch memory, come straight after the kernel's own parameters.
        extras = ("instrumentation_mode", "global_scratch_size", "profile_scratch_size")
        has_extras = any(getattr(binary.metadata, name, None) for name in extras)
        words = max(sum(self._passed), 0 if has_extras else _LAUNCHER_WORDS)
        self._padding = [0] * (words - sum(self._passed))
        self._binary = binary = copy.copy(binary)
        binary.src = copy.copy(binary.src)
        binary.src.signature, binary.src.constants = {f"word{n}": "i64" for n in range(words)}, {}
        with _building_launcher:
            self._run = binary.run  # reading it loads the binary, and so sets `function`

    def launcher(self, grid: Sequence[int], stream: Callable[[], int], scalars: Sequence[Any]) -> Callable[..., None]:
        """Launches as Inductor does, without binding the arguments again and without Triton's profiling hooks."""
        run = functools.partial(self._run, *grid)
        fixed = self._binary.function, self._binary.packed_metadata, None, None, None
        passed = self._passed[len(self._passed) - len(scalars) :]
        words = [_word(value) for value, is_passed in zip(scalars, passed, strict=True) if is_passed] + self._padding

        def launch(*tensors: Tensor | None) -> None:
            run(stream(), *fixed, *[tensor.data_ptr() for tensor in tensors if tensor is not None], *words)

        return launch


def _word(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value if isinstance(value, float) else int(value)


def gpu_allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """On the current device, and past the dispatcher, which takes most of `torch.empty_strided`'s time."""
    return functools.partial(_C._dynamo.guards._empty_strided_cuda, tuple(shape), tuple(strides), dtype)
