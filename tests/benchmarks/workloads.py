"""The model suite that amdtune's speed is judged on.

Real architectures with seeded random weights, so nothing is downloaded.
Needs torch, transformers and diffusers. `build(name)` gives (module, args, kwargs).
"""

import torch


def _opt_125m(dtype):
    import transformers as tf

    model = tf.OPTForCausalLM(tf.OPTConfig())
    return model, (), {"input_ids": torch.randint(50000, (8, 128)), "use_cache": False}


def _llama_1b(tokens):
    def make(dtype):
        import transformers as tf

        config = tf.LlamaConfig(
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=128256,
            max_position_embeddings=16384,
        )
        kwargs = {"input_ids": torch.randint(128000, (1, tokens)), "use_cache": False, "logits_to_keep": 1}
        return tf.LlamaForCausalLM(config), (), kwargs

    return make


def _resnet50(dtype):
    import transformers as tf

    return tf.ResNetForImageClassification(tf.ResNetConfig()), (torch.randn(64, 3, 224, 224, dtype=dtype),), {}


def _sdxl_vae(dtype):
    import diffusers

    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=4,
    )
    return vae.decoder, (torch.randn(1, 4, 128, 128, dtype=dtype),), {}


def _sd15_unet(dtype):
    import diffusers

    unet = diffusers.UNet2DConditionModel(cross_attention_dim=768, sample_size=64)
    args = (torch.randn(8, 4, 64, 64, dtype=dtype), torch.tensor([500]), torch.randn(8, 77, 768, dtype=dtype))
    return unet, args, {}


def _hunyuan_vae(dtype):
    import diffusers

    return diffusers.AutoencoderKLHunyuanVideo().decoder, (torch.randn(1, 16, 5, 32, 32, dtype=dtype),), {}


class _Decode(torch.nn.Module):
    def __init__(self, vae):
        super().__init__()
        self.vae = vae

    def forward(self, latents):
        return self.vae.decode(latents).sample


def _wan_vae(dtype):
    import diffusers

    return _Decode(diffusers.AutoencoderKLWan()), (torch.randn(1, 16, 3, 60, 104, dtype=dtype),), {}


def _flux_blocks(dtype):
    import diffusers

    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    kwargs = {
        "hidden_states": torch.randn(1, 4096, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, 512, 4096, dtype=dtype),
        "pooled_projections": torch.randn(1, 768, dtype=dtype),
        "timestep": torch.tensor([0.5], dtype=dtype),
        "img_ids": torch.randint(64, (4096, 3)).to(dtype),
        "txt_ids": torch.zeros(512, 3, dtype=dtype),
    }
    return model, (), kwargs


SUITE = {
    "opt-125m": (_opt_125m, torch.float16),
    "llama-1b-token": (_llama_1b(1), torch.bfloat16),
    "llama-1b-prefill": (_llama_1b(8192), torch.bfloat16),
    "resnet50": (_resnet50, torch.float16),
    "sdxl-vae": (_sdxl_vae, torch.bfloat16),
    "sd15-unet": (_sd15_unet, torch.float16),
    "hunyuan-vae": (_hunyuan_vae, torch.bfloat16),
    "wan-vae": (_wan_vae, torch.bfloat16),
    "flux-blocks": (_flux_blocks, torch.bfloat16),
}


def _hifi_gan(dtype):
    import transformers as tf

    config = tf.SpeechT5HifiGanConfig(upsample_rates=(8, 8, 2, 2), upsample_kernel_sizes=(16, 16, 4, 4))
    vocoder = tf.SpeechT5HifiGan(config)
    for layer in vocoder.modules():  # with transformers' small weights, the sound would fade to nothing
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return vocoder, (torch.randn(8, 800, 80, dtype=dtype),), {}


def _small_moe(dtype):
    import transformers as tf

    config = tf.MixtralConfig(
        hidden_size=1024, intermediate_size=2048, num_hidden_layers=6, num_attention_heads=16, num_key_value_heads=4
    )
    config._experts_implementation = "grouped_mm"
    kwargs = {"input_ids": torch.randint(32000, (8, 2048)), "use_cache": False, "logits_to_keep": 1}
    return tf.MixtralForCausalLM(config), (), kwargs


def _vit_base(dtype):
    import transformers as tf

    return tf.ViTModel(tf.ViTConfig()), (torch.randn(8, 3, 224, 224, dtype=dtype),), {}


MORE = {
    "hifi-gan": (_hifi_gan, torch.float16),
    "small-moe": (_small_moe, torch.bfloat16),
    "vit-base": (_vit_base, torch.float16),
}


class _Lora(torch.nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora_step(batch=4, device="cuda"):
    """One step of training a LoRA in fp32 on the attention of a frozen sd15-unet, under autocast. It gives the loss."""
    unet, (latents, timestep, text), _ = build("sd15-unet", device)
    unet.requires_grad_(False).train()
    for block in [each for each in unet.modules() if hasattr(each, "to_q")]:
        block.to_q, block.to_k, block.to_v = map(_Lora, (block.to_q, block.to_k, block.to_v))
        block.to_out[0] = _Lora(block.to_out[0])
    optimizer = torch.optim.AdamW([each for each in unet.parameters() if each.requires_grad], 1e-5)
    noise = torch.randn_like(latents[:batch], dtype=torch.float32)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = (unet(latents[:batch], timestep, text[:batch]).sample.float() - noise).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def vae_step(side=1024, device="cuda"):
    """One step of training the SDXL VAE's decoder, on an image of this side. It gives the loss."""
    model, (latents,), _ = build("sdxl-vae", device)
    latents = latents[..., : side // 8, : side // 8].contiguous()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = model(latents).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def build(name, device="cuda"):
    make, dtype = (SUITE | MORE)[name]
    torch.manual_seed(0)
    with torch.device(device):
        module, args, kwargs = make(dtype)
    return module.to(dtype).eval(), args, kwargs


def sdxl_pipeline(device="cuda", dtype=torch.float16):
    """Gives (pipeline, kwargs) for one SDXL image of 20 steps. It is 1024 by 1024, unless `height` and `width` say."""
    import diffusers

    torch.manual_seed(0)
    with torch.device(device):
        unet = diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            transformer_layers_per_block=(1, 2, 10),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=1024,
            force_upcast=False,
        )
        prompt, pooled = torch.randn(2, 1, 77, 2048, dtype=dtype), torch.randn(2, 1, 1280, dtype=dtype)
    pipeline = diffusers.StableDiffusionXLPipeline(
        vae=vae.to(dtype).eval(),
        unet=unet.to(dtype).eval(),
        scheduler=diffusers.EulerDiscreteScheduler(),
        text_encoder=None,
        text_encoder_2=None,
        tokenizer=None,
        tokenizer_2=None,
        add_watermarker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    kwargs = {
        "prompt_embeds": prompt[0],
        "negative_prompt_embeds": prompt[1],
        "pooled_prompt_embeds": pooled[0],
        "negative_pooled_prompt_embeds": pooled[1],
        "num_inference_steps": 20,
        "output_type": "pt",
    }
    return pipeline, kwargs
