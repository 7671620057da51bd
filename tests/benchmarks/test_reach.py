"""Beyond the model suite: a vocoder, a mixture of experts and training. And how much of stock's time is raced."""

import gc
import re
from collections import Counter
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

import amdtune
from amdtune import _private
from amdtune.backends import offers
from amdtune.intercept import miss
from amdtune.ops import OPS
from amdtune.tuning.samples import random_args
from tests.benchmarks import workloads
from tests.benchmarks.processes import seconds_of

pytestmark = pytest.mark.gpu
STEPS = {
    "lora-step": workloads.lora_step,
    "sdxl-vae-step": workloads.vae_step,
    "sdxl-vae-step-768": partial(workloads.vae_step, 768),  # it fits in 8 GB
}
HEAVY = re.compile(r"aten::.*(mm|matmul|linear$|einsum|conv|norm|attention)")
RACED, CALLS_TO_SETTLE = "raced", 14


@pytest.fixture
def program(request):
    """Its name, a function that runs it once, and the kind of mode that reaches its calls."""
    name = request.param
    if name in STEPS:
        yield name, STEPS[name](), "dispatch"
    else:
        model, args, kwargs = workloads.build(name)
        yield name, torch.inference_mode()(lambda: tree_leaves(model(*args, **kwargs))[0]), "function"
        del model, args, kwargs
    gc.collect()
    torch.cuda.empty_cache()


def events_of(run):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    return profiler.events()


def time_by_callers(events):
    """Microseconds on the GPU, by the names of the operators that led to a kernel. The outermost is first."""
    times = Counter()
    for event in events:
        names, caller = [], event
        while caller and event.kernels:
            names, caller = [caller.name, *names], caller.cpu_parent
        times[tuple(names)] += sum(kernel.duration for kernel in event.kernels if kernel.name != RACED)
    return +times


def costs(run):
    """Shares of the GPU's time, by torch's innermost operator or by a kernel of ours."""
    events, times = events_of(run), Counter()
    for event in events:
        if event.device_type != torch.autograd.DeviceType.CPU and not event.is_user_annotation:
            times[event.name] += event.device_time
    total = times.total()
    for event in [each for each in events if each.name.startswith("aten::")]:
        for kernel in event.kernels:
            times[kernel.name] -= kernel.duration
            times[event.name] += kernel.duration
    return {name: time / total for name, time in times.most_common()}, total / 1e3


@pytest.mark.parametrize("program", [*workloads.MORE, *STEPS], indirect=True)
def test_gain(program, in_turn, figures):
    name, run, intercept = program
    scope, decorated = amdtune.tuned(intercept=intercept), amdtune.tuned(run, intercept=intercept)

    def in_a_block():
        with scope:
            return run()

    before, first = run(), decorated()
    for _ in range(CALLS_TO_SETTLE):
        decorated()
        in_a_block()
    sides = {"stock": run, "with": in_a_block, "decorator": decorated}
    speed = in_turn({form: partial(seconds_of, each) for form, each in sides.items()}, rounds=9)
    shares, gpu_ms = costs(in_a_block)
    largest = "{} ({:.0%})".format(*next(iter(shares.items())))
    gains = {form: speed(form, "stock") for form in ("with", "decorator")}
    figures("beyond the suite", name, **gains, stock_gpu_ms=costs(run)[1], gpu_ms=gpu_ms, largest_cost=largest)
    print({kernel[:60]: round(share, 3) for kernel, share in shares.items() if share > 0.005})
    print(scope.report(), *amdtune.report(decorated).whole_calls, sep="\n")
    assert (first - before).float().norm() < 0.1 * before.float().norm()


def has_a_candidate(call):
    args = random_args(OPS[call.op], call.args, torch.device(call.device))
    offered = (each for backend in ("torch", "triton", "hip") for each in offers(backend, call.op, args)[0])
    return any(each.raced and not each.refusal(args) for each in offered)


@pytest.mark.parametrize("program", [*workloads.SUITE, *workloads.MORE, *STEPS], indirect=True)
def test_share_that_is_raced(program, benchmark, figures, monkeypatch):
    """Of stock's GPU time in products, convolutions, norms and attention. A scope that records runs only stock."""
    name, run, intercept = program

    def marking(stay, call, place, stock):
        with _private.unobserved():
            is_raced = has_a_candidate(call)

        def marked(*arguments):
            with record_function(RACED):
                return stock(*arguments)

        return marked if is_raced else stock

    monkeypatch.setattr(miss, "recording", marking)
    with amdtune.tuned(intercept=intercept, on_miss="record") as scope:
        run()
        run()
        times = time_by_callers(benchmark.pedantic(events_of, (run,), rounds=1))
    heavy = Counter({names: time for names, time in times.items() if any(map(HEAVY.match, names))})
    missed = Counter()
    for names, time in heavy.items():
        missed[next(filter(HEAVY.match, names))] += time * (RACED not in names)
    columns = {"raced": 1 - missed.total() / heavy.total(), "of_all_gpu_time": heavy.total() / times.total()}
    figures("share of stock's time in heavy ops", name, **columns)
    print(+missed, *scope.report().passed_on, sep="\n")
