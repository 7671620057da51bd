"""New processes, and first calls in them."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import torch

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import workloads

_HOST_BOUND = ("opt-125m", "llama-1b-token", "sd15-unet", "resnet50")
_IMPORTED_BEFOREHAND = [__name__, "transformers.models.llama.modeling_llama", "diffusers.models.autoencoders"]


def rounds_for(name):
    """More where a call's time follows the host's speed, which drifts."""
    return 61 if name in _HOST_BOUND else 15


def new_process():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the imports ask for a GPU, and any other way spoils a fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_BEFOREHAND)
    return ProcessPoolExecutor(1, context)


@contextlib.contextmanager
def on_one_core():
    """For processes that are compared. On a shared host, one core can be half as fast as the next."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        for thread in psutil.Process().threads():  # new ones have inherited the core
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def seconds_of(function, *args, **kwargs):
    return timing.time_whole_call(partial(function, *args, **kwargs))[1]


def first_call(name, form, environment):
    """Returns its seconds, and how many races the tuner ran."""
    os.environ.update(environment)
    timers, timer_for = [], timing.timer_for
    timing.timer_for = lambda *args: timers.append(args) or timer_for(*args)
    model, args, kwargs = workloads.build(name)
    if form == "tuned":
        model = amdtune.tuned(model)
    with torch.inference_mode():
        return seconds_of(model, *args, **kwargs), len(timers)
