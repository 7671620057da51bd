"""Where a pixel or a tap lies in three dimensions. With fewer, the first ones have size 1."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from amdtune.kernels.triton.launch import free
from amdtune.kernels.views import as_3d


def free_3d(names: str, sizes: Sequence[int]) -> dict[str, Any]:
    return free(**dict(zip(names.split(), as_3d(sizes, 1), strict=True)))


@triton.jit
def digits(number, SIDES: tl.constexpr):
    return number // (SIDES[1] * SIDES[2]), number // SIDES[2] % SIDES[1], number % SIDES[2]


@triton.jit
def count_up(digit, carry, SIDE: tl.constexpr):
    """A digit of a counter after a carry of 0 or 1, and its own carry."""
    if SIDE > 1:
        digit += carry
        carry = (digit == SIDE).to(digit.dtype)
        digit = tl.where(digit == SIDE, 0, digit)
    return digit, carry


@triton.jit
def divide(number, size):
    """The quotient and the remainder. Without a sign, they take half the instructions."""
    if number.dtype == tl.int32:
        quotient = (number.to(tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)
    else:
        quotient = number // size
    return quotient, number - quotient * size


@triton.jit
def position(pixel, depth, height, width, DIMS: tl.constexpr):
    """Of a pixel that is counted through a whole batch: its image, and its place there."""
    image, w = divide(pixel, width)
    d, h = tl.zeros_like(pixel), tl.zeros_like(pixel)
    if DIMS > 1:
        image, h = divide(image, height)
    if DIMS > 2:
        image, d = divide(image, depth)
    return image, d, h, w
