"""A program that knows nothing of amdtune: it runs a model on a worker thread, as most servers do.

Usage: serve.py opt-125m | sdxl-vae. The weights are random. Without a GPU, the model and its input are cut down.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

on_gpu = torch.cuda.is_available()


def opt_125m():
    from transformers import OPTConfig, OPTForCausalLM

    config = OPTConfig() if on_gpu else OPTConfig(num_hidden_layers=1, ffn_dim=256, vocab_size=512)
    model, tokens = OPTForCausalLM(config).half().eval(), torch.randint(512, (8, 128) if on_gpu else (2, 16))
    return lambda: model(tokens, use_cache=False).logits


def sdxl_vae():
    from diffusers import AutoencoderKL

    channels, side = ((128, 256, 512, 512), 128) if on_gpu else ((32, 32), 8)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * len(channels),
        "up_block_types": ["UpDecoderBlock2D"] * len(channels),
    }
    decoder = AutoencoderKL(**blocks, block_out_channels=channels, layers_per_block=2).decoder.bfloat16().eval()
    latents = torch.randn(1, 4, side, side, dtype=torch.bfloat16)
    return lambda: decoder(latents)


@torch.inference_mode()
def seconds(request):
    began = time.perf_counter()
    request().flatten()[0].item()  # waits for the GPU
    return time.perf_counter() - began


with torch.device("cuda" if on_gpu else "cpu"):
    request = {"opt-125m": opt_125m, "sdxl-vae": sdxl_vae}[sys.argv[1]]()
with ThreadPoolExecutor(1) as worker:
    times = list(worker.map(seconds, [request] * 25))
print(f"{statistics.median(times) * 1e3:.2f} ms a request")
