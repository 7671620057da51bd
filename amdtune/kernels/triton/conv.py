"""Convolution in one to three dimensions as an implicit GEMM, with padding, upsampling and an epilogue in it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.triton import channelwise, conv_phases
from amdtune.kernels.triton.channelwise import fast_silu
from amdtune.kernels.triton.conv_call import Conv, staged, staging
from amdtune.kernels.triton.conv_phases import first_pixel
from amdtune.kernels.triton.launch import Free, Schedule, free, most_promising, nearby, prepare
from amdtune.kernels.triton.positions import count_up, digits, divide, free_3d, position
from amdtune.kernels.triton.tiles import LONGEST_SIDE, count_tiles, matrix_schedules, matrix_space, never_empty
from amdtune.kernels.views import Planes, allocator, as_3d, as_planes, broadcast_strides, itemsize, planes_of
from amdtune.ops.spec import TensorSpec

_TOO_LARGE = (256, 256)  # this tile leaves no registers for the masks
_FEW_CHANNELS = 16  # below this, one tap does not fill a matrix instruction
_SHORT_SUM = 256
_WIDEST_STEP = 2  # between a phase's pixels in a plane. Beyond it, a copy from channels-last is the faster store


@triton.jit
def _padded_steps(start, size, SIDE: tl.constexpr, GAP: tl.constexpr, FIRST_BIT: tl.constexpr):
    """A bit for each of the filter's steps along one dimension, set for the pixels where it falls in the padding."""
    bits = tl.zeros_like(start).to(tl.int32)
    for step in tl.static_range(SIDE):  # as unsigned, a negative position is a large one
        bits |= tl.where((start + step * GAP).to(tl.uint32) < size, 0, 1 << (FIRST_BIT + step))
    return bits


@triton.jit
def _inside(i, j, k, d, h, w, depth, height, width, KERNEL: tl.constexpr, PADDED: tl.constexpr, GAP: tl.constexpr):
    """The pixels for which a tap does not fall in the padding."""
    inside = tl.full(d.shape, 1, tl.int1)
    if PADDED[1] and PADDED[2] and KERNEL[0] + KERNEL[1] + KERNEL[2] < 32:
        # The bits are worked out before the caller's loop, which is left with one test a pixel.
        bits = _padded_steps(w, width, KERNEL[2], GAP[2], 0) | _padded_steps(h, height, KERNEL[1], GAP[1], KERNEL[2])
        wanted = (1 << k) | (1 << (KERNEL[2] + j))
        if PADDED[0]:
            bits |= _padded_steps(d, depth, KERNEL[0], GAP[0], KERNEL[2] + KERNEL[1])
            wanted |= 1 << (KERNEL[2] + KERNEL[1] + i)
        inside = (bits & wanted.to(tl.int32)) == 0
    else:
        if PADDED[0]:
            inside = inside & ((d + i * GAP[0]).to(tl.uint32) < depth)
        if PADDED[1]:
            inside = inside & ((h + j * GAP[1]).to(tl.uint32) < height)
        if PADDED[2]:
            inside = inside & ((w + k * GAP[2]).to(tl.uint32) < width)
    return inside


@triton.jit
def _nearest(position, size, PADDED: tl.constexpr):
    if PADDED:
        position = tl.minimum(tl.maximum(position, 0), size - 1)
    return position


@triton.jit
def _implicit_gemm(
    x, weight, bias, mean, var, norm_weight, norm_bias, residual, out,
    rows, pixels, channels, filters, depth, height, width, rows_d, rows_h, rows_w, step_d, step_h, step_w,
    x_batch, x_channel, x_depth, x_height, x_width, w_filter, w_channel, w_tap,
    residual_batch, residual_channel, residual_pixel, out_batch, out_channel, out_pixel,
    DIMS: tl.constexpr, KERNEL: tl.constexpr, PADDING: tl.constexpr, PADDED: tl.constexpr, GAP: tl.constexpr,
    REPLICATE: tl.constexpr, FACTOR: tl.constexpr, SPARE: tl.constexpr, PACKED: tl.constexpr, FLAT: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    NVIDIA: tl.constexpr, SWAP: tl.constexpr, EPS: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Rows are the output pixels of one phase, columns are a group's filters, and the sum runs over channels and taps.

    PACKED is the number of channels, if they are so few that each step of the sum takes several taps. SPARE counts the
    pixels that the phases have beyond the result's. With FLAT, the images of the result follow each other as rows do.
    SWAP multiplies the transposed tiles, as Hopper's matrix instruction is fastest with the long side as its columns.
    """
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    PHASES: tl.constexpr = FACTOR[0] * FACTOR[1] * FACTOR[2]
    program, tiles_n, group = tl.program_id(0), tl.cdiv(filters, BN), tl.program_id(1).to(INDEX)
    m = (program // tiles_n // PHASES).to(INDEX) * BM + tl.arange(0, BM)[:, None]
    n, phase = program % tiles_n * BN + tl.arange(0, BN)[None, :], program // tiles_n % PHASES
    phase_d, phase_h, phase_w = digits(phase, FACTOR)
    # A ragged tile reads its last row and filter again, which spares the loop two masks.
    image, d, h, w = position(tl.minimum(m, rows - 1), rows_d, rows_h, rows_w, DIMS)
    d = d * step_d + first_pixel(phase_d, PADDING[0], FACTOR[0])
    h = h * step_h + first_pixel(phase_h, PADDING[1], FACTOR[1])
    w = w * step_w + first_pixel(phase_w, PADDING[2], FACTOR[2])
    # A step moves one pointer, and the tile keeps its offsets from that. Moving each row would take a wide product.
    x_tile = image * x_batch + group * channels * x_channel
    if not REPLICATE:
        x_tile += d * x_depth + h * x_height + w * x_width
    weight_tile = ((phase * tl.num_programs(1) + group) * filters + tl.minimum(n, filters - 1)) * w_filter
    lane = tl.arange(0, BK).to(INDEX)
    if PACKED:
        steps = (PACKED * TAPS + BK - 1) // BK
    else:
        steps = never_empty(tl.cdiv(channels, BK) * TAPS, NVIDIA)
        x_tile += lane[None, :] * x_channel
        weight_tile += lane[:, None] * w_channel

    total = tl.zeros([BN, BM] if SWAP else [BM, BN], tl.float32)
    # The next step's tap and channel. To divide for them would hold up the step's matrix instructions.
    next_i, next_j, next_k, next_channel = tl.cast(0, INDEX), tl.cast(0, INDEX), tl.cast(0, INDEX), tl.cast(0, INDEX)
    for step in range(steps):  # one loop: loads are pipelined across taps
        if PACKED:
            term = step * BK + lane
            tap, channel, is_term = term[None, :] // PACKED, term[None, :] % PACKED, term < PACKED * TAPS
            in_weight = term[:, None] // PACKED * w_tap + term[:, None] % PACKED * w_channel
            i, j, k = digits(tap, KERNEL)
        else:
            i, j, k, channel = next_i, next_j, next_k, next_channel
            next_k, carry = count_up(k, 1, KERNEL[2])
            next_j, carry = count_up(j, carry, KERNEL[1])
            next_i, carry = count_up(i, carry, KERNEL[0])
            next_channel += carry * BK
            is_term = tl.full([BK], 1, tl.int1) if EVEN_K else channel + lane < channels
            in_weight = ((i * KERNEL[1] + j) * KERNEL[2] + k) * w_tap + channel * w_channel
        if REPLICATE:
            in_x = _nearest(d + i * GAP[0], depth, PADDED[0]) * x_depth
            in_x += _nearest(h + j * GAP[1], height, PADDED[1]) * x_height
            in_x += _nearest(w + k * GAP[2], width, PADDED[2]) * x_width
            inside = is_term[None, :]
        else:
            in_x = i * GAP[0] * x_depth + j * GAP[1] * x_height + k * GAP[2] * x_width
            inside = is_term[None, :] & _inside(i, j, k, d, h, w, depth, height, width, KERNEL, PADDED, GAP)
        left = tl.load(x + (in_x + channel * x_channel) + x_tile, inside, 0.0)
        right = tl.load(weight + in_weight + weight_tile, is_term[:, None], 0.0)
        if SWAP:
            total = tl.dot(tl.trans(right), tl.trans(left), total, input_precision=PRECISION)
        else:
            total = tl.dot(left, right, total, input_precision=PRECISION)
    if SWAP:
        total = tl.trans(total)

    column, wanted = group * filters + n, (m < rows) & (n < filters)
    if bias is not None:
        total += tl.load(bias + column, n < filters).to(tl.float32)
    if mean is not None:
        scale = tl.rsqrt(tl.load(var + column, n < filters, 1.0).to(tl.float32) + EPS)
        if norm_weight is not None:
            scale *= tl.load(norm_weight + column, n < filters).to(tl.float32)
        shift = -tl.load(mean + column, n < filters).to(tl.float32) * scale
        if norm_bias is not None:
            shift += tl.load(norm_bias + column, n < filters).to(tl.float32)
        total = total * scale + shift
    if PHASES > 1:
        sample, out_d, out_h, out_w = position(m, rows_d, rows_h, rows_w, DIMS)
        out_d, out_h, out_w = out_d * FACTOR[0] + phase_d, out_h * FACTOR[1] + phase_h, out_w * FACTOR[2] + phase_w
        out_height, out_width = rows_h * FACTOR[1] - SPARE[1], rows_w * FACTOR[2] - SPARE[2]
        wanted &= (out_d < rows_d * FACTOR[0] - SPARE[0]) & (out_h < out_height) & (out_w < out_width)
        pixel = (out_d * out_height + out_h) * out_width + out_w
    elif FLAT:
        sample, pixel = 0, m
    else:
        sample, pixel = divide(m, pixels)
    result = total.to(out.dtype.element_ty)
    if residual is not None:  # after the rounding, as in stock. The tile then changes its layout in half the bytes
        added = tl.load(
            residual + (sample * residual_batch + pixel * residual_pixel + column * residual_channel), wanted
        )
        result = (result.to(tl.float32) + added.to(tl.float32)).to(result.dtype)  # the interpreter cannot add bf16
    if ACTIVATION == "relu":
        result = tl.where(result.to(tl.float32) < 0, tl.zeros_like(result), result)  # NaN stays
    elif ACTIVATION == "silu":
        result = fast_silu(result.to(tl.float32)).to(result.dtype)
    tl.store(out + (sample * out_batch + pixel * out_pixel + column * out_channel), result, wanted)


def refusal(conv: Conv) -> str | None:
    if conv.residual and _residual_planes(conv) is None:
        return "the residual has gaps, or repeats along only some of its spatial dimensions"
    return conv.refusal() or conv_phases.refusal(conv)


def _residual_planes(conv: Conv) -> Planes | None:
    if conv.residual is None:
        return None
    shape = conv.x.shape[0], conv.weight.shape[0], *conv.out_size
    return as_planes(TensorSpec(shape, tuple(broadcast_strides(conv.residual, len(shape))), conv.residual.dtype))


def _is_packed(conv: Conv) -> bool:
    return conv.weight.shape[1] < _FEW_CHANNELS


def _phase_size(conv: Conv) -> list[int]:
    return [cdiv(n, factor) for n, factor in zip(conv.out_size, conv.factors, strict=True)]


def _gemm_sizes(conv: Conv) -> tuple[int, int, int]:
    """Of one phase and one group; and of one tap, unless they are packed."""
    weight = conv_phases.folded(conv)
    terms = math.prod(weight.shape[1:]) if _is_packed(conv) else weight.shape[1]
    return conv.x.shape[0] * math.prod(_phase_size(conv)), conv.weight.shape[0] // conv.groups, terms


def _is_light(conv: Conv) -> bool:
    """With a short sum or few filters, a tile waits for memory. Smaller ones let several share a compute unit."""
    return _is_packed(conv) or _gemm_sizes(conv)[1] <= 64 or math.prod(conv.weight.shape[1:]) <= _SHORT_SUM


def _for_a_heavy_epilogue(chip: Chip, conv: Conv) -> Schedule:
    """A narrow tile with few buffers. Other tiles then fit beside it, and load while it finishes."""
    _, filters, terms = _gemm_sizes(conv)
    narrow = matrix_space(chip, (LONGEST_SIDE // 2, min(filters, 64), terms), itemsize(conv.x))[0]
    return narrow._replace(stages=2 if math.prod(conv.weight.shape[1:]) <= _SHORT_SUM // 2 else 3)


def schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    if conv.is_depthwise:
        return []
    if chip.family == "nvidia" and (conv.norm[0] or conv.residual) and _is_light(conv) and not _is_packed(conv):
        return [_for_a_heavy_epilogue(chip, conv)]
    (rows, filters, terms), side = _gemm_sizes(conv), LONGEST_SIDE // 2 if _is_light(conv) else LONGEST_SIDE
    products = conv.groups * math.prod(conv.factors) * cdiv(rows, side) * cdiv(filters, side)
    block = min(rows, side), min(filters, side), terms
    found = matrix_schedules(chip, products, block, itemsize(conv.x), without=_TOO_LARGE)
    return most_promising(chip, found, 1) if _is_light(conv) else found


def nearby_schedules(chip: Chip, conv: Conv) -> list[Schedule]:
    """Also those that 0.1.0 raced, which had no smaller tiles and packed no taps."""
    rows, filters, terms = _gemm_sizes(conv)
    cuts = [] if conv.is_depthwise else {*nearby(rows, LONGEST_SIDE), *nearby(rows, LONGEST_SIDE // 2)}
    blocks = itertools.product(cuts, {filters, min(filters, LONGEST_SIDE // 2)}, {terms, conv.weight.shape[1]})
    return [each for block in sorted(blocks) for each in matrix_space(chip, block, itemsize(conv.x))]


def _geometry(conv: Conv, kernel: Sequence[int]) -> dict[str, Any]:
    size = _phase_size(conv)
    spare = [n * factor - wanted for n, factor, wanted in zip(size, conv.factors, conv.out_size, strict=True)]
    return dict(
        **free_3d("depth height width", conv.x.shape[2:]), **free_3d("rows_d rows_h rows_w", size),
        **free_3d("step_d step_h step_w", conv.stride), **free(pixels=math.prod(size)),
        DIMS=len(size), KERNEL=as_3d(kernel, 1), GAP=as_3d(conv.dilation, 1), PADDING=as_3d(conv.padding, 0),
        PADDED=as_3d([max(each) > 0 for each in zip(conv.padding, conv.after, spare, strict=True)], False),
        REPLICATE=conv.padding_mode == "replicate", FACTOR=as_3d(conv.factors, 1), SPARE=as_3d(spare, 0),
    )  # fmt: skip


def _is_flat(planes: Planes) -> bool:
    return (
        planes.is_channels_last
        and planes.pixel_stride > 0
        and (planes.batch == 1 or planes.batch_stride == planes.pixels * planes.pixel_stride)
    )


class ImplicitGemm:
    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, conv: Conv, precision: str) -> None:
        packed, weight, is_nvidia = _is_packed(conv), conv_phases.folded(conv), chip.family == "nvidia"
        x, channels = conv.x if packed else staged(conv.x), weight.shape[1]
        out = staged(result) if conv.factors[-1] > _WIDEST_STEP else result
        (rows, filters, _), (tile_m, tile_n, tile_k) = _gemm_sizes(conv), schedule.tile
        weights, target = planes_of(weight), planes_of(out)
        added, tiles = _residual_planes(conv) or target, count_tiles(schedule, math.prod(conv.factors), rows, filters)
        self._launch = prepare(
            _implicit_gemm, chip, schedule, [tiles, conv.groups],
            [x, weight, conv.bias, *conv.norm, conv.residual, out],
            rows=Free(rows), channels=channels, filters=filters, EPS=conv.eps, ACTIVATION=conv.activation,
            **_geometry(conv, weight.shape[2:]), **channelwise.image_strides(x),
            w_filter=weights.batch_stride, w_channel=weights.channel_stride, w_tap=weights.pixel_stride,
            **channelwise.strides("residual", added), **channelwise.strides("out", target),
            PACKED=channels * packed, FLAT=_is_flat(target) and _is_flat(added), NVIDIA=is_nvidia,
            SWAP=is_nvidia and tile_m > tile_n and min(tile_n, tile_k) >= 64,
            BM=tile_m, BN=tile_n, BK=tile_k, EVEN_K=channels % tile_k == 0, PRECISION=precision,
        )  # fmt: skip
        self._stage = None if packed else staging(chip, conv.x)
        self._restore = None if out is result else channelwise.relayout(chip, out, result, is_weight=False)
        self._fold, self._new = conv_phases.folding(chip, conv), allocator(out, chip.device)
        self._has_residual, self._has_norm = conv.residual is not None, conv.norm[0] is not None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
        residual, out = others[-1] if self._has_residual else None, self._new()
        norm = others[4:8] if self._has_norm else (None,) * 4
        self._launch(self._stage(x) if self._stage else x, self._fold(weight), bias, *norm, residual, out)
        return self._restore(out) if self._restore else out
