"""First calls, each in a process of its own."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import workloads

HOST_BOUND = ("opt-125m", "llama-1b-token", "sd15-unet")
_IMPORTED_BEFOREHAND = [__name__, "transformers.models.llama.modeling_llama", "diffusers.models.autoencoders"]


def compiled(name, model):
    return torch.compile(model, mode="reduce-overhead" if name in HOST_BOUND else None)


def in_new_processes(count=1):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_BEFOREHAND)
    return ProcessPoolExecutor(count, context)


def first_call(name, form, environment):
    """Returns its seconds, and how many timings the tuner made."""
    os.environ.update(environment)
    timers, timer_for = [], timing.timer_for
    timing.timer_for = lambda *args: timers.append(args) or timer_for(*args)
    model, args, kwargs = workloads.build(name)
    model = {"stock": lambda: model, "tuned": lambda: amdtune.tuned(model), "compile": lambda: compiled(name, model)}[
        form
    ]()
    torch.cuda.synchronize()
    began = time.perf_counter()
    with torch.inference_mode():
        model(*args, **kwargs)
    torch.cuda.synchronize()
    return time.perf_counter() - began, len(timers)
