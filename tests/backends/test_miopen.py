"""No search of MIOpen's starts unless the user's program would have started it, or they ask for it.

A CPU plays the card, and a dispatch mode notes each problem that would reach MIOpen.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import amdtune
from amdtune import _private
from amdtune.backends import backend_names, miopen, offers, registry
from amdtune.backends.torch import dnn
from amdtune.ops import OPS, describe
from amdtune.ops.cases import cases
from tests.contract import sample_of, verify
from tests.fakes import only_row, trial_of
from tests.pretend import CPU, forget_backends

CASES = [case for case in cases("float16") if case.op.startswith("conv")]
NEW_PROBLEMS = {"channels_last", "channels_first", "as_conv2d", "as_forward", "upcast"}
aten = torch.ops.aten


class Library(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.problems = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_ours = func is aten._convolution.default and args[11]
        if is_ours or (
            func.overloadpacket in (aten.convolution, aten.convolution_backward) and torch.backends.cudnn.enabled
        ):
            self.problems.add((func, *((each.shape, each.stride(), each.dtype) for each in args[:2])))
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def card(monkeypatch, however_small):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    for module in (dnn, miopen):
        monkeypatch.setattr(module, "why_not_rocm", lambda _: None)
    monkeypatch.setattr(_private, "miopen_keeps_channels_last", lambda _: True)
    for name in ("MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE"):
        monkeypatch.delenv(name, raising=False)
    forget_backends()
    yield
    forget_backends()


def searchers(backends, named=False):
    """Runs every candidate on every case. Returns those that gave the library a problem which stock does not."""
    found = set()
    for case in CASES:
        sample = sample_of(case, CPU)
        with Library() as stock:
            OPS[case.op].stock(*sample.args)
        for candidate in (each for backend in backends for each in offers(backend, case.op, sample.args, named)[0]):
            if candidate.refusal(sample.args) is None:
                with Library() as ours:
                    verify(candidate, case.op, sample)
                found |= {f"{candidate.backend}/{candidate.name}"} if ours.problems - stock.problems else set()
    return found


@pytest.mark.parametrize(
    "variables", [{}, {"MIOPEN_FIND_MODE": "HYBRID"}, {"MIOPEN_FIND_MODE": "FAST", "MIOPEN_FIND_ENFORCE": "3"}], ids=str
)
def test_no_default_candidate_starts_a_search(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert searchers(backend_names()) == set()


@pytest.mark.parametrize("how", ["2", "fast", "immediate"])
def test_other_problems_race_where_miopen_does_not_search(how, monkeypatch):
    if how == "immediate":
        monkeypatch.setattr(_private, "miopen_immediate", lambda: True)
    else:
        monkeypatch.setenv("MIOPEN_FIND_MODE", how)
    assert searchers(["torch", "miopen"], named=True) == {f"torch/{name}" for name in NEW_PROBLEMS}


def test_naming_the_backend_allows_the_searches():
    assert searchers(["torch", "miopen"], named=True) == {f"miopen/{name}" for name in NEW_PROBLEMS}


def test_a_switched_off_miopen_races_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert searchers(backend_names()) == set()
    assert searchers(["miopen"], named=True) == {"miopen/switched_on"}
    assert "only when it is named" in registry.why_left_out("miopen", CPU, named=False)


def test_the_layout_routes_decline_where_torch_would_copy_back(monkeypatch):
    monkeypatch.setattr(_private, "miopen_keeps_channels_last", lambda _: False)
    assert searchers(["miopen"], named=True) == {"miopen/as_conv2d", "miopen/as_forward", "miopen/upcast"}


@pytest.mark.parametrize(("mode", "nhwc", "flows"), [("", True, False), ("FAST", True, True), ("", False, True)])
def test_results_stay_channels_last_only_where_that_starts_no_search(mode, nhwc, flows, monkeypatch):
    monkeypatch.setenv("MIOPEN_FIND_MODE", mode)
    monkeypatch.setattr(_private, "miopen_keeps_channels_last", lambda _: nhwc)
    x, weight = torch.empty(1, 8, 16, 16, device="meta"), torch.empty(8, 8, 3, 3, device="meta")
    call = describe(OPS["conv2d"], (x, weight, None, (1, 1), (1, 1), (1, 1), 1), keep_strides=False)
    assert call.channels_last == flows


def test_with_the_library_off_a_gpu_tries_no_other_layout(monkeypatch):
    assert dnn.why_one_layout(torch.device("cuda"), 4) is None
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert "switched off" in dnn.why_one_layout(torch.device("cuda"), 4)
    assert dnn.why_one_layout(CPU, 4) is None  # oneDNN has a switch of its own


def test_the_report_names_the_remedies(fakes, monkeypatch):
    monkeypatch.setattr(_private, "miopen_keeps_channels_last", lambda _: False)
    with amdtune.tuned() as scope:
        F.conv3d(torch.randn(1, 4, 3, 6, 6), torch.randn(4, 4, 3, 3, 3))
    assert "MIOPEN_FIND_MODE=FAST" in trial_of(only_row(scope), "as_conv2d").reason
    assert "PYTORCH_MIOPEN_SUGGEST_NHWC" in trial_of(only_row(scope), "channels_last").reason


@pytest.mark.parametrize("ndim", [4, 5])
def test_the_layout_is_torchs_own_decision(ndim, monkeypatch):
    """oneDNN, which always takes channels-last, stands in for a MIOpen that does."""
    monkeypatch.undo()
    decide = torch._C._conv_determine_backend_memory_format
    assert torch.version.hip or not _private.miopen_keeps_channels_last(ndim)
    as_mkldnn = lambda x, weight, _: decide(x, weight, torch._C._ConvBackend.Mkldnn)  # noqa: E731
    monkeypatch.setattr(torch._C, "_conv_determine_backend_memory_format", as_mkldnn)
    assert _private.miopen_keeps_channels_last(ndim)
