"""Operators beneath the public functions. None where this torch has no such operator."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C
_torch: Any = torch
aten: Any = torch.ops.aten


map_only = _pytree.tree_map_only
convolution = _torch._convolution
addmm_activation = _torch._addmm_activation
scaled_mm = _torch._scaled_mm
scaled_mm_spellings = (scaled_mm, aten._scaled_mm)
scaled_mm_v2_spellings = (getattr(torch, "_scaled_mm_v2", None), getattr(aten, "_scaled_mm_v2", None))
int_mm = _torch._int_mm
int_mm_spellings = (int_mm, aten._int_mm)
grouped_mm = _torch._grouped_mm
grouped_mm_spellings = (grouped_mm, aten._grouped_mm)
has_grouped_mm_everywhere = torch.__version__ >= "2.10"  # before, only some chips and dtypes have a kernel
fused_rms_norm = getattr(aten, "_fused_rms_norm", None)
fused_rms_norm_backward = getattr(aten, "_fused_rms_norm_backward", None)
flash_attention = aten._scaled_dot_product_flash_attention
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu
efficient_attention = aten._scaled_dot_product_efficient_attention
cudnn_attention = aten._scaled_dot_product_cudnn_attention
flash_backward = aten._scaled_dot_product_flash_attention_backward
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
efficient_backward = aten._scaled_dot_product_efficient_attention_backward
cudnn_backward = aten._scaled_dot_product_cudnn_attention_backward
math_attention = aten._scaled_dot_product_attention_math
upsample_bilinear = _C._nn.upsample_bilinear2d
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
