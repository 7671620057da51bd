"""Real models keep their graphs, and follow the settings that their users change."""

import pytest
import torch

import amdtune
from tests.forms.graph.helpers import DEVICE, SETTLE, counting_replays, graphed, randn, settle, verdict

pytestmark = pytest.mark.usefixtures("gpu")


def follows(model, call, changes):
    """After each change, the first call is stock's, and a graph is back soon."""
    settle(call)
    for change in changes:
        before = call()
        change()
        first = call()
        amdtune.disable()
        expected = call()
        amdtune.enable()
        with counting_replays() as replays:
            later = [call() for _ in range(3)]
        torch.testing.assert_close([first, *later], [expected] * 4, atol=1e-4, rtol=1e-3)
        assert replays, amdtune.report(model).whole_calls
        assert not torch.allclose(before, expected, atol=1e-3)


def llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=100
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


def test_a_unet_follows_its_adapters_and_processors():
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), "style")

    class Scaling(diffusers.models.attention_processor.AttnProcessor2_0):
        strength = 1.0

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) * self.strength

    unet.set_attn_processor(processor := Scaling())
    unet, args = graphed(unet.to(DEVICE).eval()), (randn(1, 4, 8, 8), torch.ones(1, device=DEVICE), randn(1, 3, 8))
    changes = [
        lambda: unet.set_adapters(["style"], [0.2]),
        lambda: setattr(processor, "strength", 3.0),
        lambda: unet.register_to_config(center_input_sample=True),
    ]
    follows(unet, lambda: unet(*args).sample, changes)


def test_a_peft_model_follows_a_merge():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model, tokens = graphed(peft.get_peft_model(llama(), config).eval()), torch.arange(5, device=DEVICE)[None]

    def merge_and_change_head():
        model.merge_adapter()
        model.lm_head.weight.mul_(2)

    changes = [merge_and_change_head, model.base_model.disable_adapter_layers]
    follows(model, lambda: model(tokens, use_cache=False).logits, changes)


def test_generate_on_a_static_cache_is_replayed():
    model, prompt = llama(), torch.arange(1, 6, device=DEVICE)[None]
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "disable_compile": True}
    expected = model.generate(prompt, cache_implementation="static", **options)
    graphed(model)
    for _ in range(2):
        with counting_replays() as replays:
            assert torch.equal(model.generate(prompt, cache_implementation="static", **options), expected)
    assert len(replays) >= 20, amdtune.report(model).whole_calls


@pytest.mark.gpu
def test_a_triton_kernel_of_the_users_is_replayed_and_follows_its_grid():
    from tests.forms.graph.triton_kernel import add_one

    settings = {"blocks": 2}

    def stock(x):
        add_one[lambda _: (settings["blocks"],)](x)
        return x * 2

    function = graphed(stock)
    for _ in range(SETTLE):
        assert function(x := torch.zeros(3, device="cuda")).tolist() == [2, 2, 0]
        assert x.tolist() == [1, 1, 0]
    assert verdict(function).form == "graph"
    settings["blocks"] = 3
    assert function(torch.zeros(3, device="cuda")).tolist() == [2, 2, 2]
