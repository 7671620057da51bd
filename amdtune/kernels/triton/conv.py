"""Convolution in one to three dimensions: as an implicit GEMM, and depthwise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.launch import Free, Schedule, dot_precision, free, nearby, prepare, streaming, whole
from amdtune.kernels.triton.tiles import LONGEST_SIDE, count_tiles, matrix_schedules, matrix_space, never_empty
from amdtune.kernels.views import allocator, as_3d, as_planes, channels_last, is_vector, itemsize, planes_of
from amdtune.ops.conv import output_size
from amdtune.ops.spec import TensorSpec

_PLANE_UNIT = 2  # pixels that are stored at once. More are no faster, and fewer images would have a multiple
_TOO_LARGE = (256, 256)  # this tile leaves no registers for the masks
_DEPTHWISE_TILES = {"cdna": (1024, 4096), "rdna": (512, 2048), "nvidia": (1024, 2048)}


@triton.jit
def _corner(pixel, out_height, out_width, step_d, step_h, step_w, PADDING: tl.constexpr):
    """Where in the input the filter's first tap lies for these output pixels."""
    d = pixel // (out_height * out_width) * step_d - PADDING[0]
    h = pixel // out_width % out_height * step_h - PADDING[1]
    w = pixel % out_width * step_w - PADDING[2]
    return d, h, w


@triton.jit
def _padded_steps(start, size, SIDE: tl.constexpr, GAP: tl.constexpr, FIRST_BIT: tl.constexpr):
    """A bit for each of the filter's steps along one dimension, set for the pixels where it falls in the padding."""
    bits = tl.zeros_like(start).to(tl.int32)
    for step in tl.static_range(SIDE):  # as unsigned, a negative position is a large one
        bits |= tl.where((start + step * GAP).to(tl.uint32) < size, 0, 1 << (FIRST_BIT + step))
    return bits


@triton.jit
def _tap(tap, d, h, w, depth, height, width, KERNEL: tl.constexpr, PADDING: tl.constexpr, GAP: tl.constexpr):
    """A tap's distance from the corner, and the pixels for which it does not fall in the padding."""
    i, j, k = tap // (KERNEL[1] * KERNEL[2]), tap // KERNEL[2] % KERNEL[1], tap % KERNEL[2]
    dd, dh, dw = i * GAP[0], j * GAP[1], k * GAP[2]
    inside = tl.full(d.shape, 1, tl.int1)
    if PADDING[1] > 0 and PADDING[2] > 0 and KERNEL[0] + KERNEL[1] + KERNEL[2] < 32:
        # The bits are worked out before the caller's loop, which is left with one test a pixel.
        bits = _padded_steps(w, width, KERNEL[2], GAP[2], 0) | _padded_steps(h, height, KERNEL[1], GAP[1], KERNEL[2])
        wanted = (1 << k) | (1 << (KERNEL[2] + j))
        if PADDING[0] > 0:
            bits |= _padded_steps(d, depth, KERNEL[0], GAP[0], KERNEL[2] + KERNEL[1])
            wanted |= 1 << (KERNEL[2] + KERNEL[1] + i)
        inside = (bits & wanted.to(tl.int32)) == 0
    else:
        if PADDING[0] > 0:
            inside &= (d + dd).to(tl.uint32) < depth
        if PADDING[1] > 0:
            inside &= (h + dh).to(tl.uint32) < height
        if PADDING[2] > 0:
            inside &= (w + dw).to(tl.uint32) < width
    return dd, dh, dw, inside


@triton.jit
def _implicit_gemm(
    x, weight, bias, out,
    rows, pixels, channels, filters, depth, height, width, out_height, out_width, step_d, step_h, step_w,
    x_batch, x_channel, x_depth, x_height, x_width, w_filter, w_channel, w_tap, out_batch, out_channel, out_pixel,
    out_pixels, UNIT: tl.constexpr,
    KERNEL: tl.constexpr, PADDING: tl.constexpr, GAP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    NVIDIA: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Rows are output pixels, columns are one group's filters, and the sum runs over channels and taps."""
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    tiles_n, group = tl.cdiv(filters, BN), tl.program_id(1).to(INDEX)
    m = (tl.program_id(0) // tiles_n).to(INDEX) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % tiles_n * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK).to(INDEX)
    row = tl.minimum(m, rows - 1)  # a ragged tile reads its last row and filter again, which spares the loop two masks
    d, h, w = _corner(row % pixels, out_height, out_width, step_d, step_h, step_w, PADDING)
    corner = row // pixels * x_batch + d * x_depth + h * x_height + w * x_width
    x += group * channels * x_channel + corner + k[None, :] * x_channel
    weight += (group * filters + tl.minimum(n, filters - 1)) * w_filter + k[:, None] * w_channel
    total = tl.zeros([BM, BN], tl.float32)
    for step in range(never_empty(tl.cdiv(channels, BK) * TAPS, NVIDIA)):  # one loop: loads are pipelined across taps
        tap, first = tl.cast(step % TAPS, INDEX), tl.cast(step // TAPS * BK, INDEX)
        dd, dh, dw, in_x = _tap(tap, d, h, w, depth, height, width, KERNEL, PADDING, GAP)
        in_weight = tl.full([1, BN], 1, tl.int1)
        if not EVEN_K:
            in_x = in_x & (first + k[None, :] < channels)
            in_weight = in_weight & (first + k[:, None] < channels)
        left = tl.load(x + (dd * x_depth + dh * x_height + dw * x_width + first * x_channel), in_x, 0.0)
        right = tl.load(weight + (tap * w_tap + first * w_channel), in_weight, 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + group * filters + n, n < filters).to(tl.float32)
    if UNIT > 1:
        rows, out_pixels = whole(rows + UNIT - 1, UNIT), whole(out_pixels, UNIT)
        out_batch, out_channel = whole(out_batch, UNIT), whole(out_channel, UNIT)
    at = m // out_pixels * out_batch + m % out_pixels * out_pixel + (group * filters + n) * out_channel
    tl.store(out + at, total.to(out.dtype.element_ty), (m < rows) & (n < filters))


@triton.jit
def _depthwise(
    x, weight, bias, out,
    rows, pixels, filters, multiplier, depth, height, width, out_height, out_width, step_d, step_h, step_w,
    x_batch, x_channel, x_depth, x_height, x_width, w_filter, w_tap, out_batch, out_channel, out_pixel,
    KERNEL: tl.constexpr, PADDING: tl.constexpr, GAP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    tiles_n = tl.cdiv(filters, BN)
    m = (tl.program_id(0) // tiles_n).to(INDEX) * BM + tl.arange(0, BM)[None, :]
    n = (tl.program_id(0) % tiles_n).to(INDEX) * BN + tl.arange(0, BN)[:, None]
    d, h, w = _corner(m % pixels, out_height, out_width, step_d, step_h, step_w, PADDING)
    x += m // pixels * x_batch + d * x_depth + h * x_height + w * x_width + n // multiplier * x_channel
    total = tl.zeros([BN, BM], tl.float32)
    for step in range(KERNEL[0] * KERNEL[1] * KERNEL[2]):
        tap = tl.cast(step, INDEX)
        dd, dh, dw, inside = _tap(tap, d, h, w, depth, height, width, KERNEL, PADDING, GAP)
        values = tl.load(x + (dd * x_depth + dh * x_height + dw * x_width), inside & (m < rows) & (n < filters), 0.0)
        total += values.to(tl.float32) * tl.load(weight + n * w_filter + tap * w_tap, n < filters).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + n, n < filters).to(tl.float32)
    at = m // pixels * out_batch + m % pixels * out_pixel + n * out_channel
    tl.store(out + at, total.to(out.dtype.element_ty), (m < rows) & (n < filters))


class Conv(NamedTuple):
    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def out_size(self) -> list[int]:
        return output_size(self.x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation)

    @property
    def rows(self) -> int:
        return self.x.shape[0] * math.prod(self.out_size)

    @property
    def gemm_sizes(self) -> tuple[int, int, int]:
        """Of one group and one tap."""
        return self.rows, self.weight.shape[0] // self.groups, self.weight.shape[1]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    def refusal(self) -> str | None:
        if self.x.ndim != self.weight.ndim:
            return "the input has no batch dimension"
        if as_planes(self.weight) is None or not is_vector(self.bias):
            return "the weight or the bias has gaps"
        return "it has too many groups for one grid" if self.groups > 65535 and not self.is_depthwise else None

    def geometry(self, out: TensorSpec) -> dict[str, Any]:
        """The scalars that both kernels take."""
        weights, size = planes_of(self.weight), as_3d(self.out_size, 1)
        return dict(
            **free(**dict(zip(("depth", "height", "width"), as_3d(self.x.shape[2:], 1), strict=True))),
            **free(rows=self.rows, pixels=math.prod(size), out_height=size[1], out_width=size[2]),
            **free(**dict(zip(("step_d", "step_h", "step_w"), as_3d(self.stride, 1), strict=True))),
            **channelwise.image_strides(self.x), **channelwise.strides("out", planes_of(out)),
            w_filter=weights.batch_stride, w_channel=weights.channel_stride, w_tap=weights.pixel_stride,
            KERNEL=as_3d(self.weight.shape[2:], 1), PADDING=as_3d(self.padding, 0), GAP=as_3d(self.dilation, 1),
        )  # fmt: skip


def _staged(spec: TensorSpec) -> TensorSpec:
    return spec if spec.strides[1] == 1 or spec.shape[1] == 1 or as_planes(spec) is None else channels_last(spec)


def staging(chip: Chip, spec: TensorSpec, is_weight: bool = False) -> Callable[[Tensor], Tensor]:
    """Puts an operand's channels innermost. The copy is made for each call: nothing tells us when a weight changes."""
    staged = _staged(spec)
    return (lambda tensor: tensor) if staged is spec else channelwise.relayout(chip, spec, staged, is_weight)


def gemm_schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    if conv.is_depthwise:
        return []
    return matrix_schedules(chip, conv.groups, conv.gemm_sizes, itemsize(conv.x), without=_TOO_LARGE)


def nearby_gemm_schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    rows, *others = conv.gemm_sizes
    cuts = [] if conv.is_depthwise else nearby(rows, LONGEST_SIDE)
    return [each for cut in cuts for each in matrix_space(chip, (cut, *others), itemsize(conv.x))]


def depthwise_schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    if not conv.is_depthwise:
        return []
    filters = min(next_power_of_2(conv.weight.shape[0]), 64 if conv.x.strides[1] == 1 else 4)
    return [streaming(chip, 8, elements // filters, filters) for elements in _DEPTHWISE_TILES[chip.family]]


def _in_long_planes(result: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """Memory with one aligned plane for each channel, which holds all the batch's images; and the result in it."""
    batch, channels, *size = result.shape
    image = TensorSpec.contiguous(size, result.dtype)
    planes = TensorSpec.contiguous((1, channels, cdiv(batch * image.numel, 16) * 16), result.dtype)
    return planes, TensorSpec(result.shape, (image.numel, planes.shape[2], *image.strides), result.dtype)


class ImplicitGemm:
    """Planes of an odd size take a copy: a second way to store them would double the time to compile."""

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, conv: Conv, reduced_fp32: bool) -> None:
        x, weight = _staged(conv.x), _staged(conv.weight)
        (rows, filters, channels), (tile_m, tile_n, tile_k) = conv.gemm_sizes, schedule.tile
        target = planes_of(result)
        unit = 1 if target.is_channels_last else _PLANE_UNIT
        direct = math.gcd(unit, target.pixels, target.batch_stride, target.channel_stride) == unit
        out, view = (result, None) if direct else _in_long_planes(result)
        self._view: TensorSpec | None = view
        self._launch = prepare(
            _implicit_gemm, chip, schedule, [count_tiles(schedule, 1, rows, filters), conv.groups],
            [x, weight, conv.bias, out], **conv._replace(x=x, weight=weight).geometry(out),
            channels=channels, filters=filters, out_pixels=Free(planes_of(out).pixels),
            UNIT=unit, NVIDIA=chip.family == "nvidia",
            BM=tile_m, BN=tile_n, BK=tile_k, EVEN_K=channels % tile_k == 0, PRECISION=dot_precision(chip, reduced_fp32),
        )  # fmt: skip
        self._stage_x, self._stage_weight = staging(chip, conv.x), staging(chip, conv.weight, is_weight=True)
        self._new, self._new_result = allocator(out, chip.device), allocator(result, chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = self._new()
        self._launch(self._stage_x(x), self._stage_weight(weight), bias, out)
        if self._view is None:
            return out
        return self._new_result().copy_(out.as_strided(self._view.shape, self._view.strides))


class Depthwise:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, conv: Conv) -> None:
        filters, (tile_m, tile_n) = conv.weight.shape[0], schedule.tile
        self._launch = prepare(
            _depthwise, chip, schedule, [cdiv(conv.rows, tile_m) * cdiv(filters, tile_n)],
            [conv.x, conv.weight, conv.bias, result], **conv.geometry(result),
            filters=filters, multiplier=filters // conv.groups, BM=tile_m, BN=tile_n,
        )  # fmt: skip
        self._new = allocator(result, chip.device)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = self._new()
        self._launch(x, weight, bias, out)
        return out
