"""The code on the pages for users runs as it is written. Small models stand in for those that it would download."""

import re

import pytest
import torch

import amdtune
from tests.fakes import ROOT


def run_page(name):
    names, page = {}, ROOT / "docs" / name
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


@pytest.fixture
def small_models(monkeypatch):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(c + end for c in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")),
    ]
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=16
    )
    sizes = {"vocab_size": len(words), "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1}
    blocks = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        cross_attention_dim=8,
        attention_head_dim=2,
        **blocks,
    )
    pipe = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**blocks),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(intermediate_size=8, **sizes)),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda _, torch_dtype: pipe.to(torch_dtype))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)


@pytest.mark.usefixtures("fakes", "small_models")
def test_the_recipes_tune_what_they_say():
    names = run_page("recipes.md")
    for name, op in [("pipe", "group_norm"), ("model", "layer_norm"), ("encoder", "linear"), ("step", "conv2d")]:
        assert op in {row.op for row in amdtune.report(names[name]).rows if row.backend}, name
    assert any("backward" in row.op for row in amdtune.report(names["step"]).rows)
    assert amdtune.report(names["encoder"]).time_tuning == 0
    assert torch.isfinite(names["answers"][-1]).all()


@pytest.mark.usefixtures("fakes")
@pytest.mark.parametrize(
    ("page", "printed"),
    [("troubleshooting.md", "conv2d stock"), ("compare.md", "Error: none, the outputs are identical")],
)
def test_the_other_pages(page, printed, capsys):
    run_page(page)
    assert printed in capsys.readouterr().out
