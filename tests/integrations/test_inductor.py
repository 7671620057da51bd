"""`torch.compile(model, backend="amdtune")`."""

import copy
import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amdtune
from amdtune import _private
from amdtune.inductor import worth
from amdtune.integrations.inductor import backend
from tests.compiling import compiled, fresh_dynamo, on_the_gpu_if_any, sites_in, without_inductor  # noqa: F401
from tests.fakes import ROOT, STOCK_SECONDS, calls_in, run_python

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(32, 8, device=DEVICE), torch.randn(6, 8, device=DEVICE)


def linear(x):
    return F.linear(x, w)


@pytest.mark.parametrize(("cost", "sites"), [(0.5, ["linear"]), (2, [])])
def test_only_a_winner_gets_a_site(fakes, graphs, cost, sites):
    fake, function = fakes.add(cost=cost), compiled(linear)
    torch.testing.assert_close(function(x), linear(x))
    assert sites_in(graphs) == sites
    assert calls_in(fake, lambda: function(x)) == len(sites)


@pytest.mark.parametrize(("mode", "sites"), [("default", []), ("reduce-overhead", ["linear"])])
def test_the_host_s_time_does_not_count_where_inductor_replays(fakes, graphs, mode, sites):
    fake = fakes.add(cost=0.01, host=2)
    with amdtune.tuned(backends=["fake"]):
        function = torch.compile(linear, backend=backend, mode=mode)
        function(x)
        assert (sites_in(graphs), calls_in(fake, lambda: function(x))) == (sites, len(sites))


def test_it_shares_its_results_with_scopes(fakes, graphs):
    fake = fakes.add()
    with amdtune.tuned(backends=["fake"]):
        linear(x)
    timings, function = fakes.timings, compiled(linear, on_miss="error")
    assert calls_in(fake, lambda: function(x)) == 1
    assert fakes.timings == timings


def test_the_process_report_has_its_calls_and_its_wait(fakes, graphs):
    fakes.add()
    waited, function = amdtune.report().time_tuning, compiled(linear)
    for _ in range(3):
        function(torch.randn(37, 8))
    report = amdtune.report()
    assert [(row.backend, row.calls) for row in report.rows if row.shapes == ((37, 8), (6, 8))] == [("fake", 3)]
    assert report.time_tuning > waited


@pytest.mark.parametrize(
    "options",
    [{"ops": ["conv2d"]}, {"enabled": False}, {"on_miss": "stock"}, {"budget": 0}, {"tolerance": 1e-9}],
    ids=str,
)
def test_the_policy_holds(fakes, graphs, options):
    fakes.add(fn=lambda *args: F.linear(*args) * (1 + 2e-6))
    assert torch.equal(compiled(linear, **options)(x), linear(x))
    assert not sites_in(graphs)


def test_a_miss_can_be_an_error(fakes, graphs):
    fakes.add()
    with pytest.raises(amdtune.UntunedError):
        compiled(linear, on_miss="error")(x)


def test_a_winner_that_comes_later_needs_no_new_code(fakes, graphs, monkeypatch):
    monkeypatch.setattr("amdtune.tuning.later._tuner", object())  # no thread starts
    fake, function = fakes.add(), compiled(linear, on_miss="later")
    assert calls_in(fake, lambda: function(x)) == 0
    assert amdtune.tune_pending() == 0
    function(x)
    assert calls_in(fake, lambda: function(x)) == 1
    assert len(graphs) == 1


def test_compiled_code_follows_the_off_switch_and_the_registry(fakes, graphs):
    fake, function = fakes.add(), compiled(linear)
    function(x)
    amdtune.disable()
    assert calls_in(fake, lambda: function(x)) == 0
    amdtune.enable()
    with amdtune.tuned(enabled=False):
        assert calls_in(fake, lambda: function(x)) == 0
    faster = fakes.add(cost=0.1)
    function(x)
    assert calls_in(faster, lambda: function(x)) == 1


@pytest.mark.parametrize(
    ("options", "message"), [({"backend": "x"}, "Did you mean 'backends'"), ({"graph": True}, "for decorators")]
)
def test_a_bad_option_is_named(graphs, options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(linear, backend=backend, options=options)(x)


def test_one_graph_serves_every_size(fakes, graphs):
    fake, function = fakes.add(), compiled(linear, dynamic=True)
    for rows in (32, 40, 77):
        given = torch.randn(rows, 8)
        torch.testing.assert_close(function(given), linear(given))
        assert calls_in(fake, lambda: function(given)) == 1  # noqa: B023
    assert len(graphs) == 1


def test_autocast_s_casts_are_kept(fakes, graphs):
    fake, function = fakes.add(), compiled(linear)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(function(x), linear(x))
        assert calls_in(fake, lambda: function(x)) == 1


def test_other_spellings_and_keywords(fakes, graphs):
    def function(q):
        return F.scaled_dot_product_attention(q @ q.mT.matmul(q), value=q, key=q * 2, is_causal=True)

    fakes.add("matmul"), fakes.add("scaled_dot_product_attention")
    q = torch.randn(2, 5, 3, 8).transpose(1, 2)
    torch.testing.assert_close(compiled(function)(q), function(q), check_stride=True)
    assert sites_in(graphs) == ["matmul", "matmul", "scaled_dot_product_attention"]


@pytest.mark.parametrize(("dtype", "inductor", "sites"), [(torch.bool, 0.4, 0), (torch.bool, 1, 1), (None, 0.4, 1)])
def test_attention_must_beat_inductor_where_that_converts_the_mask(fakes, graphs, monkeypatch, dtype, inductor, sites):
    own_code = fakes.add("silu", fn=lambda *_: None, cost=inductor)
    monkeypatch.setattr(_private, "compile_alone", lambda *_: own_code)
    fakes.add("scaled_dot_product_attention")
    q = torch.randn(2, 3, 5, 8)
    compiled(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask))(q, torch.ones(5, 5, dtype=dtype).tril())
    assert len(sites_in(graphs)) == sites


def test_a_choice_of_attention_kernel_in_the_code_is_kept(fakes, graphs):
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    fakes.add("scaled_dot_product_attention")
    compiled(function)(torch.randn(2, 3, 5, 8))
    assert not sites_in(graphs)


@pytest.mark.parametrize(
    ("inductor", "after", "sites"),
    [
        (1, torch.Tensor.flatten, ["layer_norm"]),
        (0.4, torch.Tensor.flatten, []),
        (1, F.relu, []),
        (2, F.relu, ["layer_norm"]),
    ],
)
def test_a_norm_must_beat_inductor_and_pay_for_a_broken_fusion(fakes, graphs, monkeypatch, inductor, after, sites):
    own_kernel = fakes.add("silu", fn=lambda *_: None, cost=inductor)
    monkeypatch.setattr(_private, "compile_alone", lambda *_: own_kernel)
    monkeypatch.setattr(worth, "seconds_to_copy_a_byte", lambda _: 0.7 * STOCK_SECONDS / x.nbytes)
    fakes.add("layer_norm")
    compiled(lambda x: after(F.layer_norm(x, (8,))))(x)
    assert sites_in(graphs) == sites
    torch.compiler.reset()
    assert calls_in(own_kernel, lambda: compiled(lambda x: after(F.layer_norm(x, (8,))))(x)) == 0  # its time is stored


def test_an_activation_that_inductor_would_fuse_is_not_even_raced(fakes, graphs):
    fake = fakes.add("silu", cost=0.01)
    compiled(lambda x: F.silu(x) + 1)(x)
    assert (fake.calls, sites_in(graphs)) == (0, [])


def test_skip_stock_gives_a_slow_candidate_its_site(fakes, graphs):
    fakes.add(cost=3)
    compiled(linear, skip_stock=["linear"])(x)
    assert sites_in(graphs) == ["linear"]


def test_only_sites_see_channels_last(fakes, graphs):
    layouts = []

    def conv(x, *args):
        layouts.append(x.is_contiguous(memory_format=torch.channels_last))
        return F.conv2d(x, *args)

    fakes.add("conv2d", conv)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3))
    image, function = torch.randn(2, 4, 12, 12), compiled(lambda x: model(x).view(2, -1), keep_strides=False)
    with torch.no_grad():
        torch.testing.assert_close(function(image), model(image).view(2, -1))
        layouts.clear()
        function(image)
    assert layouts == [False, True, True]  # the graph's own input goes as it is


def test_a_product_beside_images_keeps_its_layout(fakes, graphs):
    def function(image):
        return x[:8].expand(4, 8, 8) @ F.conv2d(image, image[:, :, :1, :1])

    fakes.add("matmul")
    image = torch.randn(4, 4, 8, 8)
    torch.testing.assert_close(compiled(function, keep_strides=False)(image), function(image), check_stride=True)
    assert sites_in(graphs) == ["matmul"]


@pytest.mark.parametrize("halves", [["input", "weight"], ["weight"], []])
def test_training_has_winners_in_both_passes(fakes, graphs, halves):
    ops = ["conv2d", "linear", "matmul", *(f"conv_backward_{half}" for half in halves)]
    for op in ops:
        fakes.add(op)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 5))
    assert_trains_alike(model, torch.randn(4, 2, 4, 4))
    assert set(sites_in(graphs)) == set(ops)


def assert_trains_alike(model, input):
    gradients = []
    for each in (model, compiled(copy.deepcopy(model))):
        each(given := input.clone().requires_grad_()).square().sum().backward()
        gradients.append([given.grad, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*gradients)


# With Inductor itself.


def test_inductor_s_caches_serve_no_code_of_other_winners(fakes):
    model = nn.Linear(8, 6, bias=False)
    loser = fakes.add(cost=2)
    for trains in (False, True):
        for cost in (None, 0.5, None):
            torch.compiler.reset()
            fake = fakes.add(cost=cost) if cost else loser
            with torch.set_grad_enabled(trains):
                torch.testing.assert_close((function := compiled(model))(x), model(x))
                assert calls_in(fake, lambda: function(x)) == bool(cost)
            if cost:
                fake.handle.remove()


def test_inductor_trains_with_sites(fakes):
    fake = fakes.add("conv_backward_weight")
    fakes.add("conv2d")
    assert_trains_alike(nn.Conv2d(2, 3, 3, bias=False), torch.randn(4, 2, 4, 4))
    assert fake.last_shapes


def test_inductor_fuses_around_sites_at_every_size(fakes, caplog):
    conv, norm = fakes.add("conv2d"), fakes.add("group_norm", cost=0.1)
    layer = nn.Conv2d(4, 4, 3).requires_grad_(False)

    def model(x):  # torch 2.11 cannot trace `nn.GroupNorm` with both `dynamic` and `fullgraph`
        return F.silu(F.group_norm(layer(x), 2, eps=1e-5))

    function = compiled(model, dynamic=True, keep_strides=False)
    for size in [(9, 11), (12, 10)]:
        image = torch.randn(2, 4, *size)
        torch.testing.assert_close(function(image), model(image), check_stride=True)
        assert (calls_in(conv, lambda: function(image)), calls_in(norm, lambda: function(image))) == (1, 1)  # noqa: B023
    assert "could not" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_runs_our_fused_kernels(mode):
    def block(x):
        x = x + F.conv2d(F.silu(F.group_norm(x, 32)), filters, padding=1)
        return F.conv2d(F.interpolate(x, scale_factor=2), filters, padding=1)

    filters = torch.randn(128, 128, 3, 3, dtype=torch.float16) / 34
    given = {"mode": mode} if mode != "default" else {"options": {"backends": ["triton"], "keep_strides": False}}
    function = torch.compile(block, backend=backend, fullgraph=True, **given)
    for _ in range(4):
        image = torch.randn(2, 128, 256, 256, dtype=torch.float16)
        torch.testing.assert_close(function(image), block(image), atol=2e-2, rtol=0, check_stride=True)
    assert {row.backend for row in amdtune.report().rows if row.op == "fused_conv"} == {"triton"}


def test_torch_finds_it_with_no_import(tmp_path):
    (line,) = re.findall(r'torch_dynamo_backends\]\n(.+)"\n', (ROOT / "pyproject.toml").read_text())
    (folder := tmp_path / "amdtune-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: amdtune\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("[torch_dynamo_backends]\n" + line.replace('"', ""))
    code = """
        import sys, torch
        assert "amdtune" not in sys.modules
        function = torch.compile(lambda x: x @ x, backend="amdtune", options={"backends": ["stock"]})
        print(function(torch.ones(2, 2)).sum().item(), "amdtune" in sys.modules)
    """
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert run_python(code, prelude="", env={**os.environ, "PYTHONPATH": path}) == "8.0 True"
