"""The `hipblaslt` backend on a real GPU: through hipBLASLt on AMD's, and through cuBLASLt on NVIDIA's."""

import threading

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.backends import hipblaslt, offers, own_kernels
from amdtune.kernels.chip import chip_of
from amdtune.ops.cases import Case, cases, spec
from amdtune.tuning import qualify, timing
from amdtune.tuning.selftest import gate
from amdtune.tuning.selftest.examine import cases_for
from amdtune.tuning.timing import Timing
from tests.contract import sample_of, verify
from tests.fakes import only_row

pytestmark = pytest.mark.gpu

LINEAR = Case("linear", "", (spec("float16", 96, 1024), spec("float16", 512, 1024), spec("float16", 512)))


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(own_kernels, "LEAST_MULTIPLY_ADDS", 0)


def accepting(op, args):
    candidates, unusable = offers("hipblaslt", op, args)
    assert unusable is None
    return [candidate for candidate in candidates if not candidate.refusal(args)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_solution_matches_the_reference(dtype, device):
    served = set()
    for case in cases_for("hipblaslt", device, dtypes=[dtype]):
        sample = sample_of(case, device)
        for candidate in accepting(case.op, sample.args):
            verify(candidate, case.op, sample)
            served.add(case.name)
    assert served >= {"aligned", "ragged", "one_row", "skinny", "plain", "addend", "batched", "dense_batch"}


def test_fp8(device):
    if not (fp8 := chip_of(device).fp8_dtypes):
        pytest.skip("this chip has no FP8")
    served = set()
    for case in cases(*fp8):
        sample = sample_of(case, device)
        for candidate in accepting(case.op, sample.args):
            verify(candidate, case.op, sample)
            served.add(case.name)
    print("FP8 cases served:", sorted(served))
    assert "per_tensor" in served


def test_a_side_stream_a_graph_and_threads(device):
    sample = sample_of(LINEAR, device)
    x, weight, bias = sample.args
    kernel = accepting("linear", sample.args)[0].build(sample.result, *sample.args)
    expected, late = kernel(x, weight, bias), torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000)  # on any other stream, the product would read `late` before it is filled
        out = kernel(late.copy_(x), weight, bias)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel(late, weight, bias)
    late.zero_()
    graph.replay()
    assert torch.equal(out, bias.expand_as(out))

    def with_own_bias(value):
        own = torch.full_like(bias, value)
        agreed[value] = all(bool((kernel(late, weight, own) == value).all()) for _ in range(100))

    agreed = {}
    threads = [threading.Thread(target=with_own_bias, args=[value]) for value in (1, 2, 3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert agreed == {1: True, 2: True, 3: True}


def test_it_passes_its_self_test_then_races_and_serves_its_bucket(device, monkeypatch):
    """The timer says that whatever calls the library is twice as fast. The kernels and the checks are real."""
    calls, call = [], hipblaslt.lt.Matmul.__call__
    monkeypatch.setattr(hipblaslt.lt.Matmul, "__call__", lambda *args: calls.append(1) or call(*args))

    def timer(run):
        before = len(calls)
        run()
        return Timing(0, 1e-3 if len(calls) == before else 5e-4)

    monkeypatch.setattr(timing, "timer_for", lambda *_: timer)
    x, weight, bias = sample_of(LINEAR, device).args
    with amdtune.tuned(backends=["hipblaslt"]) as scope:
        F.linear(x, weight, bias)
    assert not gate.gate_of("hipblaslt", device).findings().losses
    assert only_row(scope).backend == "hipblaslt"
    assert sum(trial.backend == "hipblaslt" and bool(trial.time) for trial in only_row(scope).trials) <= qualify.PLACES

    before = len(calls)
    with amdtune.tuned(backends=["hipblaslt"]):
        out = F.linear(x[:71], weight, bias)
    assert len(calls) == before + 1
    torch.testing.assert_close(out, F.linear(x[:71], weight, bias), rtol=1e-2, atol=1e-2)
