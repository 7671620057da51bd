"""A call at a new size finds the schedules and the binaries of the first size."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from amdtune.kernels.views import channels_last, is_contiguous
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.cases import spec
from tests.kernels.triton.absent_gpu import absent_chip

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces Triton's driver")

T = "float16"
ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(params=["sm_90", "gfx942", "gfx1100"])
def chip(request, monkeypatch):
    return absent_chip(request.param, monkeypatch)


@pytest.fixture
def compiles(monkeypatch):
    """Each binary that Triton sets out to compile, by its own key. The hook's answer spares the work."""
    asked = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda key, fn, **_: not asked.append((fn.name, key)))
    return asked


def offered(chip, op, specs):
    from amdtune.backends.triton import offers

    return {candidate.name: candidate for candidate in offers.candidates(op, specs, chip)}


def raced(chip, op, specs):
    return [name for name, each in offered(chip, op, specs).items() if each.raced and not each.refusal(specs)]


def build(chip, op, specs, names):
    result, x = TensorSpec.contiguous(OPS[op].result_shape(*specs), T), specs[0]
    if op != ATTENTION and x.ndim > 3 and not is_contiguous(x):
        result = channels_last(result)
    candidates = offered(chip, op, specs)
    for name in names:
        assert candidates[name].refusal(specs) is None
        candidates[name].build(result, *specs)


def image_calls(layout, batch, height, width):
    """Those of a VAE and a UNet, on a latent of this size."""
    pixels = height * width

    def image(channels, *frames, scale=1):
        return layout(spec(T, batch, channels, *frames, height * scale, width * scale))

    def conv(x, filters, side, stride=1, groups=1):
        dims = x.ndim - 2
        weight = spec(T, filters, x.shape[1] // groups, *[side] * dims)
        return f"conv{dims}d", (x, weight, spec(T, filters), (stride,) * dims, (side // 2,) * dims, (1,) * dims, groups)

    def attention(heads, head, keys, mask=None):
        query, key = (spec(T, batch, heads, n, head, order=(0, 2, 1, 3)) for n in (pixels, keys))
        return ATTENTION, (query, key, key, mask, 0.0, False, None, False)

    yield conv(image(4), 512, 3)
    yield conv(image(320), 320, 3, stride=2)
    yield conv(image(512), 256, 1)
    yield conv(image(128, scale=8), 3, 3)
    yield conv(image(96, batch + 2), 96, 3)
    yield conv(image(256), 256, 7, groups=256)
    for factor in (1, 2):
        yield "fused_conv", (*conv(image(128), 128, 3)[1], (1, 1), "replicate", (factor,) * 2, image(128, scale=factor))
    yield "channel_rms_norm_silu", (image(96, batch + 2), spec(T, 96), None, 1e-12)
    for channels in (128, 320):
        vector = spec(T, channels)
        yield "group_norm", (image(channels), 32, vector, vector, 1e-6)
        yield "batch_norm", (image(channels), vector, vector, vector, vector, False, 0.1, 1e-5)
    x, groups, sums = image(320), spec(T, batch, 32), spec("float32", batch, pixels, 1)
    yield "group_norm_backward", (x, x, groups, groups, vector, True, 32)
    yield "batch_norm_backward", (x, x, vector, vector, vector, True, "native")
    yield "layer_norm_backward", (*[spec(T, batch, pixels, 320)] * 2, sums, sums, vector, True, (320,))
    yield "silu", (image(12), False)
    yield "pad", (image(128, batch + 2), (1, 1, 1, 1, 2, 0), "replicate", None)
    yield "pad", (image(12), (0, 1, 0, 1), "constant", None)
    yield "interpolate", (image(512), (2 * height, 2 * width), None, "nearest", None, None, False)
    yield "upsample_bilinear", (image(64), (height // 2 * 4, width // 2 * 4), False, None, None)
    for tokens in (spec(T, batch, pixels, 640), spec(T, batch, pixels, 640, order=(0, 2, 1))):
        yield "linear", (tokens, spec(T, 640, 640), spec(T, 640))
    yield "linear", (spec(T, batch, height, 2048), spec(T, 640, 2048), None)
    yield "layer_norm", (spec(T, batch, pixels, 640), (640,), spec(T, 640), spec(T, 640), 1e-5)
    yield "gelu_and_mul", (spec(T, batch, pixels, 5120),)
    yield attention(10, 64, pixels)
    yield attention(8, 40, 77)
    yield attention(1, 512, pixels, spec(T, batch, 1, pixels, pixels))


@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("first", [(1, 64, 64), (2, 45, 67)], ids=str)
def test_a_new_image_size_compiles_nothing(chip, compiles, layout, first):
    names = []
    for op, specs in image_calls(layout, *first):
        names.append(raced(chip, op, specs))
        assert names[-1], op
        build(chip, op, specs, names[-1])
    assert len(compiles) == len(set(compiles)) > len(names)
    compiles.clear()
    for size in [(1, 128, 96), (1, 125, 93), (2, 52, 76), (3, 38, 41), (1, 48, 48)]:
        for (op, specs), winners in zip(image_calls(layout, *size), names, strict=True):
            build(chip, op, specs, winners)
            assert compiles == [], (op, specs)


def sequence_calls(n):
    """Those of a language model, at this length."""
    query, cache = spec(T, 1, 32, 1, 64), spec(T, 1, 8, n, 64)
    heads, scores = spec(T, 8, n, 64), spec(T, 8, n, n)
    yield "linear", (spec(T, n, 4096), spec(T, 512, 4096), None)
    yield "conv1d", (spec(T, 1, 256, n), spec(T, 256, 256, 3), None, (1,), (1,), (1,), 1)
    yield ATTENTION, (query, cache, cache, None, 0.0, False, None, True)
    yield ATTENTION, (cache, cache, cache, None, 0.0, True, None, False)
    yield "matmul", (heads, spec(T, 8, 64, n, order=(0, 2, 1)), None)
    yield "matmul", (scores, heads, None)


@pytest.mark.parametrize("length", [17, 40, 77, 128, 300, 1000, 4096])
def test_what_raced_is_offered_from_a_quarter_of_the_size_to_four_times_it(chip, however_small, length):
    for other in {max(17, length // 4 + 1), max(17, length // 2), length + 1, 3 * length, 4 * length}:
        for (op, specs), (_, others) in zip(sequence_calls(length), sequence_calls(other), strict=True):
            assert set(raced(chip, op, specs)) <= set(offered(chip, op, others)), (op, others)


def test_a_product_of_activations_has_a_few_binaries_for_all_lengths(chip, compiles):
    """Its sizes decide whether rows are aligned, and whether the last step of the sum needs a mask."""
    for place in (-2, -1):
        compiles.clear()
        op, specs = list(sequence_calls(512))[place]
        name = raced(chip, op, specs)[0]
        for length in range(500, 560):
            build(chip, *list(sequence_calls(length))[place], [name])
        assert 1 <= len(compiles) <= 3


def test_threads_that_build_one_binary_compile_it_once(chip, monkeypatch):
    compiles, builds, ready = [], 6, threading.Barrier(6)

    def slow_compile(**_):
        compiles.append(threading.Event().wait(0.05))
        return True

    def build_at(rows):
        ready.wait()
        build(chip, "silu", (spec(T, rows, 4096), False), raced(chip, "silu", (spec(T, 64, 4096), False))[:1])

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", slow_compile)
    with ThreadPoolExecutor(builds) as pool:
        list(pool.map(build_at, range(60, 60 + builds)))
    assert len(compiles) == 1


def test_new_rows_compile_nothing_for_block_scales_or_the_lower_right_mask(chip, compiles):
    def calls(n):
        query, key = spec(T, 1, 8, n, 64), spec(T, 1, 8, 3 * n + 1, 64)
        yield "attention_lower_right", (query, key, key, None, 0.0, True, None, False)
        for fp8 in chip.fp8_dtypes[:1]:
            a, b = spec(fp8, n, 1024), spec(fp8, 1024, 512, order=(1, 0))
            scales = (spec("float32", *shape, order=(1, 0)) for shape in [(n, 8), (8, 4)])
            yield "block_scaled_mm", (a, b, *scales, None, f"torch.{T}")

    winners = [raced(chip, *call) for call in calls(256)]
    for n in (256, 100, 1024):
        compiles.clear()
        for call, names in zip(calls(n), winners, strict=True):
            build(chip, *call, names)
        assert bool(compiles) == (n == 256)
