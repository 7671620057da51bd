"""A default candidate's error is local: an input touches no output that it does not touch in stock."""

import itertools
import math
import os
import re
import subprocess
import sys

import pytest
import torch

from amdtune.backends import backend_names, offers
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.cases import cases
from amdtune.tuning.samples import random_args
from tests.fakes import ROOT
from tests.platforms import FULL_SWEEP

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")
CASES = cases("float32") if INTERPRETED else cases("float32", "bfloat16")
OUTLIERS = [math.nan] if INTERPRETED else [math.nan, math.inf, 1e6]

pytestmark = pytest.mark.usefixtures("however_small")


def takers(case, args, backends, named=False):
    found = [
        each for backend in backends for each in offers(backend, case.op, args, named)[0] if not each.refusal(args)
    ]
    # The interpreter is slow, and one schedule of each kernel shows its logic.
    return list({re.sub(r"_\d.*", "", each.name): each for each in reversed(found)}.values()) if INTERPRETED else found


def outputs_touched(run, args, outlier):
    """For each of the first two operands, which outputs change when one of its elements becomes the outlier."""
    clean, touched = run(*args), []
    for operand in filter(torch.is_tensor, args[:2]):
        where = tuple(size * 2 // 3 for size in operand.shape)
        original, operand[where] = operand[where].item(), outlier
        touched.append(run(*args) != clean)
        operand[where] = original
    return torch.stack(touched)


def faults(case, backends, named=False):
    op = OPS[case.op]
    args = random_args(op, case.specs, CPU)
    result = TensorSpec.of(op.stock(*args))
    kernels = {each.name: each.build(result, *args) for each in takers(case, args, backends, named)}
    # Stock may skip the padding, which the reference multiplies.
    beyond_reach = ~(outputs_touched(op.stock, args, math.nan) | outputs_touched(op.reference, args, math.nan))
    for (name, kernel), outlier in itertools.product(kernels.items(), OUTLIERS):
        if (outputs_touched(kernel, args, outlier) & beyond_reach).any():
            yield f"{name} spreads {outlier}"
    args[0][..., 1:] = 0
    zeros = (op.stock(*args) == 0) & (op.reference(*args) == 0)
    yield from (f"{name} loses zeros" for name, kernel in kernels.items() if zeros.any() and kernel(*args)[zeros].any())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_default_candidates_keep_errors_local(case):
    assert list(faults(case, ["triton"] if INTERPRETED else backend_names())) == []


def test_convolution_by_fft_would_not_pass():
    (case,) = (case for case in cases("float32") if case.name == "long_depthwise")
    expected = [f"spectrum spreads {outlier}" for outlier in OUTLIERS] + ["spectrum loses zeros"]
    assert list(faults(case, ["fft"], named=True)) == expected


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="the kernels run in this process")
def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    chosen = "default_candidates" if FULL_SWEEP else "conv2d-grouped_view or causal_not_square or linear-views"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    run = subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
