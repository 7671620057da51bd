"""The VAEs as ComfyUI runs them on Windows and a Radeon: with no Triton, and with MIOpen or cuDNN switched off."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import amdtune
from amdtune.folders import cache_folder
from tests.benchmarks.processes import seconds_of
from tests.benchmarks.test_models import Workload, peak_memory

TABLE = "with no Triton and no MIOpen or cuDNN"
BACKENDS = ["torch", "hip"]
# The policy, and the attention that stock has. Most Radeons have no fused kernel for a head of 512.
SETTINGS = {
    "default": ({}, contextlib.nullcontext),
    "channels_last": ({"keep_strides": False}, contextlib.nullcontext),
    "math_attention": ({}, partial(sdpa_kernel, SDPBackend.MATH)),
}


@pytest.fixture(scope="module", params=["sdxl-vae", "hunyuan-vae"])
def vae(request, tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    workload = Workload(request.param, tmp_path_factory.mktemp("vae"))
    with torch.backends.cudnn.flags(enabled=False):
        yield workload
    vars(workload).clear()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("setting", SETTINGS)
def test_decode(vae, setting, versus, figures):
    """The first setting's wait includes compiling. The others share its binaries and its trials."""
    policy, attention = SETTINGS[setting]
    with attention():
        model = vae.settled(backends=BACKENDS, **policy)
        run = partial(vae.call, model)
        ours, stock = versus(run, vae.stock, rounds=5)
        error, stock_error = vae.error(run), vae.error(vae.stock)
        memory = peak_memory(run) / peak_memory(vae.stock)
    figures(
        TABLE, f"{vae.name}, {setting}", stock_ms=stock * 1e3, speed_up=stock / ours, memory_over_stock=memory,
        seconds_tuning=amdtune.report(model).time_tuning, error=error, stock_error=stock_error,
    )  # fmt: skip
    print(amdtune.report(model))
    assert error <= 2 * stock_error


def test_first_call_at_a_new_size(vae, benchmark, figures):
    model, binaries = vae.settled(backends=BACKENDS), cache_folder() / "hip"
    compiled, latents = set(binaries.iterdir()), vae.args[0][..., 3:, 7:].contiguous()
    with torch.inference_mode():
        stock = seconds_of(partial(vae.model, latents))
        ours = benchmark.pedantic(seconds_of, [partial(model, latents)], rounds=1)
    figures(TABLE, f"{vae.name}, first call at a new size", stock_ms=stock * 1e3, speed_up=stock / ours)
    assert set(binaries.iterdir()) == compiled
