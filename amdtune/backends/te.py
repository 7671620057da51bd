"""TransformerEngine 2's ROCm fork: its norms and activations through its extension module, and its attention."""

import functools
import importlib
import importlib.util
import math
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.native import declining, why_not_rocm
from amdtune.backends.own_kernels import specs_of
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args, TensorSpec
from amdtune.ops.attention import scale_of
from amdtune.ops.norm import rms_eps
from amdtune.ops.norm_backward import Operands
from amdtune.ops.spec import DTYPES

BUILDS = False
_REVISION = 1  # raise it when a change here alters what a candidate computes, or how fast
_INSTALL = "Install AMD's fork, from github.com/ROCm/TransformerEngine"
_AMD_WHEEL = re.compile(r"transformer[-_]engine[-_]rocm", re.IGNORECASE)
_DTYPES = {"float16": "kFloat16", "bfloat16": "kBFloat16", "float32": "kFloat32"}


def _installed(name: str) -> str | None:
    return next((distribution.version for distribution in metadata.distributions(name=name)), None)


def _number() -> str | None:
    """AMD's wheels have names such as transformer-engine-rocm7. The plain name is an optional one beside them."""
    ours = (each.version for each in metadata.distributions() if _AMD_WHEEL.match(each.name or ""))
    return _installed("transformer_engine") or max(ours, default=None)


def why_unusable(device: torch.device) -> str | None:
    if reason := why_not_rocm(device):
        return reason
    if importlib.util.find_spec("transformer_engine") is None or (number := _number()) is None:
        return f"TransformerEngine is not installed. {_INSTALL}"
    if any(_installed(f"transformer_engine_cu{cuda}") for cuda in (12, 13)):
        return f"this is NVIDIA's TransformerEngine. Uninstall it. {_INSTALL}"
    return f"TransformerEngine {number} is older than 2.0. {_INSTALL}" if number.startswith(("0.", "1.")) else None


@functools.cache
def version() -> str:
    return f"{_number()}+{_REVISION}"


def load(device: torch.device) -> Any:
    """Returns the extension module, which importing the package's torch half makes known."""
    if not getattr(importlib.import_module("transformer_engine.common"), "te_rocm_build", True):
        raise ImportError(f"this is NVIDIA's TransformerEngine. {_INSTALL}")
    importlib.import_module("transformer_engine.pytorch")
    return importlib.import_module("transformer_engine_torch")


def _why_not_norm(x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> str | None:
    if math.prod(shape) > 8192:  # it has a kernel for any width up to here, and only for a few beyond
        return "the rows are wider than 8192"
    return operands.why_not_rows(x, shape, *rest)


def _norm(extension: Any, name: str, device: torch.device, x: TensorSpec, shape: tuple[int, ...], *rest: Any) -> Kernel:
    # No result to fill, no quantizer, the result's type, no compute units held back, and a weight not centred on 0.
    norm, options = getattr(extension, name), (None, None, getattr(extension.DType, _DTYPES[x.dtype]), 0, False)
    return operands.on_rows(
        lambda *args: norm(*args, *options)[0], math.prod(shape), rms_eps(DTYPES[x.dtype], rest[-1])
    )


def _why_not_norm_backward(*specs: Any) -> str | None:
    call = Operands(*specs)
    if any(each and each.dtype != "float32" for each in (call.mean, call.rstd)):
        return "it needs the saved statistics in float32"
    return _why_not_norm(call.x, call.option, call.weight, None) or operands.why_unaligned(call.grad)


class _NormBackward:
    def __init__(self, extension: Any, name: str, *_: Any) -> None:
        self._backward = getattr(extension, name)

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        call = Operands(*args)
        rows = (each.contiguous().view(-1, call.weight.numel()) for each in (call.grad, call.x))
        saved = (each.view(-1) for each in (call.mean, call.rstd, call.weight) if each is not None)
        out, *others = self._backward(*rows, *saved, 0, False)  # no compute units held back, and a plain weight
        return out.view(call.x.shape), *(each.view(call.weight.shape) for each in others)

    def __call__(self, *args: Any) -> Tensor:
        return self.with_statistics(*args)[0]


def _why_not_gelu(x: TensorSpec, approximate: str) -> str | None:
    # The two forms differ by less than a 16-bit tolerance, so no check would catch the wrong one.
    return _why_not_activation(x) if approximate == "tanh" else "its GELU is the tanh form"


def _why_not_activation(x: TensorSpec, *_: Any) -> str | None:
    return operands.why_not_vectors(x, x.shape[-1])


def _why_not_gated(x: TensorSpec) -> str | None:
    return operands.why_not_vectors(x, x.shape[-1] // 2)


def _activation(extension: Any, name: str, *_: Any) -> Kernel:
    activate = getattr(extension, name)
    return lambda x, *_: activate(x.contiguous().view(-1, x.shape[-1]), None).view(*x.shape[:-1], -1)


def _attention(_: Any, name: str, device: torch.device, query: TensorSpec, key: TensorSpec, *rest: Any) -> Kernel:
    causal, scale = rest[3:5]
    causal_mask = "causal" if query.shape[2] == key.shape[2] else "causal_bottom_right"
    module = importlib.import_module("transformer_engine.pytorch").DotProductAttention(
        query.shape[1],
        query.shape[3],
        num_gqa_groups=key.shape[1],
        qkv_format="bshd",
        attn_mask_type=causal_mask if causal else "no_mask",
        softmax_scale=scale_of(query, scale),
    )
    module.eval()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Its fused kernels advance the generator even with no dropout. A capture can neither read nor set it.
        generator = None if torch.cuda.is_current_stream_capturing() else torch.cuda.default_generators[device.index]
        offset = generator.get_offset() if generator else 0
        out: Tensor = module(q.contiguous(), k.contiguous(), v.contiguous())
        if generator:
            generator.set_offset(offset)
        return out.view(q.shape)

    return operands.by_position(attend)


# The function in the extension module, why it cannot take a call, and its kernel.
_ADAPTERS: dict[str, tuple[str, Callable[..., str | None], Callable[..., Kernel]]] = {
    "rms_norm": ("rmsnorm_fwd", _why_not_norm, _norm),
    "layer_norm": ("layernorm_fwd", _why_not_norm, _norm),
    "gelu": ("gelu", _why_not_gelu, _activation),
    "silu": ("silu", _why_not_activation, _activation),
    "silu_and_mul": ("swiglu", _why_not_gated, _activation),
    "gelu_tanh_and_mul": ("geglu", _why_not_gated, _activation),
    "rms_norm_backward": ("rmsnorm_bwd", _why_not_norm_backward, _NormBackward),
    "layer_norm_backward": ("layernorm_bwd", _why_not_norm_backward, _NormBackward),
    **{op: ("fused_attn_fwd", why_not, _attention) for op, why_not in operands.WHY_NOT_FLASH.items()},
}
SERVES = tuple(_ADAPTERS)


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    (name, refusal, kernel), chip = _ADAPTERS[op], chip_of(args[0].device)
    extension = load(chip.device)
    if not hasattr(extension, name):
        yield declining("te", name, version(), "this release of TransformerEngine does not have it")
        return

    def build(_: TensorSpec, *args: Any) -> Kernel:
        return kernel(extension, name, chip.device, *specs_of(args))

    yield Candidate("te", name, version(), build, operands.library_supports_unless(refusal, op, chip))
