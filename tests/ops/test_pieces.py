"""Pieces and families, on every op's awkward cases."""

import pytest
import torch

from amdtune.ops import OPS, Call, family_of
from amdtune.ops.cases import cases, in_channels_last, spec
from amdtune.tuning.reference import pieces_of
from amdtune.tuning.samples import random_args


@pytest.mark.parametrize("case", cases("float32", "float8_e4m3fn", "int8"), ids=str)
def test_the_pieces_make_up_the_reference(case):
    op = OPS[case.op]
    args = random_args(op, case.specs, torch.device("cpu"))
    whole = op.reference(*args)
    patchwork = torch.full_like(whole, torch.inf)
    pieces = list(pieces_of(op, args, range(7), 7))
    for piece in pieces:
        piece.of(patchwork).copy_(op.reference(*piece.args))
    torch.testing.assert_close(patchwork, whole, rtol=1e-5, atol=1e-5, equal_nan="relu" in case.specs)
    assert len(pieces) > 1 or case.op.startswith("conv_backward") or "one_query" in case.name or "decode" in case.name


def test_a_piece_may_see_nothing_but_padding():
    args = torch.randn(1, 2, 3), torch.randn(4, 2, 1), torch.randn(4), (1,), (5,), (1,), 1
    parts = [OPS["conv1d"].reference(*piece.args) for piece in pieces_of(OPS["conv1d"], args, range(13), 13)]
    torch.testing.assert_close(torch.cat(parts, -1).float(), torch.conv1d(*args))


def t(*shape, **layout):
    return spec("float16", *shape, **layout)


def conv(x, taps=3):
    return "conv2d", x, t(8, x.shape[1], taps, taps), None, (1, 1), (0, 0), (1, 1), 1


def attention(queries, keys, head=64, causal=False):
    cache = t(1, 4, keys, head)
    return "scaled_dot_product_attention", t(1, 4, queries, head), cache, cache, None, 0.0, causal, None, False


def upsampling(side, factor):
    return "interpolate", t(1, 8, side, side), (side * factor,) * 2, None, "nearest", None, None, False


@pytest.mark.parametrize(
    ("one", "other", "related"),
    [
        (conv(t(1, 4, 30, 40)), conv(t(2, 4, 33, 21)), True),
        (conv(t(1, 4, 30, 40)), conv(t(1, 5, 30, 40)), False),
        (conv(t(1, 4, 30, 40)), conv(in_channels_last(t(1, 4, 30, 40))), False),
        (conv(t(1, 4, 4, 4)), conv(t(1, 4, 3, 3)), False),  # a result of one pixel has no layout
        (("linear", t(2, 50, 8), t(6, 8), None), ("linear", t(333, 8), t(6, 8), None), True),
        (("linear", t(15, 8), t(6, 8), None), ("linear", t(16, 8), t(6, 8), None), False),
        (("linear", t(50, 8), t(6, 8), None), ("linear", t(50, 8), t(7, 8), None), False),
        (("matmul", t(4, 1, 32), t(4, 32, 105), None), ("matmul", t(4, 1, 32), t(4, 32, 106), None), True),
        (("matmul", t(4, 1, 105), t(4, 105, 32), None), ("matmul", t(4, 1, 106), t(4, 106, 32), None), True),
        (("matmul", t(4, 1, 32), t(4, 32, 50), None), ("matmul", t(4, 2, 32), t(4, 32, 50), None), False),
        (("silu", t(1, 8, 30, 40), False), ("silu", t(1, 8, 32, 44), False), True),
        (("gelu", t(1, 4, 3000), "none"), ("gelu", t(1, 4, 3100), "none"), True),
        (("silu_and_mul", t(40, 64)), ("silu_and_mul", t(40, 66)), False),
        (("group_norm", t(1, 8, 9, 9), 2, None, None, 1e-5), ("group_norm", t(2, 8, 7, 12), 2, None, None, 1e-5), True),
        (attention(1, 20), attention(1, 70), True),
        (attention(1, 20), attention(1, 20, head=32), False),
        (attention(40, 40, causal=True), attention(40, 50, causal=True), False),
        (upsampling(10, 2), upsampling(12, 2), True),
        (upsampling(10, 2), upsampling(10, 4), False),
    ],
)
def test_a_family_differs_only_in_free_sizes(one, other, related):
    (name, sizes), (other_name, other_sizes) = (family_of(Call(op, "cpu", tuple(args))) for op, *args in (one, other))
    assert (name == other_name) == related
    assert sizes != other_sizes or not related
