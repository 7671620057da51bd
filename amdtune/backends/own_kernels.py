"""What the backends of our own kernels share."""

from collections.abc import Callable
from typing import Any

from amdtune.kernels.chip import Chip
from amdtune.kernels.views import FLOATS
from amdtune.ops import OPS, Args
from amdtune.ops.spec import describe_arg

# Below this much work a kernel takes less time than its launch, and compiling it would be wasted.
LEAST_ELEMENTS = 2**14
LEAST_MULTIPLY_ADDS = 2**18
_MATRIX_OPS = (
    "linear",
    "matmul",
    "addmm",
    "grouped_mm",
    "int_mm",
    "scaled_mm",
    "block_scaled_mm",
    "attention",
    "conv",
    "fused_conv",
    "scaled_dot_product_attention",
)  # how names start


def specs_of(args: Args) -> Args:
    return tuple(map(describe_arg, args))


def supports_unless(refusal: Callable[..., str | None], op: str, chip: Chip) -> Callable[..., bool | str]:
    """A candidate's `supports`, from its kernel's reason to refuse the specs of a call."""

    def supports(*args: Any) -> bool | str:
        specs = specs_of(args)
        return common_refusal(op, chip, specs) or refusal(*specs) or True

    return supports


def common_refusal(op: str, chip: Chip, specs: Args) -> str | None:
    if OPS[op].takes_fp8:
        if not {specs[0].dtype, specs[1].dtype} <= set(chip.fp8_dtypes):
            return f"{chip.arch} does not multiply these FP8 types"
    elif specs[0].dtype not in FLOATS and op != "int_mm":
        return f"it has no {specs[0].dtype} form"
    least = LEAST_MULTIPLY_ADDS if op.startswith(_MATRIX_OPS) else LEAST_ELEMENTS
    return "the call is too small to gain" if OPS[op].work(*specs) < least else None
