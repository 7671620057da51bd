"""A person's day: a small card, sizes that keep changing, and a clock that starts at the first run.

Every job runs in a new process, with no results and no compiled kernel.
"""

import gc
import os
import random
import statistics
import time
from functools import partial

import pytest
import torch

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import processes, workloads

pytestmark = pytest.mark.gpu

SIZES = [(1024, 1024), (896, 1152), (1216, 832), (768, 1344), (1152, 896), (832, 1216), (768, 768), (1000, 1000)]
SIZES += [(640, 1536), (1080, 920)]
DAY = SIZES[:1] + random.Random(0).sample(SIZES[1:] + 2 * SIZES, 29)
PAUSE = 3  # seconds in which the person looks at an image. A host is slower after one, so every side has them


@pytest.fixture
def afresh(tmp_path_factory):
    def run(job, *args):
        folder = tmp_path_factory.mktemp("day")
        caches = {name: str(folder / name) for name in ("AMDTUNE_PERSIST", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")}
        with processes.new_process() as process:
            process.submit(set_variables, caches).result()
            return process.submit(job, *args).result()

    return run


def set_variables(variables):
    os.environ.update(variables)


def seconds_of(function, *args, **kwargs):
    return timing.time_whole_call(partial(function, *args, **kwargs))[1]


@torch.inference_mode()
def decode_on_a_small_card(in_a_block):
    torch.cuda.set_per_process_memory_fraction(8e9 / torch.cuda.get_device_properties(0).total_memory)
    stock, (example,), _ = workloads.build("sdxl-vae")
    scope, rows = amdtune.tuned(), {}

    def in_block(latents):
        with scope:
            return stock(latents)

    tuned = in_block if in_a_block else scope(stock.__call__)
    gc.disable()
    for height, width in SIZES[:2] + SIZES[6:8]:
        latents, peaks, first = torch.randn(1, 4, height // 8, width // 8).to(example), {}, {}
        for model in (stock, tuned):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            first[model], peaks[model] = seconds_of(model, latents), torch.cuda.max_memory_allocated()
        rounds = [(seconds_of(stock, latents), seconds_of(tuned, latents)) for _ in range(9)]
        expected = stock(latents).float()
        assert (tuned(latents) - expected).abs().max() < 0.1 * expected.abs().max()
        del expected
        rows[f"{height}x{width}"] = {
            "wait_s": first[tuned] + rounds[0][1] - 2 * rounds[-1][1],
            "peak_over_stock": peaks[tuned] / peaks[stock],
            "held_MiB": (torch.cuda.memory_allocated() - before) / 2**20,
            "speed_up": statistics.median(theirs / ours for theirs, ours in rounds[2:]),
        }
    print(scope.report())
    return rows


@pytest.mark.parametrize("how", ["decorator", "with"])
def test_the_vae_on_a_small_card(how, afresh, benchmark, figures):
    for size, row in benchmark.pedantic(afresh, (decode_on_a_small_card, how == "with"), rounds=1).items():
        figures("the SDXL VAE in 8 GB", f"{how}, {size}", **row)


def make_images(policy, sizes, pause):
    """Returns the seconds of each."""
    pipeline, kwargs = workloads.sdxl_pipeline()
    if policy is not None:
        pipeline = amdtune.tuned(pipeline, **policy)
    seconds = []
    for height, width in sizes:
        seconds.append(seconds_of(pipeline, **kwargs, height=height, width=width))
        time.sleep(pause)
    if policy is not None:
        print(amdtune.report(pipeline), "left:", amdtune.tune_pending(0))
    print(policy, *(f"{each:.2f}" for each in seconds))
    return seconds


@pytest.fixture(scope="module")
def stock_day():
    return []


@pytest.mark.parametrize("on_miss", ["tune", "later"])
def test_a_day_of_sdxl_images(on_miss, stock_day, afresh, benchmark, figures):
    stock_day[:] = stock_day or afresh(make_images, None, DAY, PAUSE)
    ours = benchmark.pedantic(afresh, (make_images, {"on_miss": on_miss}, DAY, PAUSE), rounds=1)
    ratios = [mine / theirs for mine, theirs in zip(ours, stock_day, strict=True)]
    for row, seconds in [("stock", stock_day), (on_miss, ours)]:
        figures(
            "30 SDXL images in 10 sizes", row, first_s=seconds[0], total_s=sum(seconds), last_10_s=sum(seconds[20:])
        )
    figures("30 SDXL images in 10 sizes", on_miss, first_over_stock=ratios[0], worst_later_over_stock=max(ratios[1:]))
