"""A CPU that passes for an AMD chip."""

import contextlib

import pytest
import torch

from amdtune import _private
from amdtune.backends import own_kernels, registry
from amdtune.cache import STOCK, Trial, line_at, machine_of
from amdtune.intercept import routes
from amdtune.kernels.chip import amd_chip
from amdtune.ops import Call
from amdtune.tuning.selftest import findings, gate
from tests.platforms import CACHE_VARIABLE

CPU = torch.device("cpu")


def forget_backends():
    routes.forget_all()
    gate.gate_of.cache_clear()
    registry._why_built_in_unusable.cache_clear()


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    """Lets a backend's module take the CPU for an AMD chip, so that it can call a stand-in for its library."""

    def pretend(module, arch="gfx950"):
        for owner in (module, gate):
            monkeypatch.setattr(owner, "chip_of", lambda device: amd_chip(device, arch, 104), raising=False)
        monkeypatch.setattr(module, "why_unusable", lambda _: None)
        monkeypatch.setattr(module, "version", lambda: "stand-in")

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(own_kernels, "LEAST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(own_kernels, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(_private, "stream_getter", lambda _: lambda: 0)
    forget_backends()
    yield pretend
    forget_backends()


def pass_self_test(path, backend, cases, candidate):
    """Write what a self-test would, in which this one candidate was right on every case."""
    for case in cases:
        call, trials = Call(case.op, "cpu", case.specs), (Trial(STOCK, STOCK), Trial(backend, candidate))
        findings.save(path, line_at((machine_of(CPU), str(case)), call, *trials))
