"""PyTorch's own samples and error inputs, and generated views, with each candidate in turn forced to win."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import amdtune
from amdtune import _private, choice
from amdtune.intercept import routes
from amdtune.kernels.chip import chip_of
from amdtune.tuning import race, timing

pytestmark = pytest.mark.usefixtures("however_small")

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float16] if ON_GPU else [torch.float32, torch.bfloat16]
OPINFOS = ["matmul", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"] + [
    f"nn.functional.{name}"
    for name in (
        *("linear", "conv1d", "conv2d", "conv3d", "group_norm", "layer_norm", "rms_norm", "batch_norm", "gelu", "silu"),
        *("scaled_dot_product_attention", "pad.constant", "pad.replicate", "interpolate.nearest"),
        *(
            "conv_transpose1d",
            "conv_transpose2d",
            "conv_transpose3d",
            "instance_norm",
            "normalize",
            "pad.reflect",
            "interpolate.bilinear",
        ),
    )
]


@pytest.fixture(scope="module")
def opinfos():
    pytest.importorskip("expecttest")
    with mock.patch.object(torch.backends, "disable_global_flags"):  # the import would freeze them for other tests
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


@pytest.fixture
def each_winner(monkeypatch):
    """`each_winner(call, intercept)` checks the call once for each candidate that takes it, and returns how many."""
    forced, rank = [0], choice.winners
    monkeypatch.setattr(timing, "timer_for", lambda *_: lambda run: timing.Timing(1, 1))
    monkeypatch.setattr(race, "_MIN_ROUNDS", 1)
    monkeypatch.setattr("amdtune.choice.beats_stock", lambda trial: trial.backend != "stock")
    monkeypatch.setattr(choice, "winners", lambda *args, **kwargs: rank(*args, **kwargs)[forced[0] :][:1])

    def check(call, intercept):
        torch.manual_seed(0)
        expected, forced[0] = call(), 0
        while True:
            routes.forget_all()
            torch.manual_seed(0)
            with amdtune.tuned(intercept=intercept, persist=False) as scope:
                result = call()
            assert_same(result, expected)
            rows = scope.report().rows
            failed = [t for row in rows for t in row.trials if t.name and t.reason and not t.refused]
            assert not failed, rows
            if not any(row.backend not in (None, "stock") for row in rows):
                return forced[0]
            forced[0] += 1

    return check


def assert_same(result, expected):
    rtol = {torch.float32: 1e-3 if ON_GPU else 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}[expected.dtype]
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(result, expected, rtol=0, atol=rtol * scale + 1e-6, equal_nan=True)
    assert all(size < 2 or a == b for size, a, b in zip(result.shape, result.stride(), expected.stride(), strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPINFOS)
def test_opinfo_samples(opinfos, each_winner, fakes, monkeypatch, name, dtype, device):
    monkeypatch.setattr(timing, "timer_for", lambda *_: lambda run: timing.Timing(1, 1))
    info, served = opinfos[name], 0
    if not ON_GPU:  # most ops have no built-in candidate on a CPU, and the way to one must be tested too
        for op in amdtune.ops.OPS:
            fakes.add(op)
    samples = list(info.sample_inputs(device, dtype))
    if "addmm" in name:  # torch's samples all scale the product, which makes them another op
        samples += [type(sample)(sample.input, args=sample.args) for sample in samples]
    for sample in samples:
        for intercept in ("function", "dispatch"):
            with torch.no_grad():
                served += each_winner(lambda s=sample: info.op(s.input, *s.args, **s.kwargs), intercept)
    assert served or name.endswith(("nearest", "constant", "replicate"))


BACKWARD_OPS = {
    **{name: f"{name}_backward" for name in ("group_norm", "layer_norm", "rms_norm", "batch_norm")},
    **dict.fromkeys(["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"], "conv_backward_weight"),
    "scaled_dot_product_attention": "attention_backward",
}


@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_gradients_of_opinfo_samples(opinfos, each_winner, fakes, monkeypatch, name, device):
    if name == "rms_norm" and not (ON_GPU and _private.fused_rms_norm_backward):
        pytest.skip("stock writes it out in pointwise ops")
    monkeypatch.setattr(timing, "timer_for", lambda *_: lambda run: timing.Timing(1, 1))
    info, served = opinfos[f"nn.functional.{name}"], 0
    fakes.add(BACKWARD_OPS[name])
    for sample in info.sample_inputs(device, torch.float32, requires_grad=True):
        leaves = [t for t in (sample.input, *sample.args, *sample.kwargs.values()) if getattr(t, "requires_grad", 0)]
        out = info.op(sample.input, *sample.args, **sample.kwargs)
        backward = partial(torch.autograd.grad, out, leaves, torch.randn_like(out), True, materialize_grads=True)
        if out.numel():
            served += each_winner(lambda run=backward: torch.cat([each.flatten() for each in run()]), "dispatch")
    assert served


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "scaled_dot_product_attention"])
def test_opinfo_samples_whose_forward_pass_is_raced_in_training(opinfos, each_winner, fakes, monkeypatch, name, device):
    if name == "rms_norm" and not (ON_GPU and _private.fused_rms_norm_backward):
        pytest.skip("stock writes it out in pointwise ops")
    monkeypatch.setattr(timing, "timer_for", lambda *_: lambda run: timing.Timing(1, 1))
    info, served = opinfos[f"nn.functional.{name}"], 0
    fakes.add("attention_training" if "attention" in name else name)

    def gradient(sample):
        out = info.op(sample.input, *sample.args, **sample.kwargs)
        return torch.autograd.grad(out, sample.input, torch.randn_like(out))[0]

    for sample in info.sample_inputs(device, torch.float32, requires_grad=True):
        if sample.input.numel():
            served += each_winner(partial(gradient, sample), "dispatch")
    assert served


def test_opinfo_samples_under_the_lower_right_mask(opinfos, each_winner, intercept, device):
    from torch.nn.attention.bias import causal_lower_right

    served, samples = 0, opinfos["nn.functional.scaled_dot_product_attention"].sample_inputs(device, DTYPES[0])
    for query, key, value in {
        each.input.shape + each.args[0].shape: (each.input, *each.args) for each in samples
    }.values():
        mask = causal_lower_right(query.shape[-2], key.shape[-2])
        served += each_winner(partial(F.scaled_dot_product_attention, query, key, value, mask), intercept)
    assert served


def test_opinfo_samples_in_fp8(opinfos, each_winner, fakes, monkeypatch, device):
    """Those with a scale for each block exist only on a GPU whose stock takes them."""
    info = opinfos.get("torch._scaled_mm_v2")
    if not info or (not ON_GPU and torch.__version__ < "2.13") or (ON_GPU and not chip_of(device).fp8_dtypes):
        pytest.skip("this torch has no such samples, or the chip no FP8")
    monkeypatch.setattr(timing, "timer_for", lambda *_: lambda run: timing.Timing(1, 1))
    fakes.add("scaled_mm")
    samples = info.sample_inputs(device, torch.float8_e4m3fn)
    assert sum(each_winner(partial(info.op, each.input, *each.args, **each.kwargs), "dispatch") for each in samples)


@pytest.mark.parametrize("name", OPINFOS)
def test_opinfo_error_inputs(opinfos, name, intercept, device):
    info = opinfos[name]
    if not info.error_inputs_func:
        pytest.skip("torch has none for this op")
    for case in info.error_inputs(device):
        sample = case.sample_input
        with pytest.raises(case.error_type) as stock:
            info.op(sample.input, *sample.args, **sample.kwargs)
        message = re.escape(str(stock.value).splitlines()[0])
        with pytest.raises(case.error_type, match=message), amdtune.tuned(intercept=intercept):
            info.op(sample.input, *sample.args, **sample.kwargs)


@st.composite
def views(draw, shape, dtype):
    """A tensor of this shape in any order of dimensions, perhaps with gaps, an offset or a broadcast dimension."""
    order = draw(st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in order:
        strides[dim] = 0 if draw(st.integers(0, 15)) == 15 else extent
        extent = extent * shape[dim] + draw(st.sampled_from([0, 0, 0, 3]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    memory = torch.randn(extent + offset, generator=torch.Generator().manual_seed(extent)).to(dtype)
    return memory.to("cuda" if ON_GPU else "cpu").as_strided(shape, strides, offset)


sizes, dtypes = st.integers(1, 40), st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
PROPERTY = settings(
    max_examples=12 if ON_GPU else 60,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    database=None,
)


@PROPERTY
@given(st.data(), sizes, sizes, sizes, st.integers(1, 3), dtypes)
def test_products_of_any_views(each_winner, intercept, data, m, n, k, batch, dtype):
    x, weight, bias = (data.draw(views(shape, dtype)) for shape in [(batch, m, k), (n, k), (n,)])
    other = data.draw(views((batch, k, n), dtype))
    assert each_winner(lambda: F.linear(x, weight, bias), intercept)
    assert each_winner(lambda: torch.baddbmm(bias, x, other), intercept)


@PROPERTY
@given(st.data(), st.integers(1, 3), st.integers(1, 2), dtypes)
def test_convolutions_of_any_views(each_winner, intercept, data, dims, groups, dtype):
    kernel, stride, padding, dilation = (data.draw(st.tuples(*[st.integers(low, 3)] * dims)) for low in (1, 1, 0, 1))
    size = [gap * (taps - 1) + data.draw(st.integers(1, 6)) for gap, taps in zip(dilation, kernel, strict=True)]
    batch, channels, filters = (data.draw(st.integers(1, 4)) for _ in range(3))
    x = data.draw(views((batch, channels * groups, *size), dtype))
    weight, bias = (
        data.draw(views(shape, dtype)) for shape in [(filters * groups, channels, *kernel), (filters * groups,)]
    )
    conv = getattr(F, f"conv{dims}d")
    each_winner(lambda: conv(x, weight, bias, stride, padding, dilation, groups), intercept)


@PROPERTY
@given(st.data(), st.integers(1, 3), st.integers(1, 2), dtypes)
def test_transposed_convolutions_of_any_views(each_winner, data, dims, groups, dtype):
    stride, taps, padding, size = (data.draw(st.tuples(*[st.integers(low, 3)] * dims)) for low in (1, 1, 0, 1))
    kernel = [n * step for n, step in zip(taps, stride, strict=True)] if data.draw(st.booleans()) else taps
    size = [n + 2 * pad // step + 1 for n, pad, step in zip(size, padding, stride, strict=True)]
    more = [data.draw(st.integers(0, step - 1)) for step in stride]
    batch, channels, filters = (data.draw(st.integers(1, 3)) for _ in range(3))
    shapes = (batch, channels * groups, *size), (channels * groups, filters, *kernel), (filters * groups,)
    operands, conv = [data.draw(views(shape, dtype)) for shape in shapes], getattr(F, f"conv_transpose{dims}d")
    each_winner(lambda: conv(*operands, stride, padding, more, groups), "function")


@PROPERTY
@given(st.data(), st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(3, 7)] * 2), dtypes)
def test_images_of_any_views(each_winner, data, shape, dtype):
    x, weight, bias = (data.draw(views(each, dtype)) for each in [shape, shape[1:2], shape[1:2]])
    assume(all(x.stride()[2:]))  # a constant plane has no variance, and a norm then shows only rounding
    factor = data.draw(st.sampled_from([0.5, 1.5, 2]))
    for call in (
        lambda: F.instance_norm(x, weight=weight, bias=bias),
        lambda: F.batch_norm(x, None, None, weight, bias, training=True),
        lambda: F.normalize(x),
        lambda: F.pad(x, (2, 0, 1, 2), "reflect"),
        lambda: F.interpolate(x, scale_factor=factor, mode="bilinear"),
    ):
        each_winner(call, "function")


@PROPERTY
@given(st.data(), sizes, sizes, st.sampled_from([8, 24]), st.sampled_from(["none", "causal", "mask"]), dtypes)
def test_attention_on_any_views(each_winner, data, queries, keys, head, masking, dtype):
    query, key, value = (
        data.draw(views((2, heads, n, head), dtype)) for heads, n in [(4, queries), (2, keys), (2, keys)]
    )
    mask = data.draw(views((queries, keys), torch.float32)) > -1 if masking == "mask" else None
    options = {"attn_mask": mask, "is_causal": masking == "causal", "enable_gqa": True}
    assert each_winner(lambda: F.scaled_dot_product_attention(query, key, value, **options), "function")
