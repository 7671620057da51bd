"""Calls that reach each path of the HIP kernels. A case is small, but for the dimension that it is about."""

from unittest import mock

import torch

from amdtune.backends import hip
from amdtune.kernels.chip import amd_chip
from amdtune.kernels.hip import runtime
from amdtune.ops import OPS
from amdtune.ops.cases import Case, cases, in_channels_last, spec
from amdtune.tuning.samples import empty_args

DTYPES = "bfloat16", "float16", "float32"


def conv(name, x, weight, bias=True, **options):
    dims = x.ndim - 2
    geometry = (options.get(key, (n,) * dims) for key, n in [("stride", 1), ("padding", 0), ("dilation", 1)])
    return Case(f"conv{dims}d", name, (x, weight, spec(x.dtype, weight.shape[0]) if bias else None, *geometry, 1))


def several_tiles(t):
    """Of pixels and of filters, the last of each ragged. One tile holds the end of an image and the next's start."""
    return conv("several_tiles", spec(t, 2, 40, 9, 8), spec(t, 136, 40, 1, 3), padding=(0, 1))


def convolutions(t):
    video, cube = spec(t, 2, 64, 3, 4, 5), spec(t, 40, 64, 2, 2, 3)
    yield conv("first_layer", spec(t, 1, 3, 11, 13), spec(t, 35, 3, 3, 3), padding=(1, 1), stride=(2, 1))
    yield conv("last_layer", spec(t, 1, 33, 12, 12), spec(t, 3, 33, 3, 3), padding=(1, 1))
    yield conv("one_step", spec(t, 3, 8, 1, 1), spec(t, 24, 8, 1, 1), bias=False)
    yield conv("in_place", in_channels_last(video), in_channels_last(cube), padding=(1, 0, 1), dilation=(2, 1, 1))
    yield conv("pitched", spec(t, 1, 32, 5, 6, order=(0, 2, 3, 1), gap=8), spec(t, 8, 32, 3, 1), stride=(1, 2))
    yield conv("unaligned", spec(t, 1, 32, 5, 6, order=(0, 2, 3, 1), skip=1), spec(t, 8, 32, 2, 2, gap=1))
    yield conv("only_padding", spec(t, 1, 4, 2, 2), spec(t, 4, 4, 1, 2), padding=(3, 2), stride=(1, 3))
    yield conv("longest_filter", spec(t, 2, 2, 9), spec(t, 5, 2, 30), padding=(29,), dilation=(2,))


def norms(t):
    for name, x, groups in [
        ("several_shares", spec(t, 2, 24, 37, 41), 4),
        ("several_tiles", spec(t, 1, 328, 3, 2, 5), 41),
        ("odd_channels", spec(t, 2, 15, 7), 3),
    ]:
        yield Case("group_norm", name, (in_channels_last(x), groups, *[spec(t, x.shape[1])] * 2, 1e-5))
    yield Case("group_norm", "unaligned", (spec(t, 1, 8, 5, 5, order=(0, 2, 3, 1), skip=1), 8, None, None, 1e-3))


def resamplings(t):
    for name, x in [("planar", spec(t, 2, 19, 2, 3, 7)), ("last", in_channels_last(spec(t, 2, 136, 2, 3, 7)))]:
        yield Case("pad", f"causal_{name}", (x, (1, 1, 1, 1, 2, 0), "replicate", None))
        yield Case("pad", f"zeros_{name}", (x, (0, 1, 0, 1), "constant", None))
        yield Case("interpolate", name, (x, (4, 24, 7), None, "nearest", None, None, False))


def attention(name, query, key, value=None, mask=None, scale=None):
    grouped = query.shape[-3:-2] != key.shape[-3:-2]
    return Case("scaled_dot_product_attention", name, (query, key, value or key, mask, 0.0, False, scale, grouped))


def attentions(t):
    """A chip of two compute units takes 128 queries at a time, and a GPU some thousands."""
    rows, planes = spec(t, 1, 1, 131, 288), spec(t, 2, 1, 9, 260, order=(0, 1, 3, 2))
    yield attention("ragged_chunks", rows, spec(t, 1, 1, 37, 288), spec(t, 1, 1, 37, 136), spec(t, 131, 37))
    yield attention("planes", planes, planes, mask=spec("bool", 2, 1, 1, 9), scale=-0.1)
    heads = spec(t, 2, 32, 288, order=(0, 2, 1))
    yield attention("grouped", spec(t, 4, 3, 288, order=(1, 0, 2), gap=4), heads, heads.resized((2, 32, 8)))


def own_cases(t):
    return [*convolutions(t), *norms(t), *resamplings(t), *(attentions(t) if t != "float32" else ())]


def all_cases(t):
    return [several_tiles(t), *own_cases(t), *(case for case in cases(t) if case.op in hip.OFFERS)]


def results_of(case):
    """For an image, both layouts: which is wanted depends on stock and on the policy."""
    planar = spec(case.specs[0].dtype, *OPS[case.op].result_shape(*case.specs))
    is_image = case.op.startswith(("conv", "group_norm", "pad", "interpolate"))
    return [planar, in_channels_last(planar)] if is_image else [planar]


def programs_of(arch, calls):
    """All that their races would compile."""
    with mock.patch.object(runtime, "Launch") as launch:
        for case in calls:
            args = empty_args(case.specs, torch.device("meta"))
            for candidate in hip.candidates_on(amd_chip(torch.device("cpu"), arch, 48), case.op, args, ""):
                for result in [] if candidate.refusal(args) else results_of(case):
                    candidate.build(result, *args)
    return {call.args[2] for call in launch.call_args_list}
