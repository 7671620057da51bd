"""The fused ops that the backend of `torch.compile` finds in a graph."""

import pytest
import torch
import torch.nn.functional as F

from amdtune import _private, functional
from amdtune.cache import results_at
from amdtune.inductor import worth
from tests.compiling import compiled, fresh_dynamo, inductor_ties, on_the_gpu_if_any, sites_in, without_inductor  # noqa: F401
from tests.fakes import STOCK_SECONDS

FUSED = ["fused_conv", "conv_batch_norm", "linear_activation", "group_norm_silu", "channel_rms_norm_silu"]


@pytest.fixture(autouse=True)
def fused(fakes, winners_get_sites):
    """Each fused op has a winner."""
    with torch.no_grad():
        yield {op: fakes.add(op) for op in FUSED}


def assert_alike(function, *args, **options):
    copies = [each.clone() for each in args]
    torch.testing.assert_close(compiled(function, **options)(*args), function(*copies), check_stride=True)
    torch.testing.assert_close(args, copies)


def arguments_of(op, graphs):
    from amdtune.inductor.sites import _sites

    names = [n.args[1] for g in graphs for n in g.graph.nodes if str(n.target) == "amdtune.serve.default"]
    return [_sites[name].args for name in names if name.split()[0] == op]


def arguments_in(graphs):
    """Of each fused convolution: the padding before and after, its mode, the factors, and whether it has a residual."""
    return [(args[4], *args[7:10], args[10] is ...) for args in arguments_of("fused_conv", graphs)]


def conv(x, w, padding=0):
    return F.conv2d(x, w, None, 1, padding)


def added_in_place(x, w):
    out = conv(x, w, 1)
    out += x
    return out


SAME = (1, 1), (1, 1), "zeros", (1, 1)
CONVS = {
    "residual": (lambda x, w: x + conv(x, w, 1), (*SAME, True)),
    "in place": (added_in_place, (*SAME, True)),
    "per channel": (lambda x, w: torch.add(F.dropout(conv(x, w, 1), 0.1, False), x[:, :, :1, :1]), (*SAME, True)),
    "zeros": (lambda x, w: conv(F.pad(x, (0, 2)), w, 1), ((1, 1), (1, 3), "zeros", (1, 1), False)),
    "replicate": (
        lambda x, w: conv(F.pad(x, (1, 2, 3, 4), "replicate"), w),
        ((3, 1), (4, 2), "replicate", (1, 1), False),
    ),
    "upsampled": (lambda x, w: conv(F.interpolate(x, scale_factor=(2.0, 4.0)), w, 1), (*SAME[:3], (2, 4), False)),
    "other value": (lambda x, w: conv(F.pad(x, (1, 1), value=2.0), w), None),
    "two modes": (lambda x, w: conv(F.pad(x, (1, 1, 1, 1), "replicate"), w, 1), None),
    "reflected": (lambda x, w: conv(F.pad(x, (1, 1, 1, 1), "reflect"), w), None),
    "padded for two": (lambda x, w: (conv(y := F.pad(x, (1, 1)), w), y), None),
    "result for two": (lambda x, w: ((y := conv(x, w, 1)) + x, y), None),
    "rounded": (lambda x, w: conv(F.interpolate(x.half(), scale_factor=2).float(), w), None),
    "scaled": (lambda x, w: torch.add(conv(x, w, 1), x, alpha=2), None),
    "wider sum": (lambda x, w: conv(x[:1], w, 1) + x, None),
    "into the residual": (lambda x, w: x.add_(conv(x, w, 1)), None),
    "input changed": (lambda x, w: conv(x, w, 1) + x.mul_(2), None),
    "view changed": (lambda x, w: (y := F.pad(x, (1, 1)), x[0].zero_(), conv(y, w))[2], None),
}


@pytest.mark.parametrize("name", CONVS)
def test_what_joins_a_convolution(graphs, name):
    function, expected = CONVS[name]
    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3))
    assert arguments_in(graphs) == [expected] * bool(expected)


def test_a_fixed_size_is_no_factor_for_other_inputs(graphs):
    function = lambda x, w: conv(F.interpolate(x, (12, 14)), w)  # noqa: E731
    ours, w = compiled(function, dynamic=True), torch.randn(4, 4, 3, 3)
    for x in (torch.randn(2, 4, 6, 7), torch.randn(2, 4, 5, 9)):
        torch.testing.assert_close(ours(x, w), function(x, w))


@pytest.mark.parametrize(
    ("mode", "expected"), [("replicate", ((1, 1, 1), (2, 2, 2))), ("constant", ((2, 1, 1), (1, 1, 1)))]
)
def test_a_first_frame_that_is_not_repeated(graphs, mode, expected):
    def function(x, w):
        first, rest = F.interpolate(x[:, :, 0], scale_factor=2.0), F.interpolate(x[:, :, 1:], scale_factor=2.0)
        return F.conv3d(F.pad(torch.cat([first[:, :, None], rest], 2), (1, 1, 1, 1, 2, 0), mode), w)

    assert_alike(function, torch.randn(1, 2, 3, 4, 5), torch.randn(3, 2, 3, 3, 3))
    assert [(each[0], each[3]) for each in arguments_in(graphs)] == [expected]


def norm(y, v, training=False):
    return F.batch_norm(y, v[0], v[1].abs(), v[2], v[3], training)


def residual_block(x, w, v):
    out = norm(conv(x, w, 1), v)
    out += x
    return F.relu(out, True)


# Each with the activation of each fusion, and whether that has a residual.
BATCH_NORMS = {
    "alone": (lambda x, w, v: norm(conv(x, w), v), [(None, False)]),
    "silu": (lambda x, w, v: F.silu(norm(F.dropout(conv(x, w), 0.1, False), v)), [("silu", False)]),
    "residual block": (residual_block, [("relu", True)]),
    "sum after the activation": (lambda x, w, v: x + norm(conv(x, w, 1), v).relu(), [("relu", False)]),
    "both sides of a sum": (
        lambda x, w, v: torch.relu(norm(conv(x, w), v) + norm(conv(x, -w), v)),
        [(None, False), ("relu", True)],
    ),
    "other activation": (lambda x, w, v: F.leaky_relu(norm(conv(x, w), v)), [(None, False)]),
    "norm for two": (lambda x, w, v: (F.relu(y := norm(conv(x, w), v)), y), [(None, False)]),
    "changed afterwards": (lambda x, w, v: (y := norm(conv(x, w), v), F.relu_(y), y + 1), [(None, False)]),
    "convolution for two": (lambda x, w, v: (norm(y := conv(x, w), v), y), []),
    "training": (lambda x, w, v: norm(conv(x, w), v, training=True), []),
    "input changed": (lambda x, w, v: (y := conv(x, w), x.neg_(), norm(y, v))[2], []),
}


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_what_joins_a_convolution_s_batch_norm(graphs, name):
    function, expected = BATCH_NORMS[name]
    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), torch.randn(4, 4))
    assert [(args[-2], args[-1] is ...) for args in arguments_of("conv_batch_norm", graphs)] == expected


def test_autocast_leaves_a_batch_norm_its_wide_statistics(graphs, device):
    function, x, w = BATCH_NORMS["silu"][0], torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3) * 100
    vectors = torch.randn(4, 4) * torch.tensor([[1], [1e6], [1], [1]])  # the variance is beyond float16
    with torch.autocast(device.type, torch.float16):
        torch.testing.assert_close(compiled(function)(x, w, vectors), function(x, w, vectors))
    assert sites_in(graphs) == ["conv_batch_norm"]


def test_a_resnet_s_convolutions_feed_each_other_at_every_size(graphs):
    transformers = pytest.importorskip("transformers")
    model = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[16], depths=[2])).encoder.eval()
    function = compiled(model, dynamic=True, keep_strides=False)
    for size in [(6, 7), (9, 5)]:
        x = torch.randn(2, 64, *size)
        torch.testing.assert_close(function(x)[0], model(x)[0], check_stride=True)
    assert sites_in(graphs) == ["conv_batch_norm"] * 7
    assert copies_before_sites(graphs) == [1, 0, 1, 0, 0, 0, 0]  # of the input, for its two readers


ACTIVATIONS = {
    "relu": (lambda x, w: F.relu(F.dropout(F.linear(x, w, w[0]), 0.1, False), True), "relu"),
    "silu": (lambda x, w: F.linear(F.silu(F.linear(x, w)), w), "silu"),
    "gelu": (lambda x, w: F.gelu(F.linear(x, w)), "gelu"),
    "tanh form": (lambda x, w: F.gelu(F.linear(x, w), approximate="tanh"), "gelu_tanh"),
    "other activation": (lambda x, w: F.linear(x, w).tanh(), None),
    "gated": (lambda x, w: F.silu(F.linear(x, w)) * x, None),
    "joined to another": (lambda x, w: torch.cat([F.gelu(F.linear(x, w)), x], -1), None),
    "result for two": (lambda x, w: (F.relu(y := F.linear(x, w)), y), None),
    "weight changed": (lambda x, w: (y := F.linear(x, w), w.neg_(), y.relu())[2], None),
    "transposed weight": (lambda x, w: (x @ w.T).relu(), None),
    "few rows": (lambda x, w: F.linear(x[0, :4], w).relu(), None),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_what_joins_a_linear_layer(graphs, name):
    function, expected = ACTIVATIONS[name]
    assert_alike(function, torch.randn(2, 20, 4), torch.randn(4, 4))
    assert [args[-1] for args in arguments_of("linear_activation", graphs)] == [expected] * bool(expected)


def rms(x, weight, scale=2.0):
    return F.normalize(x, dim=1) * scale * weight


NORMS = {
    "group": (lambda x, w: F.silu(F.group_norm(x, 2, w.flatten()), inplace=True), ["group_norm_silu"]),
    "group for two": (lambda x, w: (F.silu(y := F.group_norm(x, 2)), y), []),
    "rms": (lambda x, w: F.silu(rms(x, w) + 0), ["channel_rms_norm_silu"]),
    "rms with a bias": (lambda x, w: F.silu(w + rms(x, w)), ["channel_rms_norm_silu"]),
    "rms in fp32": (lambda x, w: F.silu(F.normalize(x.half().float()).half() * 2.0), ["channel_rms_norm_silu"]),
    "other scale": (lambda x, w: F.silu(rms(x, w, 3.0)), []),
    "other dimension": (lambda x, w: F.silu(F.normalize(x, dim=2) * 2.0), []),
    "weight along the width": (lambda x, w: F.silu(rms(x, w.flatten())), []),
    "scaled after the bias": (lambda x, w: F.silu((rms(x, w, 1.0) + w) * 2.0), []),
}


@pytest.mark.parametrize("name", NORMS)
def test_what_joins_a_norm(graphs, name):
    function, expected = NORMS[name]
    assert_alike(function, torch.randn(2, 4, 4, 4), torch.randn(4, 1, 1))
    assert sites_in(graphs) == expected


def block_of(model):
    """A residual block and an upsampler of one of diffusers' VAEs, and its input's frames."""
    pytest.importorskip("diffusers")
    if model == "sdxl":
        from diffusers.models.unets.unet_2d_blocks import UpDecoderBlock2D

        return UpDecoderBlock2D(8, 4, resnet_groups=2), ()
    if model == "hunyuan":
        from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoUpBlock3D

        return HunyuanVideoUpBlock3D(8, 4, resnet_groups=2), (3,)
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanUpBlock

    return WanUpBlock(8, 4, num_res_blocks=0, upsample_mode="upsample2d"), (3,)


@pytest.mark.parametrize(
    ("model", "norm", "upsampling"),
    [
        ("sdxl", "group_norm_silu", ((1, 1), (1, 1), "zeros", (2, 2), False)),
        ("hunyuan", "group_norm_silu", ((1, 1, 1), (0, 1, 1), "replicate", (2, 2, 2), False)),
        ("wan", "channel_rms_norm_silu", ((1, 1), (1, 1), "zeros", (2, 2), False)),
    ],
)
def test_the_blocks_of_vaes_at_every_size(graphs, model, norm, upsampling):
    block, frames = block_of(model)
    function = compiled(block.eval(), dynamic=True, keep_strides=False)
    for size in [(6, 7), (9, 5)]:
        x = torch.randn(1, 8, *frames, *size)
        torch.testing.assert_close(function(x), block(x), check_stride=True, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1
    assert sites_in(graphs).count(norm) == 2
    assert sum(each[-1] for each in arguments_in(graphs)) == 1
    assert arguments_in(graphs)[-1] == upsampling


def copies_before_sites(graphs):
    sites = [node for node in graphs[0].graph.nodes if str(node.target) == "amdtune.serve.default"]
    return [sum("clone" in str(each.target) for each in site.args[0]) for site in sites]


@pytest.mark.parametrize(("change", "copies"), [(lambda y: None, [2, 0, 0]), (lambda y: y[0].neg_(), [2, 1, 1])])
def test_one_site_feeds_the_next_without_a_copy_unless_the_model_steps_in(graphs, change, copies):
    def function(x, w):
        y = (x + conv(x, w, 1)) / 1.0
        change(y)
        return conv(F.silu(F.group_norm(y.contiguous(), 2)), w, 1) + y

    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3) / 6, keep_strides=False)
    assert copies_before_sites(graphs) == copies


def readers_of(verb, graphs):
    (node,) = (node for node in graphs[0].graph.nodes if str(node.target).startswith(f"aten.{verb}.") and node.users)
    return [str(user.target).split(".")[1] for user in node.users]


def test_an_image_with_several_readers_is_written_once(graphs):
    def function(x, w):
        y = x.tanh()
        return conv(y, w, 1) + y, y.flatten(1), F.silu(F.group_norm(y, 2))

    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), keep_strides=False)
    assert readers_of("tanh", graphs) == ["clone"]
    assert len({node.args[0][0] for node in graphs[0].graph.nodes if "serve" in str(node.target)}) == 1


@pytest.mark.parametrize("image", [torch.tanh, lambda x: x[:, :, 1:], lambda x: x.chunk(2)[0], torch.Tensor.neg_])
def test_a_change_to_a_shared_image_reaches_all_its_names(graphs, image):
    def function(x, w):
        y = image(x)
        before = conv(y, w, 1) + y
        x.mul_(2), y.add_(1)
        return before, conv(y, w, 1) + y, y.view(len(y), 4, -1)

    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), keep_strides=False)


def test_inductor_s_convolution_passes_channels_last_from_site_to_site(graphs):
    def function(x, w):
        y = conv(F.silu(F.group_norm(x, 2)), w)
        return F.silu(F.group_norm(y, 2)), y.view(2, -1)

    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), keep_strides=False)
    (node,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    assert "serve" in str(node.args[0].target)
    assert sites_in(graphs) == ["group_norm_silu"] * 2


@pytest.mark.parametrize(("keep_strides", "sites"), [(True, ["layer_norm"]), (False, [])])
def test_a_norm_of_pixels_stays_with_inductor_in_channels_last(fakes, graphs, keep_strides, sites):
    fakes.add("layer_norm")
    function = lambda x, w: F.layer_norm(conv(x, w).flatten(2).mT, (4,))  # noqa: E731
    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), keep_strides=keep_strides)
    assert sites_in(graphs) == sites


# A residual counts for half a copy.
@pytest.mark.parametrize(("copy_seconds", "sites"), [(0.15, ["conv2d"]), (0.25, ["fused_conv"])])
def test_a_fusion_must_beat_the_plain_winner_and_the_passes_around_it(fakes, graphs, monkeypatch, copy_seconds, sites):
    x = torch.randn(2, 4, 6, 7)
    monkeypatch.setattr(worth, "seconds_to_copy_a_byte", lambda _: copy_seconds * STOCK_SECONDS / x.nbytes)
    fakes.add("conv2d", cost=0.2)
    assert_alike(CONVS["residual"][0], x, torch.randn(4, 4, 3, 3))
    assert sites_in(graphs) == sites


@pytest.mark.parametrize(("norm", "sites"), [(0.5, []), (0.1, ["group_norm"])])
def test_a_norm_alone_must_beat_what_inductor_makes_of_the_whole_run(fakes, graphs, monkeypatch, norm, sites):
    inductors = iter([fakes.add("gelu", fn=lambda *_: None, cost=0.3), lambda *_: None])
    monkeypatch.setattr(_private, "compile_alone", lambda *_: next(inductors))
    fakes.add("group_norm", cost=norm)
    assert_alike(lambda x: F.silu(F.group_norm(x, 2)), torch.randn(2, 4, 4, 4))
    assert sites_in(graphs) == sites


def test_a_small_call_borrows_from_a_large_one_that_comes_later(graphs, results):
    def function(x):
        return [F.silu(F.group_norm(each, 2)) for each in (x, x.repeat(1, 1, 2, 1))]

    assert_alike(function, torch.randn(2, 4, 20, 20))
    assert sites_in(graphs) == ["group_norm_silu"] * 2
    assert [entry.call.args[0].shape for entry in results_at(results).entries.values()] == [(2, 4, 40, 20)]


@pytest.mark.parametrize("options", [{"ops": ["conv2d"]}, {"ops": ["fused_conv"]}, {"skip_stock": ["conv2d"]}], ids=str)
def test_a_policy_on_the_convolution_holds_for_its_fusion(graphs, fused, options):
    assert_alike(CONVS["residual"][0], torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3), **options)
    assert fused["fused_conv"].calls == 0


def test_autocast_s_casts_come_before_a_fusion(graphs, device):
    function, x, w = CONVS["upsampled"][0], torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compiled(function)(x, w), function(x, w))
    assert sites_in(graphs) == ["fused_conv"]


def test_a_recorded_fusion_is_tuned_offline_and_then_found(graphs, cli, results):
    args = torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3)
    assert_alike(CONVS["residual"][0], *args, on_miss="record")
    assert sites_in(graphs) == ["conv2d"]
    assert "fused_conv" in cli("show", results)[0]


def test_the_functions_of_amdtune_are_found_again(graphs):
    def function(x, w):
        y = functional.channel_rms_norm_silu(functional.group_norm_silu(x, 2), w[0, :, 0, 0])
        return functional.fused_conv(
            y, w, padding=[(2, 0), 1], padding_mode="replicate", upsample=2, residual=x[:, :, :1, :1]
        )

    assert_alike(function, torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3))
    assert sites_in(graphs) == ["group_norm_silu", "channel_rms_norm_silu", "fused_conv"]
    assert arguments_in(graphs) == [((2, 1), (0, 1), "replicate", (2, 2), True)]
