"""What needs a process of its own: first calls, and torch.compile."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import workloads

HOST_BOUND = ("opt-125m", "llama-1b-token", "sd15-unet")
_IMPORTED_BEFOREHAND = [__name__, "transformers.models.llama.modeling_llama", "diffusers.models.autoencoders"]

_calls = {}  # by form, in a process that has made a first call


def rounds_for(name):
    """More where a call's time follows the host's speed, which drifts."""
    return 61 if name in (*HOST_BOUND, "resnet50") else 15


def new_process():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the imports ask for a GPU, and any other way spoils a fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_BEFOREHAND)
    return ProcessPoolExecutor(1, context)


def seconds_of(function, *args, **kwargs):
    return timing.time_whole_call(partial(function, *args, **kwargs))[1]


@torch.inference_mode()
def _seconds(form):
    return seconds_of(_calls[form])


def first_call(name, form, environment):
    """Returns its seconds, and how many races the tuner ran."""
    os.environ.update(environment)
    timers, timer_for = [], timing.timer_for
    timing.timer_for = lambda *args: timers.append(args) or timer_for(*args)
    model, args, kwargs = workloads.build(name)
    _calls["stock"] = partial(model, *args, **kwargs)
    if form == "tuned":
        model = amdtune.tuned(model)
    elif form == "compile":
        model = torch.compile(model, mode="reduce-overhead" if name in HOST_BOUND else None)
    _calls[form] = partial(model, *args, **kwargs)
    seconds = _seconds(form)
    torch.cuda.empty_cache()
    return seconds, len(timers)


def speed_up_of_compiled(name):
    """In the process that compiled the model."""
    ratios = [_seconds("stock") / _seconds("compile") for _ in range(3 + rounds_for(name))]
    return statistics.median(ratios[3:])
