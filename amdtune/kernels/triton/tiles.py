"""The tile sizes that GEMM and convolution search, for each family of chips."""

from collections.abc import Sequence

import triton
import triton.language as tl

from amdtune.kernels.chip import Chip, Multiplier, cdiv
from amdtune.kernels.triton.launch import Schedule, fitting, most_promising

# Tiles are M x N x K for 16-bit operands, largest first.
_SPACES: dict[Multiplier, list[Schedule]] = {
    "cdna": [
        Schedule((256, 256, 64), 8, 2, mfma=16),
        Schedule((256, 128, 64), 8, 2, mfma=16),
        Schedule((128, 128, 64), 4, 2, waves_per_eu=2, mfma=16),
        Schedule((128, 128, 32), 4, 2, waves_per_eu=2, mfma=32),
        Schedule((128, 64, 64), 4, 2, waves_per_eu=2, mfma=16),
        Schedule((64, 64, 64), 4, 2, waves_per_eu=3, mfma=16),
        Schedule((32, 32, 128), 4, 2, waves_per_eu=2, mfma=16),
    ],
    "rdna": [
        Schedule((128, 128, 32), 8, 2),
        Schedule((128, 64, 32), 8, 2, waves_per_eu=2),
        Schedule((64, 128, 32), 8, 1),
        Schedule((64, 64, 32), 4, 2, waves_per_eu=2),
        Schedule((32, 32, 64), 4, 2),
    ],
    "vector": [Schedule((64, 64, 16), 4), Schedule((64, 32, 16), 4), Schedule((32, 32, 32), 4)],
    "nvidia": [
        Schedule((128, 256, 64), 8, 3),
        Schedule((256, 128, 64), 8, 4),
        Schedule((128, 128, 64), 4, 3),
        Schedule((128, 64, 64), 4, 4),
        Schedule((64, 64, 64), 4, 4),
        Schedule((32, 32, 128), 4, 3),
    ],
}
_FP32_TILE_LIMIT = {"cdna": 128 * 128, "rdna": 64 * 64, "vector": 64 * 64, "nvidia": 128 * 128}
_MOST_TRIED = 4
_LOAD_COST = 64  # multiply-adds that take as long as loading one element
_CLOSE = 1.2  # times the least rough time: up to here, the estimate cannot tell which tile is the fastest
LONGEST_SIDE = 256


@triton.jit
def never_empty(steps, NVIDIA: tl.constexpr):
    """A loop's length. Given a way around the loop, NVIDIA's assembler waits after each matrix instruction in it.

    On AMD this would cost registers that the largest tiles do not have.
    """
    if NVIDIA:
        steps = tl.maximum(steps, 1)
    return steps


def count_tiles(schedule: Schedule, batch: int, m: int, n: int) -> int:
    return batch * cdiv(m, schedule.tile[0]) * cdiv(n, schedule.tile[1])


def matrix_space(chip: Chip, sizes: Sequence[int], itemsize: int) -> list[Schedule]:
    """The tiles, cut down to the problem, that fit in shared memory."""
    m, n, k = sizes
    space = [
        each._replace(tile=(*each.tile[:2], _depth(max(16, each.tile[2] * 2 // itemsize), k, itemsize)))
        for each in _SPACES[chip.multiplier]
        if itemsize < 4 or each.tile[0] * each.tile[1] <= _FP32_TILE_LIMIT[chip.multiplier]
    ]
    return [
        each._replace(
            warps=min(each.warps, max(4, each.tile[0] * each.tile[1] // 2048)), mfma=min(each.mfma, *each.tile)
        )
        for each in fitting(space, (m, n))
        if sum(each.tile[:2]) * each.tile[2] * itemsize * each.buffers(chip) <= chip.shared_bytes
    ]


def matrix_schedules(
    chip: Chip, batch: int, sizes: Sequence[int], itemsize: int, without: tuple[int, ...] = ()
) -> list[Schedule]:
    """The largest tiles that still give most compute units work, in order of promise. `without` is an M x N."""
    space = matrix_space(chip, sizes, itemsize)
    busy = [each for each in space if 2 * count_tiles(each, batch, *sizes[:2]) >= chip.cus]
    tried = busy[:_MOST_TRIED] if len(busy) > 1 else space[-2:]
    costs = {each: _cost(chip, each, batch, *sizes[:2]) for each in tried if each.tile[:2] != without}
    close = sum(cost <= _CLOSE * min(costs.values()) for cost in costs.values())
    return most_promising(chip, sorted(costs, key=costs.__getitem__), close)


def _cost(chip: Chip, schedule: Schedule, batch: int, m: int, n: int) -> int:
    """A rough time: the rounds of tiles over the chip, times what one tile multiplies and loads in a step."""
    rows, columns = schedule.tile[:2]
    return cdiv(count_tiles(schedule, batch, m, n), chip.cus) * (rows * columns + _LOAD_COST * (rows + columns))


def _depth(depth: int, k: int, itemsize: int) -> int:
    """Halve a tile's K, down to the matrix instruction's, while over a fifth of the steps would be padding."""
    while depth > max(16, 32 // itemsize) and cdiv(k, depth) * depth > 1.25 * k:
        depth //= 2
    return depth
