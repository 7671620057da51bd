"""Convolution by FFT serves only those who name it."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.backends import fft, offers
from amdtune.ops.cases import cases
from tests.contract import sample_of, verify
from tests.fakes import only_row


@pytest.fixture
def fft_is_fastest(fakes, monkeypatch):
    fast = fakes.add("conv2d", fft._convolve, cost=0.1)
    fast.handle.remove()
    monkeypatch.setattr(fft, "_convolve", fast)
    return fast


def convolve_with_one_nan(**policy):
    """Tunes on clean data. Returns the winner's backend, and how many outputs one NaN in a corner then reaches."""
    x, weight = torch.randn(1, 2, 32, 32), torch.randn(2, 2, 15, 15)
    with amdtune.tuned(**policy) as scope:
        F.conv2d(x, weight)
        x[0, 0, 0, 0] = torch.nan
        out = F.conv2d(x, weight)
    return only_row(scope).backend, out.isnan().sum()


def test_it_serves_only_where_it_is_named_even_once_it_has_won(fft_is_fastest):
    assert convolve_with_one_nan() == ("stock", 2)
    assert not fft_is_fastest.calls
    assert convolve_with_one_nan(backends=["fft"]) == ("fft", 2 * 18 * 18)
    for policy in [{}, {"backends": ["torch"]}, {"on_miss": "error"}]:
        assert convolve_with_one_nan(**policy) == ("stock", 2)


@pytest.mark.parametrize("on_miss", ["tune", "stock", "error"])
def test_a_stored_winner_of_the_released_torch_backend_no_longer_serves(fakes, on_miss):
    released = fakes.add("conv2d", fft._convolve, backend="torch", name="fft", version="1")
    assert convolve_with_one_nan() == ("torch", 2 * 18 * 18)
    released.handle.remove()
    assert convolve_with_one_nan(on_miss=on_miss) == ("stock", 2)


@pytest.mark.usefixtures("however_small")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("depthwise", "float16"), ("depthwise", "bfloat16"), ("depthwise", "float32"), ("long_depthwise", "float32")],
)
def test_it_matches_the_reference(name, dtype, device):
    (case,) = (case for case in cases(dtype) if case.name == name and case.op in fft.CONVS)
    sample = sample_of(case, device)
    (candidate,), _ = offers("fft", case.op, sample.args, named=True)
    assert candidate.refusal(sample.args) is None
    verify(candidate, case.op, sample)
