"""The awkward calls on which every candidate must be right: ragged sizes, views, offsets and odd options."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from amdtune.kernels.views import channels_last
from amdtune.ops import OPS, Args, TensorSpec
from amdtune.ops.spec import DTYPES


class Case(NamedTuple):
    op: str
    name: str
    specs: Args

    def __str__(self) -> str:
        return f"{self.op}-{self.name}-{self.specs[0].dtype}"


def spec(dtype: str, *shape: int, order: Sequence[int] | None = None, gap: int = 0, skip: int = 0) -> TensorSpec:
    """A tensor with its dimensions stored in `order`, `gap` unused elements after each innermost run, and its
    first element `skip` elements past an aligned address."""
    strides, extent = [0] * len(shape), 1
    for place, dim in enumerate(reversed(order or range(len(shape)))):
        strides[dim] = extent
        extent = extent * shape[dim] + (0 if place else gap)
    return TensorSpec(shape, tuple(strides), dtype, skip * DTYPES[dtype].itemsize)


def cases(dtype: str) -> list[Case]:
    families = _products, _convolutions, _gradients, _attentions, _norms, _pointwise
    return [Case(op, name, tuple(specs)) for family in families for op, name, *specs in family(dtype)]


def fp8_cases(dtype: str) -> list[Case]:
    a, b, bias = spec(dtype, 48, 160), spec(dtype, 160, 80, order=(1, 0)), spec("bfloat16", 80)
    one, rows, columns = spec("float32"), spec("float32", 48, 1), spec("float32", 1, 80)
    return [
        Case("scaled_mm", "per_tensor", (a, b, one, one, bias, None, "torch.bfloat16", False)),
        Case("scaled_mm", "per_row", (a, b, rows, columns, None, None, "torch.bfloat16", True)),
    ]


def _products(t: str) -> Iterator[tuple[Any, ...]]:
    yield "linear", "aligned", spec(t, 2, 64, 128), spec(t, 192, 128), spec(t, 192)
    yield "linear", "ragged", spec(t, 67, 75), spec(t, 45, 75), spec(t, 45)
    yield "linear", "views", spec(t, 33, 64, gap=8, skip=1), spec(t, 40, 64, gap=3), None
    yield "linear", "one_row", spec(t, 1, 1, 1096), spec(t, 72, 1096), spec(t, 72)
    yield "linear", "skinny", spec(t, 4, 1024), spec(t, 64, 1024), None
    yield "linear", "unflattenable", spec(t, 3, 17, 32, order=(1, 0, 2)), spec(t, 48, 32), spec(t, 48)
    yield "matmul", "plain", spec(t, 80, 96), spec(t, 96, 112), None
    yield "matmul", "addend", spec(t, 48, 40, order=(1, 0)), spec(t, 40, 24), spec(t, 48, 24)
    yield "matmul", "batched", spec(t, 3, 37, 32), spec(t, 3, 32, 50, order=(0, 2, 1)), spec(t, 3, 1, 50)
    yield "matmul", "broadcast", spec(t, 2, 3, 20, 24, order=(0, 2, 1, 3)), spec(t, 1, 3, 24, 31), None


def _convolutions(t: str) -> Iterator[tuple[Any, ...]]:
    def conv(name: str, x: TensorSpec, weight: TensorSpec, *, bias: bool = True, **options: Any) -> tuple[Any, ...]:
        dims = x.ndim - 2
        geometry = (options.get(key, (n,) * dims) for key, n in [("stride", 1), ("padding", 0), ("dilation", 1)])
        biases = spec(t, weight.shape[0]) if bias else None
        return f"conv{dims}d", name, x, weight, biases, *geometry, x.shape[1] // weight.shape[1]

    image, filters, video = spec(t, 2, 32, 12, 16), spec(t, 48, 32, 3, 3), spec(t, 1, 16, 4, 7, 9)
    yield conv("same", image, filters, padding=(1, 1))
    yield conv("channels_last", channels_last(image), channels_last(filters), padding=(1, 1), bias=False)
    yield conv("mixed_layouts", channels_last(image), filters, padding=(1, 0))
    yield conv("odd", spec(t, 2, 5, 19, 17), spec(t, 7, 5, 3, 4), stride=(2, 1), padding=(2, 1), dilation=(1, 2))
    yield conv("grouped_view", spec(t, 1, 24, 9, 11, gap=5, skip=1), spec(t, 36, 8, 3, 3), padding=(1, 1))
    yield conv("pointwise", image, spec(t, 16, 32, 1, 1))
    yield conv("patches", spec(t, 2, 3, 32, 32), spec(t, 24, 3, 4, 4), stride=(4, 4))
    yield conv("depthwise", spec(t, 2, 12, 17, 15), spec(t, 24, 1, 7, 7), padding=(3, 3))
    yield conv("depthwise_last", channels_last(image), spec(t, 32, 1, 3, 3), stride=(2, 2), padding=(1, 1))
    yield conv("strided", spec(t, 2, 16, 101), spec(t, 20, 16, 5), stride=(2,), padding=(2,))
    yield conv("long_depthwise", spec(t, 2, 6, 200), spec(t, 6, 1, 65), padding=(64,), bias=False)
    yield conv("causal", video, spec(t, 16, 16, 3, 3, 3), padding=(0, 1, 1))
    yield conv(
        "odd_last",
        channels_last(video),
        spec(t, 10, 8, 2, 3, 1),
        stride=(2, 1, 2),
        padding=(1, 1, 0),
        dilation=(2, 1, 1),
    )


def _gradients(t: str) -> Iterator[tuple[Any, ...]]:
    for op, name, *specs in _convolutions(t):
        if name in ("same", "odd", "grouped_view", "strided", "causal"):
            grad = spec(t, *OPS[op].result_shape(*specs))
            yield "conv_backward_input", name, grad, *specs[:2], *specs[3:]
            yield "conv_backward_weight", name, grad, *specs[:2], *specs[3:]


def _attentions(t: str) -> Iterator[tuple[Any, ...]]:
    def attention(name: str, queries: int, keys: int, head: int, **options: Any) -> tuple[Any, ...]:
        order, kv_heads = options.get("order"), options.get("kv_heads", 4)
        query = spec(t, options.get("batch", 1), 4, queries, head, order=order)
        key = spec(t, options.get("batch", 1), kv_heads, keys, head, order=order)
        value = key.resized((*key.shape[:3], options.get("value_head", head)))
        flags = options.get("causal", False), options.get("scale"), kv_heads != 4
        return "scaled_dot_product_attention", name, query, key, value, options.get("mask"), 0.0, *flags

    yield attention("transposed", 128, 128, 64, order=(0, 2, 1, 3))
    yield attention("causal_grouped", 150, 150, 32, causal=True, kv_heads=2)
    yield attention("causal_not_square", 9, 70, 64, causal=True)
    yield attention("causal_one_query", 1, 33, 64, causal=True)
    yield attention("cross", 50, 77, 40, scale=0.3, batch=2, value_head=24)
    yield attention("bool_mask", 35, 83, 64, mask=spec("bool", 2, 1, 35, 83), batch=2)
    yield attention("additive_mask", 40, 144, 128, mask=spec(t, 40, 144))
    yield attention("decode", 1, 523, 64, kv_heads=1, order=(0, 2, 1, 3))
    yield attention("masked_decode", 1, 300, 128, kv_heads=2, mask=spec("bool", 1, 1, 1, 300))
    yield attention("wide_head", 70, 70, 512, kv_heads=1)


def _norms(t: str) -> Iterator[tuple[Any, ...]]:
    image, parameter = spec(t, 2, 24, 40, 36), spec(t, 24)
    yield "group_norm", "image", image, 4, parameter, parameter, 1e-6
    yield "group_norm", "channels_last", channels_last(image), 8, parameter, parameter, 1e-5
    yield "group_norm", "long_groups", spec(t, 1, 2, 3, 77, 91, skip=1), 2, spec(t, 2), None, 1e-5
    yield "group_norm", "no_parameters", spec(t, 3, 10, 7), 5, None, None, 1e-3
    yield "batch_norm", "image", image, parameter, parameter, parameter, parameter, False, 0.0, 1e-3
    yield "batch_norm", "channels_last", channels_last(image), parameter, parameter, None, None, False, 0.0, 1e-5
    for name, x, shape in [
        ("aligned", spec(t, 2, 9, 768), (768,)),
        ("ragged_view", spec(t, 37, 75, gap=2, skip=1), (75,)),
        ("two_dims", spec(t, 5, 6, 8), (6, 8)),
        ("wide", spec(t, 2, 20000), (20000,)),
    ]:
        weight = None if name == "two_dims" else spec(t, *shape)
        yield "layer_norm", name, x, shape, weight, weight, 1e-5
        yield "rms_norm", name, x, shape, weight, None if name == "aligned" else 1e-6


def _pointwise(t: str) -> Iterator[tuple[Any, ...]]:
    image, video = spec(t, 2, 40, 9, 13), spec(t, 1, 6, 3, 10, 11, gap=1)
    yield "gelu", "exact", spec(t, 33, 131, skip=1), "none"
    yield "gelu", "tanh", spec(t, 8, 1024), "tanh"
    yield "silu", "channels_last", channels_last(image), False
    for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        yield op, "few_tokens", spec(t, 2, 2 * 5120)
        yield op, "odd_view", spec(t, 3, 7, 2 * 301, gap=1, skip=1)
        yield op, "narrow", spec(t, 40, 2 * 3)
    yield "pad", "replicate", video, (1, 2, 1, 0, 2, 0), "replicate", None
    yield "pad", "replicate_last", channels_last(image), (1, 1, 3, 1), "replicate", None
    yield "pad", "constant", channels_last(video), (1, 1, 0, 2), "constant", 1.5
    yield "interpolate", "video", video, (3, 20, 44), None, "nearest", None, None, False
    yield "interpolate", "channels_last", channels_last(image), (18, 26), None, "nearest", None, None, False
