"""One contender on one workload, from empty caches to its figures. Each needs a process of its own.

Compiling keeps a core busy for minutes, and the GPU for moments. So several run side by side, and take turns to time.
"""

import contextlib
import copy
import fcntl
import gc
import json
import os
import signal
import statistics
import threading
import time
from functools import partial

import psutil
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import amdtune
from amdtune.tuning import timing
from tests.benchmarks import processes, workloads

OURS, GENERATE = "amdtune", "llama-1b-generate"
_MOST_CALLS_TO_SETTLE, _CALLS_TO_WARM_UP = 150, 3
_FEWEST_ROUNDS, _SECONDS_A_TURN, _SECONDS_TO_DRAIN = 2, 0.25, 0.06
_PROMPT, _TOKENS = 32, 64

_ready = {}  # in a contender's process


class Turns:
    """A lock between processes, which its holder may take again."""

    def __init__(self, path):
        self._path, self._thread = path, threading.local()
        self.seconds_waited = 0.0

    @contextlib.contextmanager
    def take(self):
        if getattr(self._thread, "holds", False):
            yield
            return
        with open(self._path, "a") as file:
            self.seconds_waited += _wall_seconds(partial(fcntl.flock, file, fcntl.LOCK_EX))
            self._thread.holds = True
            try:
                yield
            finally:
                self._thread.holds = False
                fcntl.flock(file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def alone(self):
        """The other contenders stand still. Their work would slow a whole call down, on the host and on the GPU."""
        with self.take(), contextlib.ExitStack() as halted:
            me = psutil.Process()
            for other in set(me.parent().children(recursive=True)) - {me, *me.children(recursive=True)}:
                halted.callback(_signal, other, signal.SIGCONT)
                _signal(other, signal.SIGSTOP)
            end = time.monotonic() + _SECONDS_TO_DRAIN
            while time.monotonic() < end:  # after a sleep, the CPU and the GPU would both start slowly
                torch.ones(2**24, device="cuda").sum().item()
            yield

    def for_the_tuner(self):
        """Its timers take turns too. A form is timed alone, once it has shown that it has nothing left to compile."""
        timer_for, time_whole_call, ready = timing.timer_for, timing.time_whole_call, set()

        def whole_call(run):
            form = run.func.__self__
            with self.alone() if (is_alone := form in ready) else contextlib.nullcontext():
                outcome, seconds = time_whole_call(run)
            (ready.discard if outcome.prepared else ready.add)(form)
            return outcome._replace(prepared=outcome.prepared or not is_alone), seconds

        timing.timer_for, timing.time_whole_call = lambda *args: self.take()(timer_for(*args)), whole_call

    def for_inductor(self):
        from torch._inductor.runtime.benchmarking import benchmarker

        benchmarker.benchmark_gpu = self.take()(benchmarker.benchmark_gpu)


def _signal(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


class Forward:
    """One call of a model of the suite."""

    def __init__(self, name):
        self.model, self.args, self.kwargs = workloads.build(name)

    def run(self, model):
        return tree_leaves(model(*self.args, **self.kwargs))[0]

    def with_torch_compile(self, mode):
        return partial(self.run, torch.compile(self.model, mode=mode))

    def errors(self, results):
        """The largest against fp32, over the output's scale."""
        widened = tree_map_only(torch.Tensor, _in_fp32, (self.args, self.kwargs))
        reference = tree_leaves(copy.deepcopy(self.model).float()(*widened[0], **widened[1]))[0]
        return [((result - reference).abs().max() / reference.abs().max()).item() for result in results]


class Generate:
    """Greedy decoding. Its rival is transformers' own compiled static cache."""

    def __init__(self, _):
        self.model = workloads.build("llama-1b-token")[0]
        self.prompt = torch.randint(self.model.config.vocab_size, (1, _PROMPT), device=self.model.device)

    def run(self, model, **options):
        return model.generate(self.prompt, max_new_tokens=_TOKENS, min_new_tokens=_TOKENS, do_sample=False, **options)

    def with_torch_compile(self, mode):
        from transformers import CompileConfig

        return partial(
            self.run, copy.copy(self.model), cache_implementation="static", compile_config=CompileConfig(mode=mode)
        )

    def errors(self, results):
        """How far a token's logit in fp32 lies below the best, over their scale. Rounding can break a near tie."""
        model, errors = copy.deepcopy(self.model).float(), []
        for tokens in results:
            logits = model(tokens[:, :-1], use_cache=False).logits[0, _PROMPT - 1 :]
            chosen = logits.gather(1, tokens[0, _PROMPT:, None])
            errors.append(((logits.amax(1, keepdim=True) - chosen).max() / logits.abs().max()).item())
        return errors


@torch.no_grad()
def get_ready(name, contender, folder, lock):
    """Returns all figures but the speed. `contender` is OURS or a mode of torch.compile."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ[variable] = str(folder / variable)
    turns, workload = Turns(lock), (Generate if name == GENERATE else Forward)(name)
    stock = partial(workload.run, workload.model)
    stock_gb = _peak_gb(stock)
    began = time.perf_counter()
    if contender == "max-autotune":
        turns.for_inductor()
    if contender == OURS:
        turns.for_the_tuner()
        run, figures = _settled(workload, folder)
    else:
        run, figures = workload.with_torch_compile(contender), {}
    for _ in range(_CALLS_TO_WARM_UP):
        seconds_of(run)
    figures["wait"] = time.perf_counter() - began - turns.seconds_waited
    figures |= {"peak_gb": _peak_gb(run), "stock_gb": stock_gb}
    with turns.take():  # a model in fp32 takes much memory
        figures["error"], figures["stock_error"] = workload.errors([run().clone(), stock()])
        _free_memory()
    for _ in range(2 * _CALLS_TO_WARM_UP):  # to copy a model changes its classes, and so ends its graphs
        seconds_of(run)
    _ready.update(turns=turns, stock=stock, run=run)
    return figures


def _settled(workload, folder):
    model = copy.copy(workload.model)  # it shares the weights
    policy = {"persist": folder / "results.jsonl", **json.loads(os.environ.get("BENCHMARK_POLICY", "{}"))}
    amdtune.tuned(model, compile=True, graph=True, keep_strides=False, **policy)
    for _ in range(_MOST_CALLS_TO_SETTLE):
        workload.run(model)
        report = amdtune.report(model)
        if all(call.form for call in report.whole_calls):
            break
    print(report, flush=True)
    return partial(workload.run, model), {"form": report.whole_calls[-1].form}


@torch.no_grad()
def take_a_turn():
    """Returns some rounds, each with stock's seconds and the contender's."""
    rounds = []
    with _ready["turns"].alone(), processes.on_one_core():
        while len(rounds) < _FEWEST_ROUNDS or sum(map(sum, rounds)) < _SECONDS_A_TURN:
            rounds.append((seconds_of(_ready["stock"]), seconds_of(_ready["run"])))
    return rounds


def speed(rounds):
    """The median ratio within a round."""
    stock_ms, ms = (1e3 * statistics.median(side) for side in zip(*rounds, strict=True))
    return {"speed_up": statistics.median(theirs / ours for theirs, ours in rounds), "ms": ms, "stock_ms": stock_ms}


def _peak_gb(run):
    """What the allocator must hold. A graph's memory does not count as allocated."""
    _free_memory()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_reserved() / 1e9


def _free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _in_fp32(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def seconds_of(run):
    return timing.time_once(torch.device("cuda"), run)[1]


def _wall_seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began
