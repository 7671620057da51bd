"""A job's outputs, and how far two runs' outputs are apart."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor

Outputs: TypeAlias = list[Tensor | str]

_DEEPEST = 8


def outputs_in(result: Any) -> Outputs:
    """Copies on the CPU of its tensors, arrays, images, numbers and text. The next run may reuse their memory."""
    return list(_leaves(result, 0))


def _leaves(value: Any, depth: int) -> Iterator[Tensor | str]:
    if isinstance(value, Tensor):
        parts = value.unbind() if value.is_nested else [value.dequantize() if value.is_quantized else value.to_dense()]
        yield from (part.detach().to("cpu", copy=True) for part in parts)
    elif isinstance(value, (str, bytes)):
        yield value if isinstance(value, str) else value.hex()
    elif isinstance(value, numbers.Real):
        yield torch.tensor(float(value), dtype=torch.float64)
    elif hasattr(value, "__array_interface__"):  # numpy's arrays, and PIL's images
        array = import_module("numpy").array(value)
        yield from [torch.from_numpy(array)] if array.dtype.kind in "biufc" else _leaves(array.tolist(), depth + 1)
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from _leaves(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, (list, tuple)) else []


def difference(outputs: Outputs, expected: Outputs) -> float | None:
    """The largest in any output, relative to that output's largest element. None if there are no outputs."""
    if len(outputs) != len(expected):
        return math.inf
    return max(map(_difference, outputs, expected), default=None)


def _difference(output: Tensor | str, expected: Tensor | str) -> float:
    if isinstance(output, str) or isinstance(expected, str):
        return 0.0 if isinstance(output, str) and isinstance(expected, str) and output == expected else math.inf
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    output, expected = output.to(wide), expected.to(wide)
    differs = (output != expected) & ~(output.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    scale = expected.abs().nan_to_num(0, 0).max()
    return float(((output - expected)[differs].abs().max() / scale).nan_to_num(math.inf, math.inf))
