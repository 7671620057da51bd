"""Candidates whose speed a test states, so that no choice of the tuner depends on a real clock."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import amdtune
from amdtune.ops import OPS
from amdtune.tuning.timing import Timing

ROOT = Path(__file__).parent.parent
STOCK_SECONDS = 1e-3


class Fake:
    """Computes `fn`, by default stock's answer, and costs `cost` times stock."""

    def __init__(self, fakes, fn, cost, host):
        self.fakes, self.fn, self.cost, self.host = fakes, fn, cost, host
        self.calls = 0
        self.last_shapes = None

    def __call__(self, *args):
        self.calls += 1
        self.last_shapes = [getattr(arg, "shape", arg) for arg in args]
        cost = self.cost() if callable(self.cost) else self.cost
        self.fakes.clock.timing = Timing(self.host * STOCK_SECONDS, cost * STOCK_SECONDS)
        return self.fn(*args)


class Fakes:
    def __init__(self):
        self.clock = threading.local()
        self.timings = 0
        self._handles = []

    def timer(self, run):
        """Whatever is no fake ties with stock."""
        self.timings += 1
        self.clock.timing = Timing(0, STOCK_SECONDS)
        run()
        return self.clock.timing

    def add(self, op="linear", fn=None, *, cost=0.5, host=0.0, backend="fake", name=None, **options):
        fake = Fake(self, fn or OPS[op].stock, cost, host)
        fake.handle = amdtune.register(op, fake, backend=backend, name=name or f"fake{len(self._handles)}", **options)
        self._handles.append(fake.handle)
        return fake

    def remove_all(self):
        for handle in self._handles:
            handle.remove()


def only_row(scope):
    (row,) = amdtune.report(scope).rows
    return row


def trial_of(row, name):
    (trial,) = (trial for trial in row.trials if trial.name == name)
    return trial


PRELUDE = """
import os, sys, torch, amdtune
import torch.nn.functional as F
from amdtune.tuning import timing
from tests.fakes import Fakes
fakes = Fakes()
timing.timer_for = lambda *_: fakes.timer
x, w = torch.randn(4, 8), torch.randn(6, 8)
"""


def start_python(code, *args, prelude=PRELUDE, **options):
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_python(code, *args, status=0, **options):
    """Run code in a new process that has `fakes`, `x` and `w`. Returns what it printed."""
    process = start_python(code, *args, **options)
    out, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    return out.strip()


def calls_in(fake, run):
    before = fake.calls
    run()
    return fake.calls - before
