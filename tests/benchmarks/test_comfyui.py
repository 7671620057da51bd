"""The nodes with their default settings, on ComfyUI's own model code, which is set up as it is on a Radeon."""

import gc
import os
import statistics
import sys
import time
from functools import partial

import pytest
import torch

import amdtune
from amdtune.backends import registry
from amdtune.integrations.comfyui import calls
from amdtune.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS
from amdtune.integrations.comfyui.status import report_text
from amdtune.intercept.stay import PROCESS_TALLY
from amdtune.tuning import timing
from amdtune.tuning.idle import PROGRAM
from tests.benchmarks import comfyui_models
from tests.benchmarks.comfyui_models import DEVICE, ON_GPU
from tests.benchmarks.images import image_error

pytestmark = pytest.mark.skipif("AMDTUNE_TEST_COMFYUI" not in os.environ, reason="needs AMDTUNE_TEST_COMFYUI")

TABLE, MOST_PROMPTS, ROUNDS = "ComfyUI as on a Radeon", 25, 7


@pytest.fixture(scope="module")
def comfy():
    """Its import flips a switch of torch's."""
    reduces = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    sys.path.append(os.path.abspath(os.environ["AMDTUNE_TEST_COMFYUI"]))
    import comfy.cli_args

    comfy.cli_args.args.cpu = not ON_GPU
    import comfy.sd

    yield comfy
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(reduces)


@pytest.fixture(autouse=True)
def as_on_a_radeon(comfy, monkeypatch):
    """MIOpen is off, there is no TF32, and the VAE's attention works in slices."""
    monkeypatch.setattr(torch.backends.cudnn if ON_GPU else torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(comfy.model_management, "pytorch_attention_enabled_vae", lambda: False)
    monkeypatch.setattr(PROGRAM, "whole_calls", [None])  # `settle` tunes, so that no thread disturbs a timing
    PROCESS_TALLY.races.clear()
    with torch.inference_mode():
        yield
    calls._entry.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr("amdtune.backends.triton.why_unusable", lambda _: "it is not installed")
    registry._why_built_in_unusable.cache_clear()
    yield
    registry._why_built_in_unusable.cache_clear()


def with_peak_GB(run):
    if not ON_GPU:
        return run(), None
    torch.cuda.reset_peak_memory_stats()
    return run(), torch.cuda.max_memory_allocated() / 1e9


def settle(prompt):
    """Prompts with a pause after each, until two in a row change nothing. Returns the seconds of the pauses."""
    paused, calm = 0.0, []
    while calm[-2:] != [True, True] and len(calm) < MOST_PROMPTS:
        prompt()
        began, queued = time.perf_counter(), amdtune.tune_pending(0)
        calm.append(amdtune.tune_pending() == queued and all(call.form for call in amdtune.report().whole_calls))
        paused += time.perf_counter() - began
    return paused


@pytest.fixture
def measure(comfy, in_turn, figures):
    def measure(row, node, model, job):
        kind = NODE_CLASS_MAPPINGS[node]
        (tuned,) = kind().tune(**dict.fromkeys(kind.INPUT_TYPES()["required"], model))
        prompts, seconds = {"stock": partial(job, model), "tuned": partial(job, tuned)}, []

        def timed(side):
            if node == "AmdtuneModel":  # a change between clones takes ComfyUI as long as a step
                comfy.model_management.load_models_gpu([model if side == "stock" else tuned])
            seconds.append((side, timing.time_once(DEVICE, prompts[side])[1]))
            return seconds[-1][1]

        expected, stock_peak = with_peak_GB(prompts["stock"])
        paused = settle(prompts["tuned"])
        speed = in_turn({side: partial(timed, side) for side in prompts}, ROUNDS)
        stock_ms = 1e3 * statistics.median(each for side, each in seconds if side == "stock")
        figures(TABLE, row, stock_ms=stock_ms, speed_up=speed("tuned", "stock"), tuning_s=paused)
        result, peak = with_peak_GB(prompts["tuned"])
        error = image_error(result, expected)
        figures(TABLE, row, error=error, stock_GB=stock_peak, tuned_GB=peak)
        print(report_text())
        assert error < 0.1

    return measure


def test_vae(measure):
    measure("VAE decode", "AmdtuneVAE", *comfyui_models.vae())


def test_vae_without_triton(without_triton, measure):
    measure("VAE decode, no Triton", "AmdtuneVAE", *comfyui_models.vae())


def test_esrgan(measure):
    measure("ESRGAN upscale", "AmdtuneUpscaleModel", *comfyui_models.esrgan())


def test_esrgan_without_triton(without_triton, measure):
    measure("ESRGAN upscale, no Triton", "AmdtuneUpscaleModel", *comfyui_models.esrgan())


@pytest.fixture(scope="module")
def sdxl(comfy):
    with torch.inference_mode():
        return comfyui_models.sdxl()


@pytest.fixture
def shared_results(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("AMDTUNE_PERSIST", str(tmp_path_factory.getbasetemp() / "sdxl.jsonl"))


@pytest.mark.usefixtures("shared_results")
@pytest.mark.parametrize("images", [1, 4])
@pytest.mark.parametrize("attention", ["sub_quad", "pytorch"])
def test_sdxl(attention, images, comfy, sdxl, measure, monkeypatch):
    """ComfyUI picks the first for RDNA2 and the RX 7600. With one image, a fast GPU mostly waits for the host."""
    module, (model, job) = comfy.ldm.modules.attention, sdxl
    monkeypatch.setattr(module, "optimized_attention", getattr(module, f"attention_{attention}"))
    row = f"SDXL sampling, {attention} attention, batch of {images}"
    measure(row, "AmdtuneModel", model, partial(job, images=images))
