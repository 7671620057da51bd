"""Our kernels, each candidate alone, in device time: launches are replayed from a graph, over rotating inputs."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from amdtune import _private
from amdtune.backends import offers
from amdtune.kernels.chip import Chip
from amdtune.kernels.views import channels_last
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.cases import spec
from amdtune.ops.in_place import OnCopies
from amdtune.tuning.conform import conformed
from amdtune.tuning.samples import random_args

pytestmark = pytest.mark.gpu
T = "bfloat16"
COLD_BYTES = 2**29


class Replayed:
    """A function over several sets of arguments, as one graph."""

    def __init__(self, function, argument_sets):
        self.calls = len(argument_sets)
        function(*argument_sets[0])
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin()
            for args in argument_sets:
                function(*args)
            self.graph.capture_end()

    def __call__(self, times=4):
        for _ in range(times):
            self.graph.replay()

    def seconds(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self(1)
        start.record()
        self(2)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 2e3 / self.calls


def argument_sets(op, specs, device):
    size = sum(arg.nbytes for arg in specs if isinstance(arg, TensorSpec))
    first = random_args(OPS[op], specs, device)
    copies = min(256, max(3, COLD_BYTES // size))
    return [first, *([arg.clone() if torch.is_tensor(arg) else arg for arg in first] for _ in range(copies))]


def fastest(backend, op, sets, result=None):
    """The name and graph of the backend's best candidate, other than those that call stock's library."""
    args = sets[0]
    result = result or TensorSpec.of(OPS[op].stock(*args))
    raced = [c for c in offers(backend, op, args)[0] if c.raced]
    candidates = [c for c in raced if not c.name.startswith("library") and not c.refusal(args)]
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(lambda candidate: candidate.build(result, *args), candidates))
    kernels = [each.kernel if isinstance(each, OnCopies) else each for each in kernels]
    graphs = {c.name: Replayed(conformed(kernel, result), sets) for c, kernel in zip(candidates, kernels, strict=True)}
    seconds = {name: graph.seconds() for name, graph in graphs.items()}
    print(op, args[0].shape, {name: round(each * 1e6, 1) for name, each in seconds.items()})
    best = min(seconds, key=seconds.get)
    return f"{backend}/{best}", graphs[best]


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield
    torch.cuda.empty_cache()


def image_cases():
    planar, vector = spec(T, 8, 128, 256, 256), spec(T, 128)
    for name, x in [("", planar), (" channels-last", channels_last(planar))]:
        for op, options in [
            ("instance_norm", (vector, vector, 1e-5)),
            ("batch_norm_training", (*[vector] * 4, 0.1, 1e-5)),
        ]:
            yield f"{op} {list(x.shape)}{name}", "triton", (x, *options), 3 * x.nbytes
    yield f"silu_ {list(planar.shape)}", "triton", (planar,), 2 * planar.nbytes
    tokens, vector = spec(T, 32, 4096, 320, order=(0, 2, 1)), spec(T, 320)
    yield (
        f"layer_norm {list(tokens.shape)} permuted",
        "triton",
        (tokens, (320,), vector, vector, 1e-5),
        2 * tokens.nbytes,
    )


def streaming_cases():
    """Each with the bytes that it must move."""
    yield from image_cases()
    for shape in [(1, 128, 1024, 1024), (1, 128, 17, 256, 256)]:
        x, parameter = spec(T, *shape), spec(T, 128)
        for name, backend, layout in [
            ("", "triton", x),
            (" channels-last", "triton", channels_last(x)),
            ("", "hip", x),
        ]:
            yield f"group_norm {list(shape)}{name}", backend, (layout, 32, parameter, parameter, 1e-6), 3 * x.nbytes
    for name, x in [("", image := spec(T, 1, 128, 1024, 1024)), (" channels-last", channels_last(image))]:
        specs = x, x, *[spec(T, 1, 32)] * 2, parameter, True, 32
        yield f"group_norm_backward {list(x.shape)}{name}", "triton", specs, 5 * x.nbytes
    for name, x in [("", image := spec(T, 64, 256, 56, 56)), (" channels-last", channels_last(image))]:
        specs = x, x, *[spec("float32", 256)] * 3, True, "native"
        yield f"batch_norm_backward {list(x.shape)}{name}", "triton", specs, 5 * x.nbytes
    x, sums = spec(T, 16384, 4096), spec("float32", 16384, 1)
    for op, mean in [("layer_norm_backward", sums), ("rms_norm_backward", None)]:
        yield f"{op} {list(x.shape)}", "triton", (x, x, mean, sums, spec(T, 4096), True, (4096,)), 3 * x.nbytes
    for name, layout in [("", lambda x: x), (" channels-last", channels_last)]:
        for op, shape, others, moved in [
            ("group_norm_silu", (1, 128, 1024, 1024), (32, spec(T, 128), spec(T, 128), 1e-6), 3),
            ("channel_rms_norm_silu", (1, 96, 4, 480, 832), (spec(T, 96), None, 1e-12), 2),
            ("normalize", (1, 192, 4, 240, 416), (1, 1e-12), 2),
            ("interpolate", (1, 256, 500, 500), ((1000, 1000), None, "nearest", None, None, False), 5),
            ("upsample_bilinear", (1, 256, 256, 256), ((512, 512), False, None, None), 5),
            ("reflection_pad", (1, 256, 512, 512), ((1, 1, 1, 1),), 2),
            ("conv2d", (32, 256, 64, 64), (spec(T, 256, 1, 3, 3), spec(T, 256), *[(1, 1)] * 3, 256), 2),
        ]:
            x, kind = layout(spec(T, *shape)), " depthwise" * (op == "conv2d")
            yield f"{op}{kind} {list(shape)}{name}", "triton", (x, *others), moved * x.nbytes
    rows, parameter, gates = spec(T, 8192, 4096), spec(T, 4096), spec(T, 8192, 2 * 14336)
    yield "layer_norm [8192, 4096]", "triton", (rows, (4096,), parameter, parameter, 1e-5), 2 * rows.nbytes
    for backend in ("triton", "hip"):
        yield "rms_norm [8192, 4096]", backend, (rows, (4096,), parameter, 1e-5), 2 * rows.nbytes
        for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
            yield f"{op} [8192, 28672]", backend, (gates,), 1.5 * gates.nbytes
    weight = spec(T, 14336, 4096)
    for count in (1, 4, 16):
        yield f"linear {count} x [14336, 4096]", "triton", (spec(T, count, 4096), weight, None), weight.nbytes
    video = spec(T, 1, 128, 17, 256, 256)
    for name, x in [("", video), (" channels-last", channels_last(video))]:
        yield f"pad {list(video.shape)}{name}", "triton", (x, (1, 1, 1, 1, 2, 0), "replicate", None), 2.135 * x.nbytes


@pytest.mark.parametrize("case", list(streaming_cases()), ids=lambda case: f"{case[1]} {case[0]}")
def test_bandwidth(case, device, versus, figures):
    name, backend, specs, moved = case
    op, x = name.split()[0], specs[0]
    result = (TensorSpec.contiguous(x.shape, T) if "permuted" in name else x).resized(OPS[op].result_shape(*specs))
    winner, graph = fastest(backend, op, argument_sets(op, specs, device), result)
    source, target = torch.randn(2, COLD_BYTES // 4, device=device)

    def sixteen_copies():  # not from a graph, where a copy runs on a slower engine
        for _ in range(16):
            target.copy_(source)

    ours, copying = versus(graph, sixteen_copies, rounds=7)
    ours, copy_rate = ours / 4 / graph.calls, 2 * COLD_BYTES / (copying / 16)
    columns = {"candidate": winner, "us": round(ours * 1e6), "copy_TB_s": copy_rate / 1e12}
    figures("share of copy bandwidth", f"{name} ({backend})", **columns, share=moved / ours / copy_rate)


@pytest.mark.parametrize("tokens", [8, 16, 32, 64, 4096])
def test_gated_rows_split(tokens, device, versus, figures, monkeypatch):
    sets = argument_sets("silu_and_mul", (spec(T, tokens, 2 * 14336),), device)
    winner, split = fastest("triton", "silu_and_mul", sets)
    monkeypatch.setattr(Chip, "split", lambda self, rows, width, granule: (1, width))
    ours, whole_rows = versus(split, fastest("triton", "silu_and_mul", sets)[1])
    row = f"silu_and_mul {tokens} x 14336"
    columns = {"candidate": winner, "us": ours / 4 / split.calls * 1e6, "baseline": "one program a row"}
    figures("speed over a baseline", row, **columns, ratio=whole_rows / ours)


def flash(query, key, value, mask, dropout_p, causal, *_):
    return _private.flash_attention(query, key, value, dropout_p, causal)


def odd_convolutions():
    """Those of upscalers, of a network's ends and of vocoders, and the fused ones against their ops in turn."""

    def conv(shape, filters, side=3, stride=1, groups=1, dtype=T):
        dims, x = len(shape) - 2, channels_last(spec(dtype, *shape))
        weight = channels_last(spec(dtype, filters, shape[1] // groups, *[side] * dims))
        return x, weight, spec(dtype, filters), (stride,) * dims, (side // 2,) * dims, (1,) * dims, groups

    image, video = conv((1, 128, 1024, 1024), 128), conv((1, 128, 17, 256, 256), 128)
    causal = *video[:4], (2, 1, 1), *video[5:], (0, 1, 1), "replicate", (1, 1, 1)
    sound = spec(T, 8, 256, 2048), spec(T, 256, 128, 16), spec(T, 128), (8,), (4,), (0,), 1, (1,)
    widening, widened = conv((64, 256, 14, 14), 1024, side=1), channels_last(spec(T, 64, 1024, 14, 14))
    doubled = spec(T, 4, 256, 128, 128), spec(T, 256, 128, 4, 4), spec(T, 128), (2, 2), (1, 1), (0, 0), 1, (1, 1)
    for name, specs in {
        "conv2d 3 to 128 channels": conv((1, 3, 1024, 1024), 128),
        "conv2d 128 to 3 channels": conv((1, 128, 1024, 1024), 3),
        "conv2d 160 to 32 channels": conv((1, 160, 512, 512), 32),
        "conv2d 7 x 7 stem": conv((64, 3, 224, 224), 64, side=7, stride=2),
        "conv2d 7 x 7 depthwise": conv((32, 256, 64, 64), 256, side=7, groups=256),
        "conv2d fp32": conv((1, 64, 512, 512), 64, dtype="float32"),
        "conv_transpose1d by 8": sound,
        "conv_transpose2d by 2": doubled,
        "conv_batch_norm 1 x 1 with a residual": (*widening, *[spec(T, 1024)] * 4, 1e-5, "relu", widened),
        "fused_conv residual": (*image, (1, 1), "zeros", (1, 1), image[0]),
        "fused_conv upsampled": (*conv((1, 256, 512, 512), 256), (1, 1), "zeros", (2, 2), None),
        "fused_conv causal with a residual": (*causal, video[0]),
    }.items():
        yield name, specs, "stock", OPS[name.split()[0]].stock


def odd_products():
    def columns(dtype, *shape):
        return spec(dtype, *shape, order=(1, 0))

    scores = spec(T, 16, 4096, 64), spec(T, 16, 64, 4096, order=(0, 2, 1)), None, 0.0, 0.125
    fp8 = spec("float8_e4m3fn", 4096, 4096), columns("float8_e4m3fn", 4096, 4096)
    scales = columns("float32", 4096, 32), columns("float32", 32, 32)
    query, key = (spec(T, 1, 32, length, 128) for length in (512, 4096))
    for name, specs in {
        "addmm 16 x 4096 x 4096 scores": scores,
        "linear_activation 768 to 3072, GELU": (spec(T, 8192, 768), spec(T, 3072, 768), spec(T, 3072), "gelu"),
        "int_mm 4096^3 row-major": (spec("int8", 4096, 4096),) * 2,
        "block_scaled_mm 4096^3": (*fp8, *scales, None, "torch.bfloat16"),
        "attention_lower_right 512 of 4096 tokens": (query, key, key, None, 0.0, True, None, False),
    }.items():
        yield name, specs, "stock", OPS[name.split()[0]].stock


def matrix_cases():
    square = spec(T, 4096, 4096)
    yield "linear 4096^3", (square, square, None), "stock", F.linear
    for channels, *size in [
        (512, 256, 256),
        (256, 512, 512),
        (128, 1024, 1024),
        (128, 19, 258, 258),
        (512, 11, 66, 66),
        (96, 6, 482, 834),
    ]:
        dims, x = len(size), spec(T, 1, channels, *size)
        op, weight = f"conv{dims}d", spec(T, channels, channels, *[3] * dims)
        geometry = (1,) * dims, (int(dims == 2),) * dims, (1,) * dims, 1
        last = channels_last(x), channels_last(weight), None, *geometry
        yield f"{op} {list(x.shape)} channels-last", last, "stock", OPS[op].stock
        yield f"{op} {list(x.shape)} with bias", (x, weight, spec(T, channels), *geometry), "stock", OPS[op].stock
    yield from odd_convolutions()
    yield from odd_products()
    attention = OPS["scaled_dot_product_attention"]
    for heads, size, causal in [(16, 40, False), (32, 64, False), (32, 64, True), (24, 128, False), (24, 128, True)]:
        specs = *[spec(T, 1, heads, 4096, size)] * 3, None, 0.0, causal, None, False
        yield f"{attention.name} {heads} x 4096 x {size}{' causal' * causal}", specs, "flash", flash
    for tokens in (4096, 16384):
        specs = *[spec(T, 1, 1, tokens, 512)] * 3, None, 0.0, False, None, False
        yield f"{attention.name} 1 x {tokens} x 512", specs, "stock", attention.stock


@pytest.mark.parametrize("case", list(matrix_cases()), ids=lambda case: case[0])
def test_matrix_kernels(case, device, versus, figures):
    name, specs, baseline_name, baseline = case
    op = name.split()[0]
    sets = argument_sets(op, specs, device)[:4]
    winner, graph = fastest("torch" if op == "int_mm" else "triton", op, sets)
    ours, theirs = versus(graph, Replayed(baseline, sets), rounds=5)
    row = name.replace("scaled_dot_product_", "")
    columns = {"candidate": winner, "us": math.ceil(ours / 4 / graph.calls * 1e6), "baseline": baseline_name}
    figures("speed over a baseline", row, **columns, ratio=theirs / ours)


@pytest.mark.parametrize(("rows", "outer", "inner"), [(8192, 8192, 2048), (128, 3072, 768), (64, 512, 8192)])
def test_blas_solutions(rows, outer, inner, device, versus, figures):
    """The best of hipBLASLt's solutions, or of cuBLASLt's, against the library's own pick."""
    sets = argument_sets("linear", (spec(T, rows, inner), spec(T, outer, inner), None), device)[:16]
    winner, graph = fastest("hipblaslt", "linear", sets)
    ours, theirs = versus(graph, Replayed(F.linear, sets), rounds=7)
    columns = {"candidate": winner, "us": ours / 4 / graph.calls * 1e6, "baseline": "stock"}
    figures("speed over a baseline", f"linear {rows} x [{outer}, {inner}]", **columns, ratio=theirs / ours)
