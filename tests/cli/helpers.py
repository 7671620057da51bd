"""What the tests of commands share."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings

import amdtune
from amdtune.offline.inventory import Inventory
from amdtune.tuning import Queue
from tests.fakes import ROOT

x, w = torch.randn(4, 8), torch.randn(6, 8)
PLUGIN = ["--import", "tests.offline.plugin", "--device", "cpu"]


def command(*arguments, launcher=("-m", "amdtune"), **options):
    line = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def record(path, *widths, times=1):
    with amdtune.tuned(persist=path, on_miss="record"):
        for width in widths * times:
            F.linear(x, torch.ones(width, 8))


def batches_of(counts):
    queue = Queue()
    for call, count in counts.items():
        queue.add(call, torch.device("cpu"), count)
    return queue.batches()


def inventory_of(path):
    return Inventory().read(path, pytest.fail)


def rows_of(cli, path):
    return json.loads(cli("show", path, "--json")[0])["rows"]


FUZZ = settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None
)


def python_path(folder):
    """With this folder first. amdtune's own dependencies may be on it too."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
