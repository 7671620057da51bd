"""The norms' backward passes.

With y the normalised input and g the gradient times the weight, the input's is rstd * (g - mean(g) - y * mean(g * y)).
Group and batch norm sum in one pass and apply that in another, in either layout. Layer and RMS norm need only one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amdtune.kernels.chip import Chip, cdiv, next_power_of_2
from amdtune.kernels.triton import channelwise
from amdtune.kernels.triton.launch import VECTOR, Schedule, free, prepare, streaming, whole
from amdtune.kernels.views import allocator, as_planes, as_rows, channels_last, is_vector, planes_of, scratch
from amdtune.ops.norm_backward import Operands
from amdtune.ops.spec import TensorSpec

# The loops that sum have few loads in flight, so they need as many waves as their registers allow at once.
_WAVES_PER_CU, _WAVES_PER_CU_IN_CHANNELS_LAST = 32, 24
_PLANE_TILES = [(1, 2048), (32, 64)]  # channels x pixels, for large planes and for small ones
_WIDEST_ROW = 8192


@triton.jit
def _tile(tensor, n, c, p, batch, channel, pixel, LAST: tl.constexpr, UNIT: tl.constexpr):
    """Pointers. Outside channels-last, each plane starts at a multiple of UNIT."""
    if not LAST:
        batch, channel = whole(batch, UNIT), whole(channel, UNIT)
    return tensor + n * batch + c * channel + p * pixel


@triton.jit
def _sum_share(
    grad, x, mean, rstd, sums,
    channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel, x_pixel,
    stats_batch, group_size, sums_batch, sums_channel, share, splits,
    GRAD_LAST: tl.constexpr, X_LAST: tl.constexpr, UNIT: tl.constexpr,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program, channel_tiles = tl.program_id(0).to(INDEX), tl.cdiv(channels, BC)
    split, n = program // channel_tiles % splits, program // channel_tiles // splits
    c, p = program % channel_tiles * BC + tl.arange(0, BC)[:, None], tl.arange(0, BP)[None, :]
    first, in_channels = split * share, c < channels
    count = whole(tl.minimum(share, pixels - first).to(tl.int32), UNIT)
    grad = _tile(grad, n, c, first + p, grad_batch, grad_channel, grad_pixel, GRAD_LAST, UNIT)
    x = _tile(x, n, c, first + p, x_batch, x_channel, x_pixel, X_LAST, UNIT)
    at = n * stats_batch + c // group_size
    center = tl.load(mean + at, in_channels, 0.0).to(tl.float32)
    plain, weighted = tl.zeros([BC, BP], tl.float32), tl.zeros([BC, BP], tl.float32)
    for start in range(0, count, BP):
        inside = in_channels & (start + p < count)
        g = tl.load(grad + tl.cast(start, INDEX) * grad_pixel, inside, 0.0).to(tl.float32)
        plain += g
        weighted += g * (tl.load(x + tl.cast(start, INDEX) * x_pixel, inside, 0.0).to(tl.float32) - center)
    sums += 2 * (n * sums_batch + c * sums_channel + split)
    tl.store(sums, tl.sum(weighted, 1)[:, None] * tl.load(rstd + at, in_channels, 0.0).to(tl.float32), in_channels)
    tl.store(sums + 1, tl.sum(plain, 1)[:, None], in_channels)


@triton.jit
def _channel_sums(
    grad, x, mean, rstd, sums,
    channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel, x_pixel,
    stats_batch, group_size, sums_batch, sums_channel, share, splits, in_vectors,
    GRAD_LAST: tl.constexpr, X_LAST: tl.constexpr, UNIT: tl.constexpr,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Of gradient * y and of the gradient, for each channel of each image, over one share of its pixels."""
    if UNIT == 1 or in_vectors:
        _sum_share(
            grad, x, mean, rstd, sums, channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel,
            x_pixel, stats_batch, group_size, sums_batch, sums_channel, share, splits,
            GRAD_LAST, X_LAST, UNIT, BC, BP, INDEX,
        )  # fmt: skip
    else:  # in shorter steps, or this path's registers would halve the other's occupancy
        _sum_share(
            grad, x, mean, rstd, sums, channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel,
            x_pixel, stats_batch, group_size, sums_batch, sums_channel, share, splits,
            GRAD_LAST, X_LAST, 1, BC, BP // 4, INDEX,
        )  # fmt: skip


@triton.jit
def _pool_means(
    sums, weight, means,
    parts, channel_parts, groups, group_size, elements,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Of g * y and of g, over all that shares one mean. Its sums lie together, `channel_parts` for each channel."""
    pool = tl.program_id(0).to(INDEX)
    sums += 2 * pool * parts
    weighted, plain = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, parts, BLOCK):
        part = start + tl.arange(0, BLOCK)
        scale = tl.full([BLOCK], 1.0, tl.float32)
        if weight is not None:
            scale = tl.load(weight + pool % groups * group_size + part // channel_parts, part < parts, 0.0).to(
                tl.float32
            )
        weighted += scale * tl.load(sums + 2 * part, part < parts, 0.0)
        plain += scale * tl.load(sums + 2 * part + 1, part < parts, 0.0)
    tl.store(means + 2 * pool, tl.sum(weighted) / elements)
    tl.store(means + 2 * pool + 1, tl.sum(plain) / elements)


@triton.jit
def _apply_to_tile(
    grad, x, mean, rstd, weight, means, out,
    channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel, x_pixel,
    out_batch, out_channel, out_pixel, stats_batch, group_size,
    GRAD_LAST: tl.constexpr, X_LAST: tl.constexpr, OUT_LAST: tl.constexpr, UNIT: tl.constexpr,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    n, c, p = channelwise._block(tl.program_id(0).to(INDEX), channels, pixels, X_LAST, BC, BP)
    in_channels = c < channels
    inside, at = in_channels & (p < whole(pixels, UNIT)), n * stats_batch + c // group_size
    g = tl.load(_tile(grad, n, c, p, grad_batch, grad_channel, grad_pixel, GRAD_LAST, UNIT), inside).to(tl.float32)
    y = tl.load(_tile(x, n, c, p, x_batch, x_channel, x_pixel, X_LAST, UNIT), inside).to(tl.float32)
    scale = tl.load(rstd + at, in_channels).to(tl.float32)
    y = (y - tl.load(mean + at, in_channels).to(tl.float32)) * scale
    if weight is not None:
        g *= tl.load(weight + c, in_channels).to(tl.float32)
    g = (g - tl.load(means + 2 * at + 1, in_channels) - y * tl.load(means + 2 * at, in_channels)) * scale
    out = _tile(out, n, c, p, out_batch, out_channel, out_pixel, OUT_LAST, UNIT)
    tl.store(out, g.to(out.dtype.element_ty), inside)


@triton.jit
def _input_gradient(
    grad, x, mean, rstd, weight, means, out,
    channels, pixels, grad_batch, grad_channel, grad_pixel, x_batch, x_channel, x_pixel,
    out_batch, out_channel, out_pixel, stats_batch, group_size, in_vectors,
    GRAD_LAST: tl.constexpr, X_LAST: tl.constexpr, OUT_LAST: tl.constexpr, UNIT: tl.constexpr,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    if UNIT == 1 or in_vectors:
        _apply_to_tile(
            grad, x, mean, rstd, weight, means, out, channels, pixels, grad_batch, grad_channel, grad_pixel,
            x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, stats_batch, group_size,
            GRAD_LAST, X_LAST, OUT_LAST, UNIT, BC, BP, INDEX,
        )  # fmt: skip
    else:
        _apply_to_tile(
            grad, x, mean, rstd, weight, means, out, channels, pixels, grad_batch, grad_channel, grad_pixel,
            x_batch, x_channel, x_pixel, out_batch, out_channel, out_pixel, stats_batch, group_size,
            GRAD_LAST, X_LAST, OUT_LAST, 1, BC, BP, INDEX,
        )  # fmt: skip


@triton.jit
def _parameter_gradients(
    sums, to_weight, to_bias,
    channels, parts, splits, sums_batch, sums_channel, to_plain,
    BC: tl.constexpr, BP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Join each channel's partial sums, of which each image or program has `splits`."""
    c = tl.program_id(0).to(INDEX) * BC + tl.arange(0, BC)[:, None]
    weighted, plain = tl.zeros([BC, BP], tl.float32), tl.zeros([BC, BP], tl.float32)
    for start in range(0, parts, BP):
        part = tl.cast(start, INDEX) + tl.arange(0, BP)[None, :]
        at, inside = (
            part // splits * sums_batch + c * sums_channel + 2 * (part % splits),
            (c < channels) & (part < parts),
        )
        weighted += tl.load(sums + at, inside, 0.0)
        if to_bias is not None:
            plain += tl.load(sums + at + to_plain, inside, 0.0)
    tl.store(to_weight + c, tl.sum(weighted, 1)[:, None].to(to_weight.dtype.element_ty), c < channels)
    if to_bias is not None:
        tl.store(to_bias + c, tl.sum(plain, 1)[:, None].to(to_bias.dtype.element_ty), c < channels)


@triton.jit
def _row_gradients(
    grad, x, mean, rstd, weight, out, sums,
    rows, share, width, grad_pitch, x_pitch,
    BR: tl.constexpr, BW: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """For one share of the rows. `sums` takes that share of the weight's gradient, and then of the bias's."""
    program, columns = tl.program_id(0).to(INDEX), tl.arange(0, BW)[None, :]
    weighted, plain = tl.zeros([BR, BW], tl.float32), tl.zeros([BR, BW], tl.float32)
    for start in tl.range(0, tl.minimum(share, rows - program * share).to(tl.int32), BR, num_stages=STAGES):
        row = program * share + start + tl.arange(0, BR)[:, None]
        inside = (row < rows) & (columns < width)
        g = tl.load(grad + row * grad_pitch + columns, inside, 0.0).to(tl.float32)
        y = tl.load(x + row * x_pitch + columns, inside, 0.0).to(tl.float32)
        if mean is not None:
            y -= tl.load(mean + row, row < rows, 0.0).to(tl.float32)
        scale = tl.load(rstd + row, row < rows, 0.0).to(tl.float32)
        y *= scale
        weighted += g * y
        plain += g
        if weight is not None:
            g *= tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
        y *= tl.sum(g * y, 1)[:, None] / width
        if mean is not None:
            y += tl.sum(g, 1)[:, None] / width
        tl.store(out + row * width + columns, ((g - y) * scale).to(out.dtype.element_ty), inside)
    if sums is not None:
        tl.store(sums + 2 * program * width + columns, tl.sum(weighted, 0)[None, :], columns < width)
        if mean is not None:
            tl.store(sums + (2 * program + 1) * width + columns, tl.sum(plain, 0)[None, :], columns < width)


def _why_not_vectors(call: Operands) -> str | None:
    return None if all(map(is_vector, call[2:5])) else "the weight or a saved statistic is not dense"


class _Gradients:
    """`with_statistics` returns the input's gradient, and then the parameters' if the call wants them."""

    def __call__(self, *args: Any) -> Tensor:
        return self.with_statistics(*args)[0]

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _prepare_parameters(self, chip: Chip, call: Operands, sums: TensorSpec, **scalars: Any) -> None:
        vector, side = TensorSpec.contiguous(call.weight.shape, call.weight.dtype), 16
        self._new_vector, self._has_bias = allocator(vector, chip.device), call.mean is not None
        self._join = prepare(
            _parameter_gradients, chip, streaming(chip, 8, side, 128), [cdiv(vector.numel, side)],
            [sums, vector, vector if self._has_bias else None], channels=vector.numel, **scalars, BC=side, BP=128,
        )  # fmt: skip

    def _parameters(self, sums: Tensor) -> list[Tensor]:
        to_weight, to_bias = self._new_vector(), self._new_vector() if self._has_bias else None
        self._join(sums, to_weight, to_bias)
        return [to_weight] if to_bias is None else [to_weight, to_bias]


def _as_image(rows: TensorSpec) -> TensorSpec:
    """[batch, channels] as one image, so that a tile takes many rows."""
    return TensorSpec((1, *rows.shape[::-1]), (0, *rows.strides[::-1]), rows.dtype, rows.offset)


class GroupNormBackward(_Gradients):
    pools_the_batch = False

    @staticmethod
    def refusal(*specs: Any) -> str | None:
        if None in map(as_planes, specs[:2]):
            return "the input or the gradient has gaps between its spatial dimensions"
        return _why_not_vectors(Operands(*specs))

    @staticmethod
    def nearby_schedules(chip: Chip, grad: TensorSpec, x: TensorSpec, *_: Any) -> list[Schedule]:
        last = [planes for each in (grad, x) if (planes := planes_of(each)).is_channels_last]
        tiles = (
            [channelwise.tiling(chip, size, last[0], last[0]).tile for size in (2048, 4096)] if last else _PLANE_TILES
        )
        return [streaming(chip, 16, *tile) for tile in tiles]

    @classmethod
    def schedules(cls, chip: Chip, *specs: Any) -> list[Schedule]:
        found, pixels = cls.nearby_schedules(chip, *specs), planes_of(specs[1]).pixels
        if found[0].tile != _PLANE_TILES[0]:
            return found
        return found[pixels < 1024 : 1 + (pixels < 16384)]

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        call, (tile_channels, tile_pixels) = Operands(*specs), schedule.tile
        target = TensorSpec.contiguous(result.shape, result.dtype)
        target = channels_last(target) if result.strides[1] == 1 else target
        is_flat = self.pools_the_batch and target.ndim == 2
        grad, x, out = (planes_of(_as_image(each) if is_flat else each) for each in (call.grad, call.x, target))
        batch, channels, pixels = x[:3]
        groups = channels if self.pools_the_batch else call.option
        tiles = batch * cdiv(channels, tile_channels)
        waves = _WAVES_PER_CU_IN_CHANNELS_LAST if x.is_channels_last else _WAVES_PER_CU
        splits, share = chip.split(tiles, pixels, max(16, 2 * tile_pixels), max(1, waves // schedule.warps))
        sums, means = scratch(batch * channels * splits, 2), scratch(call.rstd.numel, 2)
        sums_batch, sums_channel = (splits, batch * splits) if self.pools_the_batch else (channels * splits, splits)
        common = {
            "channels": channels,
            "group_size": channels // groups,
            **free(pixels=pixels, stats_batch=0 if self.pools_the_batch else groups),
            **channelwise.strides("grad", grad),
            **channelwise.strides("x", x),
            "in_vectors": channelwise.planes_in_vectors(grad, x, out),
            "UNIT": 1 if all(each.is_channels_last for each in (grad, x, out)) else VECTOR.value,
            "GRAD_LAST": grad.is_channels_last,
            "X_LAST": x.is_channels_last,
            "BC": tile_channels,
            "BP": tile_pixels,
        }
        self._sum = prepare(
            _channel_sums, chip, schedule, [tiles * splits], [*call[:4], sums], **common, share=share,
            **free(splits=splits, sums_batch=sums_batch, sums_channel=sums_channel),
        )  # fmt: skip
        self._pool = prepare(
            _pool_means, chip, streaming(chip, 8, 1024), [call.rstd.numel], [sums, call.weight, means],
            **free(parts=sums.shape[0] // call.rstd.numel, channel_parts=sums_channel, groups=groups),
            **free(group_size=channels // groups), elements=call.x.numel / call.rstd.numel, BLOCK=1024,
        )  # fmt: skip
        self._apply = prepare(
            _input_gradient, chip, schedule, [tiles * cdiv(pixels, tile_pixels)], [*call[:5], means, target],
            **common, **channelwise.strides("out", out), OUT_LAST=out.is_channels_last,
        )  # fmt: skip
        if call.with_parameters:
            strides = free(sums_batch=2 * sums_batch, sums_channel=2 * sums_channel)
            self._prepare_parameters(
                chip, call, sums, **free(parts=batch * splits, splits=splits), **strides, to_plain=1
            )
        self._new_sums, self._new_means, self._new = (allocator(each, chip.device) for each in (sums, means, target))

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        grad, x, mean, rstd, weight, with_parameters, _ = args
        sums, means, out = self._new_sums(), self._new_means(), self._new()
        self._sum(grad, x, mean, rstd, sums)
        self._pool(sums, weight, means)
        self._apply(grad, x, mean, rstd, weight, means, out)
        return (out, *self._parameters(sums)) if with_parameters else (out,)


class BatchNormBackward(GroupNormBackward):
    """Each channel is a group, over the whole batch."""

    pools_the_batch = True


class RowNormBackward(_Gradients):
    @staticmethod
    def refusal(*specs: Any) -> str | None:
        call = Operands(*specs)
        return "the rows are too wide" if call.x.numel > _WIDEST_ROW * call.rstd.numel else _why_not_vectors(call)

    @staticmethod
    def schedules(chip: Chip, *specs: Any) -> list[Schedule]:
        call = Operands(*specs)
        columns = next_power_of_2(call.x.numel // call.rstd.numel)
        found = [streaming(chip, each, max(1, 2048 // columns), columns) for each in (16, 8)]
        if call.with_parameters and chip.family == "nvidia":  # a loop over rows, which can load ahead
            found[0] = found[0]._replace(stages=3)
        return list(dict.fromkeys(found))

    nearby_schedules = schedules

    def __init__(self, chip: Chip, schedule: Schedule, result: TensorSpec, *specs: Any) -> None:
        call, (tile_rows, tile_width) = Operands(*specs), schedule.tile
        out, height = TensorSpec.contiguous(result.shape, result.dtype), call.rstd.numel
        width, views = out.numel // height, [as_rows(each, len(call.option)) for each in call[:2]]
        self._copies = [view is None for view in views]
        grad, x = (out if view is None else each for each, view in zip(call[:2], views, strict=True))
        grad_pitch, x_pitch = (view.pitch if view else width for view in views)
        programs, share = cdiv(height, tile_rows), tile_rows
        if call.with_parameters:  # each program's sums cost as much memory as four of its rows
            waves = _WAVES_PER_CU // min(2, schedule.stages)  # half as many do, if they load ahead
            programs, share = chip.split(1, height, max(16, tile_rows), max(2, waves // schedule.warps))
        sums = scratch(programs, 2, width) if call.with_parameters else None
        self._launch = prepare(
            _row_gradients, chip, schedule, [programs], [grad, x, *call[2:5], out, sums],
            **free(rows=height, share=share), width=width, grad_pitch=grad_pitch, x_pitch=x_pitch,
            BR=tile_rows, BW=tile_width, STAGES=schedule.stages,
        )  # fmt: skip
        if sums:
            strides = {"sums_batch": 2 * width, "sums_channel": 1, "to_plain": width}
            self._prepare_parameters(chip, call, sums, **free(parts=programs), splits=1, **strides)
        self._new, self._new_sums = allocator(out, chip.device), allocator(sums, chip.device) if sums else None

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        grad, x = (self._new().copy_(each) if copy else each for each, copy in zip(args, self._copies, strict=False))
        out, sums = self._new(), self._new_sums() if self._new_sums else None
        self._launch(grad, x, *args[2:5], out, sums)
        return (out,) if sums is None else (out, *self._parameters(sums))


KERNELS: dict[str, type[GroupNormBackward | RowNormBackward]] = {
    "group": GroupNormBackward,
    "batch": BatchNormBackward,
    "layer": RowNormBackward,
    "rms": RowNormBackward,
}
