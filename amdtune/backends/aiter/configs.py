"""Schedules for aiter's Triton kernels, on the chips for which it ships none."""

from collections.abc import Collection
from typing import Any, NamedTuple

from amdtune.kernels.chip import Chip

FEW_ROWS = 32  # an edge between buckets, so that a bucket has one set of tiles


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # unused in attention
    warps: int

    def __str__(self) -> str:
        return "x".join(str(size) for size in self[:3] if size)


def gemm_tiles(chip: Chip, rows: int) -> list[Tile]:
    if rows <= FEW_ROWS:
        return [Tile(16, 64, 64, 4), Tile(32, 32, 64, 4)]
    # RDNA's waves are half as wide, so a large tile needs twice as many to stay in registers.
    return [Tile(64, 64, 64, 4), Tile(128, 128, 32, 4 if chip.family == "cdna" else 8)]


def gemm_config(tile: Tile, inner: int, kernel_parameters: Collection[str]) -> dict[str, Any]:
    """Triton rejects a key that the kernel does not have, and split-K came to each kernel in another release."""
    sizes = {"BLOCK_SIZE_M": tile.rows, "BLOCK_SIZE_N": tile.columns, "BLOCK_SIZE_K": tile.depth, "GROUP_SIZE_M": 4}
    unsplit = {"NUM_KSPLIT": 1, "SPLITK_BLOCK_SIZE": inner, "cache_modifier": None}
    known = {key: value for key, value in unsplit.items() if key in kernel_parameters}
    return {**sizes, **known, "num_warps": tile.warps, "num_stages": 2, "waves_per_eu": 0}


def attention_tiles(chip: Chip, head: int) -> list[Tile]:
    if chip.family == "rdna":  # with a wider head, even the smallest tile spills registers
        return [Tile(64, 16, 0, 4), Tile(128, 32, 0, 8)] if head <= 128 else []
    return [Tile(64, 32, 0, 4), Tile(128, 64, 0, 4)] if head <= 128 else [Tile(32, 16, 0, 4)]


def attention_config(tile: Tile) -> dict[str, Any]:
    blocks = {"BLOCK_M": tile.rows, "BLOCK_N": tile.columns, "PRELOAD_V": False}
    return {**blocks, "num_warps": tile.warps, "num_stages": 1, "waves_per_eu": 1}


SAGE_ON_RDNA = attention_config(Tile(128, 32, 0, 8))  # aiter's default is its schedule for gfx942
SAGE_ON_RDNA["PRE_LOAD_V"] = SAGE_ON_RDNA.pop("PRELOAD_V")


def grouped_config(chip: Chip, tile: Tile) -> dict[str, Any]:
    sizes = {"BLOCK_SIZE_M": tile.rows, "BLOCK_SIZE_N": tile.columns, "BLOCK_SIZE_K": tile.depth}
    return {**sizes, "GROUP_SIZE": 1, "GRID_DIM": chip.cus, "num_warps": tile.warps, "num_stages": 1}
