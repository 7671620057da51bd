"""A person's day: a small card, sizes that keep changing, and a clock that starts at the first run.

Every job runs in a new process, with no results and no compiled kernel.
"""

import contextlib
import gc
import itertools
import operator
import os
import random
import statistics
import time

import pytest
import torch

import amdtune
from amdtune.tuning.idle import PROGRAM
from tests.benchmarks import processes, workloads
from tests.benchmarks.processes import seconds_of

pytestmark = pytest.mark.gpu

SIZES = [(1024, 1024), (896, 1152), (1216, 832), (768, 1344), (1152, 896), (832, 1216), (768, 768), (1000, 1000)]
SIZES += [(640, 1536), (1080, 920)]
DAY = SIZES[:1] + random.Random(0).sample(SIZES[1:] + 2 * SIZES, 29)
PAUSE = 3  # seconds in which a person looks at an image. They are spent only while "later" has calls to tune

_day = {}  # in a side's process


@pytest.fixture
def afresh(tmp_path_factory):
    """Starts a process, and returns what runs a job in it."""

    def start():
        folder, process = tmp_path_factory.mktemp("day"), processes_started.enter_context(processes.new_process())
        caches = {name: str(folder / name) for name in ("AMDTUNE_PERSIST", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")}
        process.submit(set_variables, caches)
        return process.submit

    with contextlib.ExitStack() as processes_started:
        yield start


def set_variables(variables):
    os.environ.update(variables)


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
    for size, row in benchmark.pedantic(afresh()(decode_on_a_small_card, how == "with").result, rounds=1).items():
        figures("the SDXL VAE in 8 GB", f"{how}, {size}", **row)


def load_pipeline(on_miss):
    pipeline, kwargs = workloads.sdxl_pipeline()
    _day.update(pipeline=amdtune.tuned(pipeline, on_miss=on_miss) if on_miss else pipeline, kwargs=kwargs)


def make_image(size, pause, is_first):
    """Returns its seconds. While the other sides have the GPU, this program counts as busy, and so tunes nothing."""
    pause *= bool(amdtune.tune_pending(0))
    PROGRAM.whole_calls.clear()
    time.sleep(pause)
    with contextlib.nullcontext() if is_first else processes.on_one_core():  # the first compiles on them all
        seconds = seconds_of(_day["pipeline"], **_day["kwargs"], height=size[0], width=size[1])
    PROGRAM.whole_calls.append(None)
    return seconds


def end_of_the_day():
    return f"{amdtune.report()}\nleft in the queue: {amdtune.tune_pending(0)}"


def test_a_day_of_sdxl_images(afresh, benchmark, figures):
    """Each side has a process. They take turns at each image, as a host's speed drifts."""
    sides = {name: afresh() for name in ("later", "stock", "tune")}
    for loading in [run(load_pipeline, None if name == "stock" else name) for name, run in sides.items()]:
        loading.result()
    seconds = {name: [] for name in sides}

    def day():
        for size in DAY:
            for name, run in sides.items():
                seconds[name].append(run(make_image, size, PAUSE if name == "later" else 0, not seconds[name]).result())
            print(size, *(f"{name} {each[-1]:.2f}" for name, each in seconds.items()))

    benchmark.pedantic(day, rounds=1)
    is_new = [size not in DAY[:number] for number, size in enumerate(DAY)]
    seen = [(size, each) for size, each, new in zip(DAY, seconds["stock"], is_new, strict=True) if not new]
    noise = max(max(a / b, b / a) for (size, a), (same, b) in itertools.combinations(seen, 2) if size == same)
    figures("30 SDXL images in 10 sizes", "stock", widest_ratio_at_one_size=noise)
    for name, mine in seconds.items():
        print(sides[name](end_of_the_day).result())
        ratios, waits = (list(map(compare, mine, seconds["stock"])) for compare in (operator.truediv, operator.sub))
        figures(
            "30 SDXL images in 10 sizes",
            name,
            first_s=mine[0],
            total_s=sum(mine),
            last_10_s=sum(mine[20:]),
            median_over_stock=statistics.median(ratios[1:]),
            worst_later_over_stock=max(ratios[1:]),
            most_added_at_a_new_size_s=max(itertools.compress(waits[1:], is_new[1:])),
        )
