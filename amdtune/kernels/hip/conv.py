"""Convolution in one to three dimensions, as an implicit GEMM. A binary depends on no size and on no option."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.hip import runtime
from amdtune.kernels.hip.runtime import C_TYPES, MOST_BLOCKS_ALONG_Y, MOST_THREADS, Program
from amdtune.kernels.views import allocator, as_3d, as_planes, channels_last, is_contiguous, itemsize, same_strides
from amdtune.ops.conv import output_size
from amdtune.ops.spec import DTYPES, TensorSpec

_RUN_BYTES, _RUNS = 16, 4  # as in matrix.hip
_MASK_BITS = 32
_LARGEST = 2**31 - 2**10  # of a count in 32 bits, with room for a ragged tile


class Tile(NamedTuple):
    pixels: int
    filters: int
    pixel_waves: int
    filter_waves: int

    @property
    def name(self) -> str:
        return f"{self.pixels}x{self.filters}_w{self.pixel_waves * self.filter_waves}"


# The most promising first. The last is for small images, of which the others would leave compute units idle.
_LARGE, _LARGE_IN_SMALL_SHARES, _SMALL = Tile(128, 128, 2, 2), Tile(128, 128, 2, 4), Tile(64, 64, 2, 2)
_TILES = {
    "WMMA_RDNA3": [_LARGE_IN_SMALL_SHARES, _LARGE, _SMALL],
    "WMMA_RDNA4": [_LARGE_IN_SMALL_SHARES, _LARGE, _SMALL],
    "MFMA": [_LARGE, _SMALL],
    "MMA": [_LARGE, _SMALL],
    "DOT2": [_LARGE_IN_SMALL_SHARES, _SMALL],
    "FMA": [_LARGE_IN_SMALL_SHARES, _SMALL],
    "WIDENING_FMA": [_SMALL],
}
_NARROW = Tile(128, 16, 4, 1)  # for a last layer
# Later chips have changed the matrix instructions before. Until one is listed, it takes the vector units.
_MATRIX_UNITS = {
    "WMMA_RDNA3": ("gfx110", "gfx115"),
    "WMMA_RDNA4": ("gfx120",),
    "MFMA": ("gfx90a", "gfx942", "gfx950"),
}
_HAVE_DOT2 = ("gfx103", "gfx906", "gfx908")


def unit_of(chip: Chip, dtype: str) -> str:
    """The part of matrix.hip that multiplies."""
    if dtype == "float32":
        return "FMA"
    if chip.family == "nvidia":
        return "MMA" if int(chip.arch[3:]) >= 80 else "WIDENING_FMA"
    plain = "DOT2" if dtype == "float16" and chip.arch.startswith(_HAVE_DOT2) else "WIDENING_FMA"
    return next((unit for unit, archs in _MATRIX_UNITS.items() if chip.arch.startswith(archs)), plain)


def tiles(chip: Chip, x: TensorSpec, weight: TensorSpec, *_: Any) -> list[Tile]:
    """The same at every size, so that a new one compiles nothing."""
    if weight.shape[0] <= _NARROW.filters:
        return [_NARROW]
    return [_NARROW, _SMALL] if weight.shape[0] <= 2 * _NARROW.filters else _TILES[unit_of(chip, x.dtype)]


def best_tile(chip: Chip, dtype: str) -> Tile:
    return _TILES[unit_of(chip, dtype)][0]


def program_of(chip: Chip, tile: Tile, dtype: str, planar: bool, result: str) -> Program:
    unit = unit_of(chip, dtype)
    threads = tile.pixel_waves * tile.filter_waves * (64 if unit == "MFMA" else 32)
    return Program.of(
        "matrix.hip", "conv.hip", threads=threads, T=C_TYPES[dtype], VECTOR=1, BFLOAT=int(dtype == "bfloat16"),
        UNIT=unit, PLANAR=int(planar), RESULT=C_TYPES[result],
        **{name.upper(): value for name, value in tile._asdict().items()},
    )  # fmt: skip


def refusal(*specs: Any) -> str | None:
    x, weight, bias, stride, padding, dilation, groups = specs
    if groups != 1 or x.ndim != weight.ndim:
        return "it has groups, or no batch dimension"
    if any(each.dtype != x.dtype for each in (weight, bias) if each) or (bias and not is_contiguous(bias)):
        return "the operands differ in dtype, or the bias has gaps"
    if sum(as_3d(weight.shape[2:], 1)) > _MASK_BITS:
        return "the filter is too long"
    pixels = x.shape[0] * math.prod(output_size(x.shape[2:], weight.shape[2:], stride, padding, dilation))
    padded = [n + 2 * pad for n, pad in zip(x.shape[2:], padding, strict=True)]
    if (
        max(pixels, *padded, *stride, *dilation, *(_staged(each).runs for each in (x, weight))) > _LARGEST
        or cdiv(pixels, 128) * cdiv(weight.shape[0], 64) * 512 >= MOST_THREADS  # no tile takes more for 128 x 64
        or _chunks(x) > MOST_BLOCKS_ALONG_Y
    ):
        return "it is too large for 32-bit positions"
    return None


class _Lines(NamedTuple):
    """An operand as the kernel reads it: in lines of one chunk of channels. All is counted in runs."""

    runs: int
    image_stride: int
    chunk_stride: int
    strides: tuple[int, ...]  # along depth, height and width


def _chunks(spec: TensorSpec) -> int:
    return cdiv(spec.shape[1] * itemsize(spec), _RUNS * _RUN_BYTES)


def in_whole_chunks(channels: int, dtype: str) -> int:
    """So many are read. An operand is read in place only if it has them all."""
    return channels + -channels % (_RUNS * _RUN_BYTES // DTYPES[dtype].itemsize)


def _staged(spec: TensorSpec) -> _Lines:
    depth, height, width = as_3d(spec.shape[2:], 1)
    image = depth * height * width * _RUNS
    chunk = spec.shape[0] * image
    return _Lines(_chunks(spec) * chunk, image, chunk, (height * width * _RUNS, width * _RUNS, _RUNS))


def _in_place(spec: TensorSpec) -> _Lines | None:
    """If its channels are innermost, aligned and in whole chunks."""
    run = _RUN_BYTES // itemsize(spec)
    image, _, *strides = (step * (n > 1) for n, step in zip(spec.shape, spec.strides, strict=True))
    if spec.strides[1] != 1 or spec.shape[1] % (_RUNS * run) or spec.offset or math.gcd(run, image, *strides) != run:
        return None
    lines = _Lines(spec.span // run, image // run, _RUNS, as_3d([step // run for step in strides], 0))
    return lines if lines.runs <= _LARGEST and as_planes(spec) else None


def _staging(chip: Chip, program: Program, spec: TensorSpec) -> tuple[_Lines, Callable[[Tensor], Tensor]]:
    """Any copy is made for each call: nothing tells us when a weight changes."""
    if lines := _in_place(spec):
        return lines, lambda tensor: tensor
    lines, positions = _staged(spec), spec.numel // spec.shape[1]
    new = allocator(TensorSpec.contiguous([lines.runs * _RUN_BYTES // itemsize(spec)], spec.dtype), chip.device)
    launch = runtime.Launch(
        chip, "stage", program, (cdiv(positions, program.threads), _chunks(spec)), 2,
        positions, spec.shape[1], *as_3d(spec.shape[2:], 1), *spec.strides[:2], *as_3d(spec.strides[2:], 0),
    )  # fmt: skip

    def stage(tensor: Tensor) -> Tensor:
        launch(tensor, out := new())
        return out

    return lines, stage


class ImplicitGemm:
    def __init__(self, chip: Chip, tile: Tile, result: TensorSpec, *specs: Any) -> None:
        x, weight, _, stride, padding, dilation, _ = specs
        planar = is_contiguous(result) or not same_strides(result, channels_last(result))
        program = program_of(chip, tile, x.dtype, planar, result.dtype)
        (inputs, self._stage_x), (weights, self._stage_weight) = (_staging(chip, program, each) for each in specs[:2])
        batch, filters, *size = result.shape
        image_pixels, taps = math.prod(size), as_3d(weight.shape[2:], 1)
        axes = zip(
            as_3d(x.shape[2:], 1), as_3d(size, 1), taps, as_3d(stride, 1), as_3d(padding, 0), as_3d(dilation, 1),
            inputs.strides, strict=True,
        )  # fmt: skip
        tap_stride = next((step for n, step in zip(taps[::-1], weights.strides[::-1], strict=True) if n > 1), 0)
        problem = (
            batch * image_pixels, image_pixels, filters, _chunks(x), math.prod(taps),
            inputs.image_stride, inputs.chunk_stride, weights.image_stride, weights.chunk_stride, tap_stride,
            *(field for axis in reversed([*axes]) for field in axis),
        )  # fmt: skip
        blocks = cdiv(batch * image_pixels, tile.pixels) * cdiv(filters, tile.filters)
        self._launch = runtime.Launch(chip, "convolve", program, (blocks, 1), 4, problem)
        out = TensorSpec.contiguous(result.shape, result.dtype)
        self._new = allocator(out if planar else channels_last(out), chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        out = self._new()
        self._launch(self._stage_x(x), self._stage_weight(weight), bias, out)
        return out
