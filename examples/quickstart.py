"""Tune an image decoder, on the GPU if there is one, and compare it with stock PyTorch."""

import statistics
import time

import torch
from torch import nn

import amdtune


def decoder() -> nn.Module:
    """The shape of a diffusion model's VAE: convolutions, group norms and upsampling."""
    layers: list[nn.Module] = [nn.Conv2d(4, 128, 3, padding=1)]
    for _ in range(2):
        layers += [nn.GroupNorm(32, 128), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(128, 128, 3, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))


def seconds(run) -> float:
    began = time.perf_counter()
    run().sum().item()  # waits for the GPU
    return time.perf_counter() - began


@torch.inference_mode()
def main() -> None:
    device, side = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 12)
    model = decoder().to(device, torch.float16)
    latents = torch.randn(1, 4, side, side, device=device, dtype=torch.float16)
    scope = amdtune.tuned()

    def stock():
        return model(latents)

    def tuned():
        with scope:
            return model(latents)

    expected = stock()
    print(f"First tuned call on {device}: {seconds(tuned):.1f} s")
    rounds = [(seconds(stock), seconds(tuned)) for _ in range(7)]
    stock_time, tuned_time = map(statistics.median, zip(*rounds, strict=True))
    difference = (tuned() - expected).abs().max() / expected.abs().max()
    print(scope.report())
    print(f"stock {stock_time * 1e3:.2f} ms, tuned {tuned_time * 1e3:.2f} ms: {stock_time / tuned_time:.2f}x")
    print(f"largest difference: {difference:.1e} of the output's scale")


if __name__ == "__main__":
    main()
