"""`amdtune.compare`. The clock is one that only the jobs and the fakes move."""

import dataclasses
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import amdtune
from amdtune.offline.outputs import difference, outputs_in
from amdtune.tuning import timing

x, w = torch.randn(4, 8), torch.randn(6, 8)


@pytest.fixture
def winner(fakes, monkeypatch):
    """A job takes 1 s, or `winner.job_seconds` if the winner runs in it. Its error is 2e-6."""
    fake = fakes.add(fn=lambda *args: F.linear(*args) * (1 + 2e-6))
    fake.job_seconds = 0.5

    def time_whole_call(run):
        before = fake.calls
        return run(), fake.job_seconds if fake.calls > before else 1.0

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    return fake


def compare(job, **policy):
    with torch.inference_mode():
        return amdtune.compare(job, backends=["fake"], **policy)


@pytest.mark.parametrize("policy", [{}, {"on_miss": "later"}, {"graph": True}, {"intercept": "dispatch"}], ids=str)
def test_a_gain_with_its_error_and_its_price(winner, policy):
    result = compare(lambda: F.linear(x, w), **policy)
    assert (result.stock_time, result.time, result.speedup) == (1, 0.5, 2)
    assert (result.error, result.stock_error) == (pytest.approx(2e-6, rel=0.2), 0)
    assert result.time_tuning > 0
    assert "Speed-up: 2.00 times" in str(result)
    assert "linear 4x8 6x8 float32: fake/fake0" in str(result)
    assert "Tuning took 3.20 s, which 7 runs repay." in str(dataclasses.replace(result, time_tuning=3.2))


@pytest.mark.parametrize(("seconds", "words"), [(0.99, "too close to tell"), (1.5, "tuned is slower")])
def test_no_gain_is_said_plainly(winner, seconds, words):
    winner.job_seconds = seconds
    result = compare(lambda: F.linear(x, w))
    assert result.runs_to_repay is None
    assert str(result).startswith("No gain")
    assert words in str(result)


def test_a_gain_within_the_noise_is_none(winner):
    result = compare(lambda: F.linear(x, w))
    noisy = dataclasses.replace(result, stock_times=(1.0, 0.7, 1.3), times=(0.8, 0.75, 1.2))
    assert noisy.speedup > 1.2
    assert str(noisy).startswith("No gain")


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_model_is_compared_once_it_has_its_verdict(winner, is_decorated):
    model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.ReLU())
    model = amdtune.tuned(model) if is_decorated else model
    result = compare(lambda: model(x))
    assert (set(result.stock_times), set(result.times), result.notes) == ({1}, {0.5}, ())


def test_each_run_has_the_same_seeds_and_the_callers_are_kept(winner):
    def draw():
        return torch.rand(3), random.random(), np.random.rand(2)

    state = torch.get_rng_state(), random.getstate()
    result = compare(draw)
    assert (result.error, result.stock_error) == (0, 0)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert random.getstate() == state[1]


def test_it_says_when_the_error_means_nothing(winner):
    generator = torch.Generator()
    assert "stock also differs" in str(compare(lambda: torch.rand(3, generator=generator)))
    assert all(words in str(compare(lambda: None)) for words in ("not measured", "saw no call"))
    amdtune.disable()
    assert "switched off" in str(compare(lambda: None))


def test_an_output_whose_memory_is_reused_is_still_compared(winner):
    out = torch.empty(4, 6)
    assert compare(lambda: out.copy_(F.linear(x, w))).error > 0


@pytest.mark.gpu
@pytest.mark.parametrize("policy", [{}, {"on_miss": "later"}], ids=str)
def test_each_side_has_its_own_peak_memory(fakes, device, policy):
    def greedy(*args):
        torch.empty(2**29, dtype=torch.uint8, device=device)
        return F.linear(*args)

    fakes.add(fn=greedy)
    operands = x.to(device), w.to(device)
    torch.empty(2**31, dtype=torch.uint8, device=device)  # an earlier peak is neither side's
    result = compare(lambda: F.linear(*operands), **policy)
    assert result.peak_memory - result.stock_peak_memory == pytest.approx(2**29, rel=0.1)
    assert all(text in str(result) for text in (f"{result.peak_memory >> 20} MiB", torch.cuda.get_device_name()))


def test_it_prints_no_path(winner, tmp_path):
    text = str(compare(lambda: F.linear(x, w), persist=tmp_path / "secret.jsonl"))
    assert not any(private in text for private in ("secret", str(tmp_path), str(Path(__file__).parent), "test_it"))
    assert all(word in text for word in (amdtune.__version__, torch.__version__, "backends=['fake']"))


def test_a_path_in_a_backends_name_is_hidden(fakes):
    fakes.add(backend="/srv/secret/kernels.so")
    text = str(amdtune.compare(lambda: F.linear(x, w), backends=["/srv/secret/kernels.so"]))
    assert ("<path>/kernels.so" in text, "secret" in text) == (True, False)


def test_mistakes_are_named_before_anything_runs():
    with pytest.raises(TypeError, match=r"is a Tensor: pass a function"):
        amdtune.compare(x)
    with pytest.raises(TypeError, match="Did you mean 'budget'"):
        amdtune.compare(pytest.fail, budgt=1)


@dataclasses.dataclass
class Holder:
    value: object


@pytest.mark.parametrize(
    ("output", "expected", "error"),
    [
        ({"a": [Holder(torch.tensor([1.0, 3.0]))]}, {"a": [Holder(torch.tensor([1.0, 4.0]))]}, 0.25),
        (Image.new("RGB", (2, 2), (0, 0, 99)), Image.new("RGB", (2, 2), (0, 0, 100)), 0.01),
        (np.array(["a"]), np.array(["a"]), 0),
        (torch.tensor([math.nan, -math.inf, 1]), torch.tensor([math.nan, -math.inf, 2]), 0.5),
        (torch.tensor([math.nan]), torch.tensor([1.0]), math.inf),
        (torch.ones(2), torch.zeros(2), math.inf),
        (torch.ones(2), torch.ones(3), math.inf),
        (torch.ones(0), torch.ones(0), 0),
        ("one", "other", math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        (object(), object(), None),
    ],
)
def test_the_difference_of_outputs(output, expected, error):
    assert difference(outputs_in(output), outputs_in(expected)) == error
