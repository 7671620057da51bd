"""Stable Diffusion with few weights, which are random."""

import pytest
import torch

WORDS = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>"))]
TEXT = {"vocab_size": len(WORDS), "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1}


def small_pipeline():
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    blocks = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
    kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**blocks).eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(intermediate_size=8, **TEXT)).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=8, attention_head_dim=2, **kinds, **blocks).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
