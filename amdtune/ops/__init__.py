"""The tunable ops, one file a family. Importing a family adds it to `OPS` and `SPELLINGS`."""

from amdtune.ops import activation, attention, conv, conv_backward, conv_transpose, gemm, norm, resample, scaled_mm
from amdtune.ops.base import (
    OPS,
    SPELLINGS,
    Args,
    Bound,
    Op,
    Spelling,
    Tolerance,
    default_tolerance,
    describe,
    family_of,
    key_of,
    obstacle_to,
    stock_of,
)
from amdtune.ops.spec import Call, TensorSpec

__all__ = [
    "OPS",
    "SPELLINGS",
    "Args",
    "Bound",
    "Call",
    "Op",
    "Spelling",
    "TensorSpec",
    "Tolerance",
    "activation",
    "attention",
    "conv",
    "conv_backward",
    "conv_transpose",
    "default_tolerance",
    "describe",
    "family_of",
    "gemm",
    "key_of",
    "norm",
    "obstacle_to",
    "resample",
    "scaled_mm",
    "stock_of",
]
