"""Layer norm of an image that is seen as tokens, in one pass. It reads planes, and writes dense rows."""

from functools import cached_property
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton.channelwise import planes_in_vectors
from amdtune.kernels.triton.launch import VECTOR, Launch, Schedule, free, prepare, streaming, whole
from amdtune.kernels.views import allocator, as_planes, as_rows, is_vector, planes_of, scratch
from amdtune.ops.spec import TensorSpec

_WIDEST = 2048
_MOST_TILES = 8  # of channels, which all stay in registers


@triton.jit
def _tokens(
    x, weight, bias, out, means, rstds, first, n, pixels, x_batch, x_channel, eps,
    UNIT: tl.constexpr, C: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr,
):  # fmt: skip
    """BP tokens. Each plane's size and start are multiples of UNIT."""
    TILES: tl.constexpr = (C + BC - 1) // BC
    p, lane = first + tl.arange(0, BP)[None, :], tl.arange(0, BC)[:, None].to(n.dtype)
    in_plane, x_channel = p < whole(pixels, UNIT), whole(x_channel, UNIT)
    x += n * whole(x_batch, UNIT) + p
    tiles = ()
    for tile in tl.static_range(TILES):
        loaded = tl.load(x + (tile * BC + lane) * x_channel, in_plane & (tile * BC + lane < C), 0.0)
        tiles = tiles + (loaded,)  # type: ignore[assignment]  # noqa: RUF005
    sums, squares = tl.zeros([BC, BP], tl.float32), tl.zeros([BC, BP], tl.float32)
    for tile in tl.static_range(TILES):
        sums += tiles[tile].to(tl.float32)
    mean = tl.sum(sums, 0)[None, :] / C
    for tile in tl.static_range(TILES):
        centred = tl.where(tile * BC + lane < C, tiles[tile].to(tl.float32) - mean, 0.0)
        squares += centred * centred
    rstd, token = tl.rsqrt(tl.sum(squares, 0)[None, :] / C + eps), n * pixels + p
    for tile in tl.static_range(TILES):
        c, y = tile * BC + tl.arange(0, BC), tl.trans((tiles[tile].to(tl.float32) - mean) * rstd)
        if weight is not None:
            y *= tl.load(weight + c, c < C).to(tl.float32)[None, :]
        if bias is not None:
            y += tl.load(bias + c, c < C).to(tl.float32)[None, :]
        at, inside = tl.trans(token) * C + c[None, :], tl.trans(in_plane) & (c[None, :] < C)
        tl.store(out + at, y.to(out.dtype.element_ty), inside)
    if means is not None:
        tl.store(means + token, mean, in_plane)
        tl.store(rstds + token, rstd, in_plane)


@triton.jit
def _token_norm(
    x, weight, bias, out, means, rstds,
    pixels, x_batch, x_channel, eps, in_vectors,
    C: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(pixels, BP)
    first, n = program % tiles * BP, program // tiles
    if in_vectors:
        _tokens(x, weight, bias, out, means, rstds, first, n, pixels, x_batch, x_channel, eps, VECTOR, C, BC, BP)
    else:
        _tokens(x, weight, bias, out, means, rstds, first, n, pixels, x_batch, x_channel, eps, 1, C, BC, BP)


def as_image(x: TensorSpec) -> TensorSpec:
    """Tokens, with their width as channels."""
    shape, strides = ((each[0], each[-1], *each[1:-1]) for each in (x.shape, x.strides))
    return TensorSpec(shape, strides, x.dtype, x.offset)


def refusal(x: TensorSpec, shape: tuple[int, ...], *others: Any) -> str | None:
    planes = as_planes(as_image(x)) if x.ndim > 2 and len(shape) == 1 and not as_rows(x) else None
    if planes is None or planes.pixel_stride != 1:
        return "the input is no image seen as tokens"
    return None if all(map(is_vector, others[:-1])) else "a parameter is not dense"


def schedules(chip: Chip, x: TensorSpec, *_: Any) -> list[Schedule]:
    """Channels x tokens."""
    channels = max(64, next_power_of_2(x.shape[-1]) // _MOST_TILES)
    return [streaming(chip, 16, channels, tokens) for tokens in (32, 16)] if x.shape[-1] <= _WIDEST else []


class TokenNorm:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        self._chip, self._schedule, self._specs = chip, schedule, specs
        self._out, self._statistic = TensorSpec.contiguous(result.shape, result.dtype), scratch(*result.shape[:-1], 1)
        self._launch = self._prepare(None)
        self._new, self._new_statistic = allocator(self._out, chip.device), allocator(self._statistic, chip.device)

    def _prepare(self, statistic: TensorSpec | None) -> Launch:
        x, _, weight, bias, eps = self._specs
        planes, (tile_channels, tile_pixels) = planes_of(as_image(x)), self._schedule.tile
        return prepare(
            _token_norm, self._chip, self._schedule, [planes.batch * cdiv(planes.pixels, tile_pixels)],
            [x, weight, bias, self._out, statistic, statistic], C=planes.channels, eps=eps,
            **free(pixels=planes.pixels, x_batch=planes.batch_stride, x_channel=planes.channel_stride),
            in_vectors=planes_in_vectors(planes), BC=tile_channels, BP=tile_pixels,
        )  # fmt: skip

    def __call__(self, x: Tensor, _: Any, *parameters: Any) -> Tensor:
        out = self._new()
        self._launch(x, *parameters[:2], out, None, None)
        return out

    @cached_property
    def _launch_in_training(self) -> Launch:
        return self._prepare(self._statistic)

    def with_statistics(self, x: Tensor, _: Any, *parameters: Any) -> tuple[Tensor, ...]:
        results = self._new(), self._new_statistic(), self._new_statistic()
        self._launch_in_training(x, *parameters[:2], *results)
        return results
