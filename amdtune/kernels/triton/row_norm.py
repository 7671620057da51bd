"""Layer norm and RMS norm."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.launch import Free, Launch, Schedule, prepare, streaming
from amdtune.kernels.views import allocator, as_rows, is_vector, scratch
from amdtune.ops.norm import rms_eps
from amdtune.ops.spec import DTYPES, TensorSpec

_WIDEST_IN_REGISTERS = {"cdna": 16384, "rdna": 8192, "nvidia": 16384}
_ELEMENTS_PER_LANE = {"cdna": (8, 16, 32), "rdna": (8, 16), "nvidia": (16, 32)}
_SMALLEST_TILE = 1024


@triton.jit
def _scaled(centered, rstd, weight, bias, columns, width):
    y = centered * rstd
    if weight is not None:
        y *= tl.load(weight + columns, columns < width).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, columns < width).to(tl.float32)
    return y


@triton.jit
def _row_norm(
    x, weight, bias, out, means, rstds,
    rows, width, pitch, eps,
    CENTER: tl.constexpr, ONE_TILE: tl.constexpr, BR: tl.constexpr, BW: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(INDEX) * BR + tl.arange(0, BR)[:, None]
    columns = tl.arange(0, BW)[None, :]
    x += row * pitch
    out += row * width
    if ONE_TILE:
        inside = (row < rows) & (columns < width)
        values = tl.load(x + columns, inside, 0.0).to(tl.float32)
        if CENTER:
            mean = tl.sum(values, 1)[:, None] / width
            values = tl.where(inside, values - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
        tl.store(out + columns, _scaled(values, rstd, weight, bias, columns, width).to(out.dtype.element_ty), inside)
    else:  # one row for each program, which later passes find in cache
        sums = tl.zeros([BR, BW], tl.float32)
        if CENTER:
            for start in range(0, width, BW):
                sums += tl.load(x + start + columns, start + columns < width, 0.0).to(tl.float32)
        mean = tl.sum(sums, 1)[:, None] / width
        squares = tl.zeros([BR, BW], tl.float32)
        for start in range(0, width, BW):
            values = tl.load(x + start + columns, start + columns < width).to(tl.float32) - mean
            squares += tl.where(start + columns < width, values * values, 0.0)
        rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
        for start in range(0, width, BW):
            at = start + columns
            y = _scaled(tl.load(x + at, at < width).to(tl.float32) - mean, rstd, weight, bias, at, width)
            tl.store(out + at, y.to(out.dtype.element_ty), at < width)
    if means is not None:
        tl.store(means + row, mean, row < rows)
    if rstds is not None:
        tl.store(rstds + row, rstd, row < rows)


def refusal(x: TensorSpec, shape: tuple[int, ...], *parameters: TensorSpec | None) -> str | None:
    if as_rows(x, len(shape)) is None:
        return "the rows are not dense and evenly spaced"
    return None if all(map(is_vector, parameters)) else "a parameter is not dense"


def schedules(chip: Chip, width: int) -> list[Schedule]:
    columns = next_power_of_2(width) if width <= _WIDEST_IN_REGISTERS[chip.family] else 4096
    tile = max(1, _SMALLEST_TILE // columns), columns
    return list(dict.fromkeys(streaming(chip, elements, *tile) for elements in _ELEMENTS_PER_LANE[chip.family]))


class LayerNorm:
    center = True

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, shape, weight, bias, eps = specs
        rows, (tile_rows, tile_width) = as_rows(x, len(shape)), schedule.tile
        assert rows is not None
        out = TensorSpec.contiguous(x.shape, result.dtype)
        self._prepare: Callable[..., Launch] = lambda *statistics: prepare(
            _row_norm, chip, schedule, [cdiv(rows.height, tile_rows)], [x, weight, bias, out, *statistics],
            rows=Free(rows.height), width=rows.width, pitch=rows.pitch, eps=eps,
            CENTER=self.center, ONE_TILE=rows.width <= tile_width, BR=tile_rows, BW=tile_width,
        )  # fmt: skip
        self._launch, self._new = self._prepare(None, None), allocator(out, chip.device)
        self._statistic = scratch(*x.shape[: -len(shape)], *[1] * len(shape))
        self._new_statistic = allocator(self._statistic, chip.device)

    def __call__(self, x: Tensor, shape: Any, weight: Tensor | None, *bias_and_eps: Any) -> Tensor:
        out = self._new()
        self._launch(x, weight, bias_and_eps[0] if self.center else None, out, None, None)
        return out

    @cached_property
    def _launch_in_training(self) -> Launch:
        """Inference never compiles it."""
        return self._prepare(self._statistic if self.center else None, self._statistic)

    def with_statistics(self, x: Tensor, shape: Any, weight: Tensor | None, *bias_and_eps: Any) -> tuple[Tensor, ...]:
        out, rstd = self._new(), self._new_statistic()
        bias, mean = (bias_and_eps[0], self._new_statistic()) if self.center else (None, None)
        self._launch_in_training(x, weight, bias, out, mean, rstd)
        return (out, rstd) if mean is None else (out, mean, rstd)


class RmsNorm(LayerNorm):
    center = False

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        x, shape, weight, eps = specs
        super().__init__(chip, schedule, result, x, shape, weight, None, rms_eps(DTYPES[x.dtype], eps))
