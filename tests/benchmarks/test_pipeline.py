"""A whole SDXL image: one line on the pipeline, against stock and against its parts decorated by hand."""

import copy
from functools import partial

import pytest
import torch

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import workloads
from tests.benchmarks.images import image_error

pytestmark = pytest.mark.gpu

POLICY = {"graph": True, "keep_strides": False}
MOST_IMAGES = 25


def twin_of(pipeline):
    """It shares the UNet's weights."""
    twin = copy.copy(pipeline)
    twin.unet, twin.vae = copy.copy(pipeline.unet), copy.deepcopy(pipeline.vae)
    return twin


def test_one_line(in_turn, figures):
    stock, kwargs = workloads.sdxl_pipeline()
    one_line, by_hand = amdtune.tuned(twin_of(stock), **POLICY), twin_of(stock)
    parts = [amdtune.tuned(part, **POLICY) for part in (by_hand.unet, by_hand.vae.decoder)]
    pipelines, images, seconds = {"stock": stock, "one line": one_line, "by hand": by_hand}, {}, {}

    def run(side, **changes):
        job = partial(pipelines[side], **kwargs | changes, generator=torch.Generator().manual_seed(0))
        result, seconds[side] = timing.time_once(stock.device, job)
        images[side] = result.images.float()
        return seconds[side]

    for side, decorated in [("one line", [one_line]), ("by hand", parts), ("stock", [])]:
        for _ in range(MOST_IMAGES):
            run(side, num_inference_steps=1)
            if all(call.form for each in decorated for call in amdtune.report(each).whole_calls):
                break
        run(side, num_inference_steps=2)
        print(*map(amdtune.report, decorated), sep="\n")
    speed = in_turn({side: partial(run, side) for side in pipelines}, rounds=5)
    for side, image in images.items():
        error = image_error(image, images["stock"])
        ratios = {"over_stock": speed(side, "stock"), "over_by_hand": speed(side, "by hand")}
        figures("an SDXL image of 20 steps", side, last_s=seconds[side], **ratios, error=error)
        assert error < 0.1
