"""Every op is recognised in each of its spellings, by both modes, and reaches its candidates in one form."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import _private, functional
from amdtune.backends import offers
from amdtune.cache import results_at
from tests.fakes import only_row

aten = torch.ops.aten
a, b, w, bias = torch.randn(4, 8), torch.randn(8, 6), torch.randn(6, 8), torch.randn(6)
a3, b3 = torch.randn(2, 4, 8), torch.randn(2, 8, 6)
image, video, heads = torch.randn(2, 4, 6, 6), torch.randn(1, 4, 3, 6, 6), torch.randn(2, 3, 5, 8)
filters, ones = torch.randn(6, 4, 3, 3), torch.ones(4)

SPELLINGS = {
    "linear": [
        lambda: F.linear(a, w, bias),
        lambda: F.linear(weight=w, input=a3),
        lambda: a @ w.t(),
        lambda: a3 @ w.T,
        lambda: torch.addmm(bias, a, w.t()),
        lambda: a.mm(w.t()),
    ],
    "matmul": [
        lambda: a @ b,
        lambda: b.__rmatmul__(a),
        lambda: torch.matmul(a3, b3),
        lambda: a.matmul(other=b),
        lambda: torch.linalg.matmul(a, b),
        lambda: torch.mm(a, b, out=None),
        lambda: a3.bmm(b3),
        lambda: bias.addmm(a, b),
        lambda: torch.baddbmm(bias, a3, b3, beta=1.0),
        lambda: aten.mm(a, b),
        lambda: aten.bmm.default(a3, b3),
        lambda: torch.einsum("b i d, b d j -> b j i", a3, b3),
        lambda: torch.einsum("...id,...jd->...ij", [heads, -heads]),
        lambda: torch.einsum(a, [0, 1], w, [2, 1]),
    ],
    "addmm": [
        lambda: torch.addmm(bias, a, w.t(), alpha=2),
        lambda: bias.baddbmm(a3, b3, beta=0.5),
        lambda: torch.baddbmm(torch.full((1, 1, 1), torch.nan), a3, b3, beta=0, alpha=0.125),
    ],
    "conv1d": [lambda: F.conv1d(image[:, :, 0].clone(), filters[:, :, 0].clone(), padding="valid")],
    "conv2d": [
        lambda: F.conv2d(image, filters, bias, 2, [1, 0]),
        lambda: F.conv2d(image, filters, padding="same", dilation=2),
        lambda: torch.convolution(image, filters, None, [1], [0], [1], False, [0], 1),
    ],
    "conv3d": [lambda: F.conv3d(video, filters[:, :, None], groups=1)],
    "conv_transpose1d": [lambda: F.conv_transpose1d(a3, b3.reshape(4, 6, 4), bias, 2)],
    "conv_transpose2d": [
        lambda: F.conv_transpose2d(image, filters[:4], ones, stride=2, padding=1, output_padding=(1, 0)),
        lambda: torch.convolution(image, filters[:4], None, [2], [0], [2], True, [1], 2),
    ],
    "conv_transpose3d": [lambda: F.conv_transpose3d(video, filters[:4, :, None], dilation=2)],
    "group_norm": [lambda: F.group_norm(image, 2, ones, ones), lambda: torch.group_norm(image, 4, eps=1e-3)],
    "layer_norm": [lambda: F.layer_norm(a3, [8], w[0], w[1]), lambda: torch.layer_norm(a3, (4, 8))],
    "rms_norm": [lambda: F.rms_norm(a3, (8,), w[0]), lambda: torch.rms_norm(a3, [8], eps=1e-6)],
    "batch_norm": [lambda: F.batch_norm(image, ones, ones, ones, ones)],
    "batch_norm_training": [
        lambda: F.batch_norm(image, torch.zeros(4), torch.ones(4), ones, training=True),
        lambda: torch.batch_norm(a, None, None, None, None, True, 0.1, 1e-3, True),
    ],
    "instance_norm": [lambda: F.instance_norm(image, weight=ones), lambda: F.instance_norm(a3, eps=1e-3)],
    "normalize": [lambda: F.normalize(video), lambda: F.normalize(a3.mT, p=2, dim=-1, eps=1e-6)],
    "scaled_dot_product_attention": [
        lambda: F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        lambda: F.scaled_dot_product_attention(
            query=heads, key=-heads, value=heads * 2, attn_mask=a3.new_zeros(5, 5), scale=0.5
        ),
    ],
    "gelu": [lambda: F.gelu(a), lambda: F.gelu(a, approximate="tanh")],
    "silu": [lambda: F.silu(a)],
    "silu_": [lambda: F.silu(a.clone(), inplace=True), lambda: aten.silu_(image.mT.clone())],
    "silu_and_mul": [lambda: functional.silu_and_mul(a3)],
    "gelu_and_mul": [lambda: functional.gelu_and_mul(a3)],
    "gelu_tanh_and_mul": [lambda: functional.gelu_tanh_and_mul(a3)],
    "linear_activation": [lambda: functional.linear_activation(a3, a, activation="gelu")],
    "group_norm_silu": [lambda: functional.group_norm_silu(image, 2, ones)],
    "channel_rms_norm_silu": [lambda: functional.channel_rms_norm_silu(video, bias=ones)],
    "conv_batch_norm": [
        lambda: functional.conv_batch_norm(
            image, filters, running_mean=filters[:, 0, 0, 0], running_var=filters[:, 0, 0, 1].abs(), activation="relu"
        )
    ],
    "fused_conv": [lambda: functional.fused_conv(image, filters, padding=[(2, 0), 1], upsample=2)],
    "pad": [lambda: F.pad(video, (1, 1, 1, 1, 2, 0), "replicate"), lambda: F.pad(image, [1, 0], value=2)],
    "reflection_pad": [lambda: F.pad(a3, (3, 0), "reflect"), lambda: F.pad(video, [1, 2, 0, 1, 2, 0], mode="reflect")],
    "upsample_bilinear": [
        lambda: F.interpolate(image, scale_factor=2, mode="bilinear"),
        lambda: F.interpolate(image, scale_factor=(1.7, 0.6), mode="bilinear", align_corners=False),
        lambda: F.interpolate(image, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
        lambda: F.interpolate(image, 11, mode="bilinear", align_corners=True),
    ],
    "interpolate": [
        lambda: F.interpolate(image, scale_factor=2.0),
        lambda: F.interpolate(video, (3, 12, 12), mode="nearest-exact"),
    ],
}


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("op", "call"), [pytest.param(op, call, id=f"{op}{n}") for op in SPELLINGS for n, call in enumerate(SPELLINGS[op])]
)
def test_a_winner_serves_the_spelling(fakes, intercept, grad_mode, op, call):
    if (op, intercept, grad_mode) == ("rms_norm", "dispatch", torch.no_grad):
        pytest.skip("on a CPU, torch takes rms_norm apart before a dispatch mode sees it")
    if (op, intercept) == ("normalize", "dispatch"):
        pytest.skip("it is written in Python, and a dispatch mode sees only its parts")
    if (op, intercept, grad_mode) == ("instance_norm", "dispatch", torch.no_grad):
        op = "batch_norm_training"  # torch has made it one
    fake, expected = fakes.add(op), call()
    with grad_mode(), amdtune.tuned(intercept=intercept) as scope:
        call()
        calls = fake.calls
        result = call()
    row = only_row(scope)
    assert (row.op, row.backend, row.calls, fake.calls) == (op, "fake", 2, calls + 1)
    torch.testing.assert_close(result, expected, check_stride=True)


def test_every_spelling_is_tuned_offline_from_its_record(cli, results):
    from torch.nn.attention.bias import causal_lower_right

    later = {
        "attention_training",
        "attention_backward",
        "attention_lower_right",
        "conv_backward_input",
        "conv_backward_weight",
    }
    later |= {f"{norm}_norm_backward" for norm in ("group", "layer", "batch")}

    def program():
        F.scaled_dot_product_attention(heads[:, :, :2], heads, heads, causal_lower_right(2, heads.shape[2]))
        for call in itertools.chain(*SPELLINGS.values()):
            call()
        torch._int_mm(a.char(), b.char())
        if _private.has_grouped_mm_everywhere:
            F.grouped_mm(a, b3[..., :4].contiguous(), offs=torch.tensor([1, 4], dtype=torch.int32))
        with amdtune.tuned(intercept="dispatch"):
            query = heads.clone().requires_grad_()
            F.scaled_dot_product_attention(query, heads, heads).sum().backward()
            filters = torch.ones(*[heads.shape[1]] * 2, 1, 1, requires_grad=True)
            normal = F.batch_norm(F.group_norm(F.conv2d(query, filters), 1), None, None, training=True)
            F.layer_norm(normal, normal.shape[-1:]).square().sum().backward()

    with amdtune.tuned(on_miss="record"):
        program()
    cli("tune", results, "--device", "cpu")
    with amdtune.tuned(on_miss="error"):
        program()
    assert {entry.call.op for entry in results_at(results).entries.values()} >= {*SPELLINGS, *later}


def test_scaled_mm(fakes, intercept):
    left, right, one = (
        torch.randn(16, 32).to(torch.float8_e4m3fn),
        torch.randn(16, 32).to(torch.float8_e4m3fn).t(),
        torch.ones(()),
    )
    fakes.add("scaled_mm")
    with amdtune.tuned(intercept=intercept) as scope:
        result = torch._scaled_mm(left, right, one, one * 2, out_dtype=torch.bfloat16)
    assert only_row(scope).backend == "fake"
    torch.testing.assert_close(result, (2 * left.float() @ right.float()).bfloat16())


@pytest.mark.skipif(not _private.has_grouped_mm_everywhere, reason="stock lacks it")
def test_grouped_mm(fakes, intercept):
    fakes.add("grouped_mm")
    weights, splits = torch.randn(2, 8, 12), (1, 4, 0)
    with amdtune.tuned(intercept=intercept) as scope:
        results = [F.grouped_mm(a, weights, offs=torch.tensor([at, 4], dtype=torch.int32)) for at in splits]
    torch.testing.assert_close(results, [torch.cat([a[:at] @ weights[0], a[at:] @ weights[1]]) for at in splits])
    assert (only_row(scope).backend, only_row(scope).calls) == ("fake", 3)


def test_only_an_exact_candidate_serves_int_mm(fakes, however_small, intercept):
    fakes.add("int_mm", lambda a, b: (a.float() @ b.float()).bfloat16().int(), cost=0.1, name="rounding")
    fakes.add("int_mm", lambda a, b: (a.double() @ b.double()).int(), name="exact")
    left, right = torch.full((40, 3000), 127, dtype=torch.int8), torch.full((3000, 8), -127, dtype=torch.int8)
    with amdtune.tuned(intercept=intercept) as scope:
        results = [torch._int_mm(left[:rows], right) for rows in (40, 40, 30)]
    assert all(result.dtype == torch.int32 and result.eq(-3000 * 127**2).all() for result in results)
    assert [row.candidate for row in scope.report().rows] == ["exact"] * 2
    (upcast,) = (each for each in offers("torch", "int_mm", (left, right))[0] if each.name == "upcast")
    assert torch.equal(upcast.build()(left, right), results[0])


def test_candidates_get_positional_arguments_with_defaults(fakes):
    fake = fakes.add("conv2d")
    with amdtune.tuned():
        F.conv2d(image, filters, padding=1)
    assert fake.last_shapes == [image.shape, filters.shape, None, (1, 1), (1, 1), (1, 1), 1]


def test_one_key_for_every_spelling_mode_and_grad_state(fakes, results):
    layer, rows = nn.Linear(8, 6).requires_grad_(False), a3.view(8, 8)
    for intercept in ("function", "dispatch"):
        for grad_mode in (torch.no_grad, torch.inference_mode, contextlib.nullcontext):
            with grad_mode(), amdtune.tuned(intercept=intercept):
                layer(a3), layer(rows), torch.addmm(layer.bias, rows, layer.weight.t())
    assert len(results_at(results).entries) == 1


def test_the_key_holds_layout_alignment_and_scalars(fakes, results):
    wide = torch.randn(4, 16)
    layouts = [a, a.t().contiguous().t(), wide[:, :8], a[:1].expand(4, 8), wide.flatten()[1:33].view(4, 8), a.double()]
    with amdtune.tuned():
        for x in layouts:
            F.layer_norm(x, (8,)), F.layer_norm(x, (8,), eps=1e-3)
    assert len(results_at(results).entries) == 2 * len(layouts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_applied_before_the_key(fakes, intercept, dtype):
    seen = []
    fakes.add(
        fn=lambda x, w, b: seen.append((x.dtype, w.dtype)) or F.linear(x.float(), w.float(), b.float()).to(x.dtype)
    )
    with amdtune.tuned(intercept=intercept) as scope:
        with torch.autocast("cpu", torch.bfloat16):
            F.linear(a, w, bias)
        with torch.autocast("cpu", dtype):
            results = [F.linear(a, w, bias) for _ in range(2)]
            assert seen[-1] == (dtype, dtype)
        assert F.linear(a, w, bias).dtype == torch.float32
    assert {row.backend for row in scope.report().rows} == {"fake"}
    assert [result.dtype for result in results] == [dtype, dtype]


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(a, b, out=torch.empty(4, 6)),
        lambda: torch.addmm(bias, a, b, alpha=2),
        lambda: F.silu(a.clone(), inplace=True),
        lambda: F.linear(a[:0], w),
        lambda: a.long() @ b.long(),
        lambda: a[0] @ b,
        lambda: F.linear(a.to_sparse(), w),
        lambda: F.linear(torch.complex(a, a).conj().imag, w),
        lambda: F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5),
    ],
)
def test_what_cannot_be_shown_safe_runs_stock(fakes, call):
    added = [fakes.add(op) for op in ("linear", "matmul", "silu", "scaled_dot_product_attention")]
    torch.manual_seed(0)
    expected, state = call(), torch.get_rng_state()
    torch.manual_seed(0)
    with amdtune.tuned():
        result = call()
    assert torch.equal(result, expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(fake.calls for fake in added)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(a3, b),
        lambda: torch.bmm(a3, b3[:1]),
        lambda: torch.baddbmm(bias[:5], a3, b3, beta=0, alpha=2),
        lambda: torch.baddbmm(bias.double(), a3, b3, beta=0, alpha=2),
        lambda: F.linear(a, w.double()),
        lambda: F.linear(a, w, bias[:5]),
        lambda: F.conv2d(image, filters, stride=0),
        lambda: F.conv2d(image, filters, stride=2, padding="same"),
        lambda: F.group_norm(image, 3),
        lambda: F.pad(image, (6, 0, 0, 0), "reflect"),
        lambda: F.interpolate(image, scale_factor=0.1, mode="bilinear"),
        lambda: F.gelu(a, approximate="cubic"),
        lambda: functional.silu_and_mul(heads[..., :7]),
    ],
)
def test_a_call_that_stock_rejects_raises_stocks_error(fakes, intercept, call):
    fakes.add("matmul"), fakes.add("addmm")
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call()
    with amdtune.tuned(intercept=intercept):
        a3 @ b, a3 @ b3[:1]  # the same operands, in a spelling that takes them
        torch.baddbmm(bias, a3, b3, beta=0, alpha=2)
        with pytest.raises(expected.type) as raised:
            call()
    assert str(raised.value) == str(expected.value)


def test_a_direct_call_of_an_operator_gets_all_its_results(fakes):
    fakes.add("scaled_dot_product_attention")
    expected = aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)
    with amdtune.tuned(intercept="dispatch"):
        F.scaled_dot_product_attention(heads, heads, heads)
        results = aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("shape", [(0, 8), (3, 2), (2, 3, 14)])
def test_gated_activations_are_plain_pytorch_outside_a_scope(shape):
    x = torch.randn(shape, requires_grad=True)
    gate, up = x.chunk(2, -1)
    assert torch.equal(functional.silu_and_mul(x), F.silu(gate) * up)
    assert torch.equal(functional.gelu_and_mul(x), F.gelu(gate) * up)
    with amdtune.tuned():
        assert torch.equal(functional.gelu_tanh_and_mul(x), F.gelu(gate, approximate="tanh") * up)
        assert functional.silu_and_mul(x).requires_grad


def test_a_route_is_not_mistaken_for_a_call_with_other_keywords(fakes):
    fakes.add("layer_norm")
    rows, first, second = torch.randn(4, 8), torch.randn(8), torch.randn(8)
    keywords = [
        {"weight": first},
        {"bias": first},
        {"weight": first, "bias": second},
        {"bias": first, "weight": second},
    ]
    with amdtune.tuned(backends=["fake"]) as scope:
        results = [torch.layer_norm(rows, (8,), **each) for each in keywords * 2]
    torch.testing.assert_close(results, [torch.layer_norm(rows, (8,), **each) for each in keywords * 2])
    assert {row.backend for row in scope.report().rows} == {"fake"}
