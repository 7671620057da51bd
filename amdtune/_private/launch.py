"""Compiling and launching kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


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
