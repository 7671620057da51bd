"""aiter's attention. It takes [batch, length, heads, head], and aligns a causal mask at the bottom right."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from amdtune.backends import operands
from amdtune.backends.aiter import configs
from amdtune.backends.aiter.adapters import WITH_ASSEMBLY, Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip
from amdtune.ops import Args, TensorSpec
from amdtune.ops.attention import scale_of

SERVES = tuple(operands.WHY_NOT_FLASH)
_TRITON = ["ops.triton.attention.mha:flash_attn_func", "ops.triton.mha:flash_attn_func"]
_TO_NEAREST_EVEN = 0


def why_not_attention(op: str, _: Chip, *specs: Any) -> str | None:
    return operands.WHY_NOT_FLASH[op](*specs)


def _triton(config: dict[str, Any] | None, function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    options = {"softmax_scale": scale_of(specs[0], specs[6]), "causal": bool(specs[5]), "config": config}
    return operands.by_position(partial(function.load(), **options))


def _why_not_assembly(op: str, chip: Chip, query: TensorSpec, *rest: Any) -> str | None:
    if reason := why_not_attention(op, chip, query, *rest):
        return reason
    fits = query.dtype == "bfloat16" and query.shape[3] == 128 and query.shape[2] > 128
    return None if fits else "it needs bfloat16, a head size of 128 and more than 128 queries"


def compiled_attention(function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    """One kernel, named. aiter's public function chooses among several by shape, and builds each at its first use,
    which would then come in a user's call and not in the self-test."""
    known = {
        "dropout_p": 0.0,
        "softmax_scale": scale_of(specs[0], specs[6]),
        "is_causal": bool(specs[5]),
        "window_size_left": -1,
        "window_size_right": -1,
        "sink_size": 0,
        "return_softmax_lse": False,
        "return_dropout_randval": False,
        "how_v3_bf16_cvt": _TO_NEAREST_EVEN,  # only the assembly has it. How CK rounds is fixed when it is built
    }
    # Releases insert parameters at various places. All that are not known here are optional tensors.
    attention, options = function.load(), [known.get(name) for name in function.parameters[3:]]
    return operands.by_position(lambda query, key, value: attention(query, key, value, *options)[0])


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    refusal = partial(why_not_attention, op)
    if release.ships_config("MHA-DEFAULT", chip.arch):
        yield Adapter(op, "triton", _TRITON, refusal, partial(_triton, None))
    else:
        for tile in configs.attention_tiles(chip, specs[0].shape[-1]):
            yield Adapter(op, f"triton:{tile}", _TRITON, refusal, partial(_triton, configs.attention_config(tile)))
    yield Adapter(op, "asm", ["ops.mha:fmha_v3_fwd"], partial(_why_not_assembly, op), compiled_attention, WITH_ASSEMBLY)
