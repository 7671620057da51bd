"""Objects that hold modules, and models that are not entered through `forward`."""

import copy
import dataclasses
import types
from operator import methodcaller

import pytest
import torch
from torch import nn

import amdtune
from tests.scope.test_stays_itself import duplicates, intercepted, no_gradients, record, x  # noqa: F401
from tests.small_pipeline import small_pipeline


def ops_seen_by(decorated):
    return {row.op for row in amdtune.report(decorated).rows}


def whole_calls_of(decorated):
    return [each.callable for each in amdtune.report(decorated).whole_calls]


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(8, 4), nn.Linear(4, 8)

    def encode(self, x):
        return self.down(x)

    def decode(self, z):
        return self.up(z)

    def encode_text(self, text):
        return self(torch.ones(len(text), 8))

    def forward(self, x):
        return self.decode(self.encode(x))


class Pipeline:
    def __init__(self):
        self.codec, self.stages = Codec(), {"last": [nn.GELU()]}

    def __call__(self, x):
        return self.stages["last"][0](self.codec.decode(self.codec.encode(x)))


@dataclasses.dataclass(slots=True)
class Slotted:
    model: nn.Module


@pytest.mark.parametrize("make", [lambda: amdtune.tuned(Codec()), lambda: amdtune.tuned(type("C", (Codec,), {}))()])
def test_each_way_into_a_module_is_one_whole_call(fakes, make):
    codec = make()
    codec.encode_text("abc")
    assert whole_calls_of(codec) == ["Codec.forward"]
    codec.decode(z=codec.encode(x))
    assert whole_calls_of(codec.decode) == ["Codec.forward", "Codec.encode", "Codec.decode"]


def test_each_component_has_its_own_verdict(fakes):
    pipe = Pipeline()
    expected = pipe(x)
    assert amdtune.tuned(pipe) is pipe
    assert torch.equal(pipe(x), expected)
    assert whole_calls_of(pipe) == ["Codec.encode", "Codec.decode", "GELU.forward"]


@duplicates
def test_a_pipeline_and_its_copies_tune_a_replaced_component_unless_it_has_a_policy(duplicate):
    original = record(Pipeline())
    for pipe in duplicate(original), original:
        pipe.codec = Codec()
        assert intercepted(pipe) == 3
        pipe.codec = amdtune.tuned(pipe.codec, backends=["stock"])
        assert intercepted(pipe) == 1


@pytest.mark.parametrize(
    "hold",
    [Slotted, lambda m: [m], lambda m: types.SimpleNamespace(inner=Slotted(m)), lambda m: nn.ModuleDict({"m": m})],
)
def test_any_holder_will_do(hold):
    holder = hold(model := nn.Linear(8, 8))
    assert record(holder) is holder
    assert intercepted(holder, model) == 1


def test_a_decorated_modules_class_is_found_where_the_plain_one_is_listed():
    kind = type(amdtune.tuned(Codec()))
    assert {Codec: "found"}[kind] == "found"
    assert kind in (nn.Linear, Codec)
    assert kind not in (nn.Module, type("Codec", (kind,), {}), None)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_diffusers_pipeline_is_still_one(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks).eval()

    def image_from(pipe):
        return pipe(num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="np").images

    expected = image_from(diffusers.DDPMPipeline(copy.deepcopy(unet), diffusers.DDIMScheduler()))
    pipe = record(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))
    pipe.scheduler = diffusers.DDIMScheduler()
    assert (image_from(pipe.to("cpu")) == expected).all()
    assert "conv2d" in ops_seen_by(pipe)
    assert diffusers.DDIMPipeline.from_pipe(pipe).unet is unet
    pipe.save_pretrained(tmp_path / "saved")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved")
    assert type(loaded) is diffusers.DDPMPipeline
    torch.testing.assert_close(image_from(loaded), expected)


def add_lora(pipe):
    generator, state = torch.Generator().manual_seed(1), {}
    for name in (name for name, _ in pipe.unet.named_modules() if name.endswith("to_v")):
        down, up = torch.randn(2, 2, 8, generator=generator)
        state |= {f"unet.{name}.lora_A.weight": down, f"unet.{name}.lora_B.weight": up.T}
    pipe.load_lora_weights(state)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param([add_lora, methodcaller("fuse_lora", lora_scale=0.5)], id="lora"),
        pytest.param([methodcaller("enable_model_cpu_offload"), add_lora], marks=pytest.mark.gpu, id="offload"),
        pytest.param([methodcaller("enable_sequential_cpu_offload")], marks=pytest.mark.gpu, id="sequential offload"),
    ],
)
def test_a_pipeline_that_has_run_follows_later_changes(changes, device):
    pytest.importorskip("peft")
    stock, pipe = small_pipeline().to(device), small_pipeline().to(device)
    amdtune.tuned(pipe, backends=["stock"], graph=True)
    steps = 20 if device.type == "cuda" else 2  # enough to replay a graph

    def image_from(pipe):
        return pipe("fog", num_inference_steps=steps, generator=torch.Generator().manual_seed(0), output_type="pt")[0]

    for change in [lambda _: None, *changes]:
        change(stock), change(pipe)
        torch.testing.assert_close(image_from(pipe), image_from(stock), atol=1e-3, rtol=0)
    assert {"UNet2DConditionModel.forward", "AutoencoderKL.decode", "CLIPTextModel.forward"} <= {*whole_calls_of(pipe)}


def test_a_vae_is_tuned_when_it_decodes():
    diffusers = pytest.importorskip("diffusers")
    vae, latents = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).eval(), torch.randn(1, 4, 8, 8)
    expected = vae.decode(latents).sample
    assert torch.equal(record(vae).decode(latents).sample, expected)
    assert {"conv2d", "group_norm"} <= ops_seen_by(vae)


@pytest.mark.parametrize("whole_class", [False, True])
def test_a_method_keeps_its_name_under_a_decorator_that_hides_it(whole_class):
    def hidden(method):
        return lambda *args: method(*args)

    class Codec(nn.Linear):
        encode, decode = hidden(nn.Linear.forward), hidden(lambda self, x: x @ self.weight)

    codec, x = amdtune.tuned(Codec)(8, 8) if whole_class else amdtune.tuned(Codec(8, 8)), torch.randn(2, 8)
    torch.testing.assert_close(codec.decode(codec.encode(x)), (x @ codec.weight.T + codec.bias) @ codec.weight)
    assert {*whole_calls_of(codec)} == {f"{Codec.__qualname__}.{name}" for name in ("encode", "decode")}


def test_a_class_s_limits_hold_when_its_decorated_instance_decodes(fakes):
    @amdtune.tuned(ops=["matmul"])
    class Codec(nn.Linear):
        def decode(self, x):
            return nn.functional.linear(x @ self.weight, self.weight)

    codec, admitted, barred = amdtune.tuned(Codec(8, 8)), fakes.add("matmul"), fakes.add("linear")
    with torch.no_grad():
        codec.decode(torch.randn(2, 8))
    assert admitted.calls > 0
    assert barred.calls == 0


def test_generate_reaches_the_encoder_and_each_step_is_still_a_whole_call(fakes):
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        vocab_size=64,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=16,
        begin_suppress_tokens=None,
    )
    model, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 8, 32)
    expected = model.generate(features, max_new_tokens=3)
    assert torch.equal(amdtune.tuned(model, on_miss="stock").generate(features, max_new_tokens=3), expected)
    assert "conv1d" in ops_seen_by(model)
    assert set(whole_calls_of(model)) == {"WhisperEncoder.forward", "WhisperForConditionalGeneration.forward"}
