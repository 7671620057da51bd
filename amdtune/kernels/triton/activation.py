"""GELU and SiLU, plain and gated."""

from typing import Literal, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import Free, Schedule, most_promising, prepare, streaming
from amdtune.kernels.views import allocator, as_rows
from amdtune.ops.spec import TensorSpec

Function: TypeAlias = Literal["relu", "silu", "gelu", "gelu_tanh"]

_TILES = {"cdna": (2048, 4096), "rdna": (1024, 2048), "nvidia": (1024, 4096)}
_GRANULE = 256  # the least that a program gets of a split row


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "relu":
        y = tl.where(x < 0, 0.0, x)  # NaN stays
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = x * tl.sigmoid(x)
    return y


@triton.jit
def _plain(x, out, count, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) < count // BLOCK:  # with no mask, it moves vectors whatever the count
        tl.store(out + at, activate(tl.load(x + at).to(tl.float32), FUNCTION).to(out.dtype.element_ty))
    else:
        y = activate(tl.load(x + at, at < count).to(tl.float32), FUNCTION)
        tl.store(out + at, y.to(out.dtype.element_ty), at < count)


@triton.jit
def _gated(x, out, width, pitch, share, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX)
    first = tl.program_id(1) * share
    end = tl.minimum(first + share, width)
    x += row * pitch
    for start in range(first, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        gate = tl.load(x + at, at < end).to(tl.float32)
        up = tl.load(x + width + at, at < end).to(tl.float32)
        tl.store(out + row * width + at, (activate(gate, FUNCTION) * up).to(out.dtype.element_ty), at < end)


def all_schedules(chip: Chip, width: int) -> list[Schedule]:
    return list(dict.fromkeys(streaming(chip, 8, min(n, max(64, next_power_of_2(width)))) for n in _TILES[chip.family]))


def plain_schedules(chip: Chip, x: TensorSpec) -> list[Schedule]:
    return most_promising(chip, all_schedules(chip, x.numel), 1)


def plain_refusal(x: TensorSpec) -> str | None:
    return "the input is not dense" if "gapped" in x.layout() or "broadcast" in x.layout() else None


def gated_refusal(x: TensorSpec) -> str | None:
    return None if as_rows(x) else "the rows are not dense and evenly spaced"


class Plain:
    def __init__(self, chip: Chip, schedule: Schedule, function: Function, x: TensorSpec) -> None:
        out, (block,) = TensorSpec(x.shape, x.strides, x.dtype), schedule.tile
        grid = [cdiv(x.numel, block)]
        self._launch = prepare(
            _plain, chip, schedule, grid, [x, out], count=Free(x.numel), FUNCTION=function, BLOCK=block
        )
        self._new = allocator(out, chip.device)

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, out)
        return out


class Gated(Plain):
    def __init__(self, chip: Chip, schedule: Schedule, function: Function, x: TensorSpec) -> None:
        rows = as_rows(x)
        assert rows is not None
        width = rows.width // 2
        out = TensorSpec.contiguous((*x.shape[:-1], width), x.dtype)
        splits, share = chip.split(rows.height, width, _GRANULE)
        self._launch = prepare(
            _gated, chip, schedule, [rows.height, splits], [x, out],
            width=width, pitch=rows.pitch, share=share, FUNCTION=function, BLOCK=schedule.tile[0],
        )  # fmt: skip
        self._new = allocator(out, chip.device)
