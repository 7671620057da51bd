"""The masks of `torch.nn.attention.bias`. Importing that module loads torch.compile, which takes seconds."""

import importlib
import sys
import types
from types import FrameType
from typing import Any

from torch import Tensor

_MODULE = "torch.nn.attention.bias"


def is_causal_bias(value: Any) -> bool:
    return _MODULE in sys.modules and type(value) is sys.modules[_MODULE].CausalBias


def is_causal_bias_code(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == _MODULE


def as_causal_bias(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(sys.modules[_MODULE].CausalBias)  # type: ignore[no-any-return]


def attend_lower_right(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: Any, grouped: bool
) -> Tensor:
    """What such a mask makes of attention. A real one would allocate two floats for each score."""
    module = importlib.import_module(_MODULE)
    bias = types.SimpleNamespace(seq_len_q=query.shape[-2], seq_len_kv=key.shape[-2])
    bias.variant = module.CausalVariant.LOWER_RIGHT
    bias._materialize = types.MethodType(module.CausalBias._lower_right, bias)
    return module.CausalBias._dispatch(query, key, value, bias, dropout_p, False, scale, grouped)  # type: ignore[no-any-return]
