"""ComfyUI's own models with random weights. Each function gives a model, and the job that its node runs on it.

Without a GPU they are small, which tries the benchmarks out and measures nothing of interest.
"""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
PIXELS, STEPS = (1024, 4) if ON_GPU else (128, 2)


def randomised(module):
    """ComfyUI's layers start with whatever was in memory."""
    torch.manual_seed(0)
    for name, weight in module.to(DEVICE).named_parameters():
        mean, spread = (0, weight[0].numel() ** -0.5) if weight.ndim > 1 else (name.endswith("weight"), 0.05)
        weight.data.normal_(mean, spread)
    return module


def patcher_of(module):
    from comfy.model_patcher import ModelPatcher

    return ModelPatcher(module, DEVICE, torch.device("cpu"))


def vae():
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.sd import VAE

    coder = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "num_res_blocks": 2}
    config = {"ddconfig": coder | {"ch": 128 if ON_GPU else 32, "ch_mult": [1, 2, 4, 4], "attn_resolutions": []}}
    state = randomised(AutoencoderKL(**config, embed_dim=4)).state_dict()
    made = VAE(state, config={"params": config | {"embed_dim": 4}}, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    latents = torch.randn(1, 4, PIXELS // 8, PIXELS // 8)
    return made, lambda vae: vae.decode(latents)


def sdxl():
    from comfy.sample import sample
    from comfy.supported_models import SDXL

    few, many = (2, 10) if ON_GPU else (1, 1)
    unet = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320 if ON_GPU else 64}
    unet |= {"num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "num_classes": "sequential", "legacy": False}
    unet |= {"transformer_depth": [0, 0, few, few, many, many], "transformer_depth_middle": many}
    unet |= {"transformer_depth_output": [0] * 3 + [few] * 3 + [many] * 3, "use_spatial_transformer": True}
    config = SDXL(SDXL.unet_config | unet)
    config.set_inference_dtype(torch.float16 if ON_GPU else torch.float32, None)
    made = patcher_of(randomised(config.get_model({}, device=DEVICE)))
    prompts = [[[torch.randn(1, 77, 2048), {"pooled_output": torch.randn(1, 1280)}]] for _ in range(2)]
    noise = torch.randn(4, 4, PIXELS // 8, PIXELS // 8)

    def job(model, images=1):
        start = noise[:images]
        return sample(model, start, STEPS, 2.0, "euler", "normal", *prompts, 0 * start, disable_pbar=True)

    return made, job


def esrgan():
    from comfy.utils import tiled_scale
    from spandrel import ModelLoader
    from spandrel.architectures.ESRGAN import ESRGAN

    torch.manual_seed(0)
    made = ModelLoader().load_from_state_dict(ESRGAN(num_blocks=23 if ON_GPU else 1).state_dict()).eval().to(DEVICE)
    tile = 256 if ON_GPU else 48  # stock needs 12 GB for one of 512, so on a small card ComfyUI halves it
    image = torch.rand(1, tile, tile, 3)
    for weight in made.model.parameters():  # or the image would be nearly flat
        weight.data *= 2

    def job(model):
        return tiled_scale(image.movedim(-1, -3).to(DEVICE), model, tile, tile, overlap=32, upscale_amount=model.scale)

    return made, job
