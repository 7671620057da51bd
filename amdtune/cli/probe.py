"""One run of a script under `amdtune compare`. Importing this starts it: `amdtune run` does so right after torch."""

import atexit
import os
import pickle
import random
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amdtune.offline import compare
from amdtune.offline.outputs import Outputs, outputs_in
from amdtune.scope.scope import report
from amdtune.tuning.devices import is_capturing


class LastOutputs(threading.local):
    """A script returns nothing. What counts is the last output of each class of module that it calls from outside."""

    depth = 0

    def __init__(self, by_class: dict[str, Outputs]) -> None:
        self.by_class = by_class

    def before(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self.depth += 1

    def after(self, module: nn.Module, args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling():
            self.depth -= 1
            if not (self.depth or is_capturing()):
                self.by_class[type(module).__qualname__] = outputs_in(result)


def _start(answer: Path, is_watched: bool) -> None:
    random.seed(0)
    torch.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    last = LastOutputs({})
    if is_watched:
        nn.modules.module.register_module_forward_pre_hook(last.before)
        nn.modules.module.register_module_forward_hook(last.after, always_call=True)
    atexit.register(_finish, answer, last.by_class, os.getpid(), time.perf_counter())


def _finish(answer: Path, by_class: dict[str, Outputs], process: int, began: float) -> None:
    if process != os.getpid():
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds, peak, seen = time.perf_counter() - began, compare.peak_memory(), report()
    outputs = [output for name in sorted(by_class) for output in by_class[name]]
    run = compare.run_of(seen, seconds, seen.time_tuning + compare.tune_queued(), True, outputs, peak)
    answer.write_bytes(pickle.dumps(run))


if _answer := os.environ.pop("AMDTUNE_COMPARE_ANSWER", None):  # the script's own children do not answer
    _start(Path(_answer), is_watched=bool(os.environ.get("AMDTUNE_COMPARE_WATCH")))
