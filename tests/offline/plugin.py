"""Candidates for `amdtune tune --import`. They exist only in its workers, whose timer they replace."""

import faulthandler
import os
import sys
import time

import torch.nn.functional as F

import amdtune
from amdtune.tuning import timing
from tests.fakes import Fakes

KERNELS = {
    "quick": F.linear,
    "slow": lambda *args: time.sleep(0.01) or F.linear(*args),
    "crashes": lambda *args: os.abort(),
    "strays": lambda *args: faulthandler._read_null(),
    "hangs": lambda *args: time.sleep(3600),
}

if hasattr(sys.modules["__main__"], "replies"):  # a worker
    fakes = Fakes()
    timing.timer_for = lambda *_: fakes.timer
    for backend, kernel in KERNELS.items():
        fakes.add(fn=kernel, backend=backend, name="kernel")
else:  # the command checks backends' names
    for backend in KERNELS:
        amdtune.register("scaled_mm", print, backend=backend, supports=lambda *_: False)
