"""The `te` backend against a stand-in for TransformerEngine 2, which keeps its documented rules. It is not TE."""

import enum
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from amdtune.backends import offers, te
from amdtune.tuning.selftest import gate
from amdtune.tuning.selftest.examine import cases_for
from tests.backends.aiter.aiter_stand_in import attend, dense
from tests.contract import sample_of, verify
from tests.pretend import CPU


class Extension:
    """`transformer_engine_torch`, whose bindings take their arguments by position."""

    class DType(enum.Enum):
        kFloat16, kBFloat16, kFloat32 = torch.float16, torch.bfloat16, torch.float32

    def _check_norm(self, x, parameters, out, quantizer, out_dtype, sm_margin, zero_centered_gamma):
        dense(x, *parameters)
        assert x.ndim == 2
        assert x.shape[1] <= 8192
        assert (out, quantizer, out_dtype.value, sm_margin, zero_centered_gamma) == (None, None, x.dtype, 0, False)

    def rmsnorm_fwd(self, x, weight, eps, /, *options):
        self._check_norm(x, [weight], *options)
        return [F.rms_norm(x.float(), weight.shape, weight.float(), float(eps)).to(x.dtype), None, "rsigma"]

    def layernorm_fwd(self, x, weight, bias, eps, /, *options):
        self._check_norm(x, [weight, bias], *options)
        return [F.layer_norm(x, weight.shape, weight, bias, eps), "mu", "rsigma"]

    def _norm_bwd(self, grad, x, mu, rsigma, weight, sm_margin, zero_centered_gamma):
        dense(grad, x, weight)
        dense(mu, rsigma, dtypes=[torch.float32])
        assert (grad.shape, mu.shape, rsigma.shape, weight.shape) == (x.shape, x.shape[:1], x.shape[:1], x.shape[1:])
        assert (sm_margin, zero_centered_gamma) == (0, False)
        normal, scaled = (x - mu[:, None]) * rsigma[:, None], grad.float() * weight
        return normal, (scaled - normal * (scaled * normal).mean(1, True)), scaled.mean(1, True)

    def rmsnorm_bwd(self, grad, x, rsigma, weight, /, *options):
        normal, out, _ = self._norm_bwd(grad, x, torch.zeros_like(rsigma), rsigma, weight, *options)
        return [each.to(x.dtype) for each in (out * rsigma[:, None], (grad * normal).sum(0))]

    def layernorm_bwd(self, grad, x, mu, rsigma, weight, /, *options):
        normal, out, mean = self._norm_bwd(grad, x, mu, rsigma, weight, *options)
        return [each.to(x.dtype) for each in ((out - mean) * rsigma[:, None], (grad * normal).sum(0), grad.sum(0))]

    def gelu(self, x, quantizer, /):
        return F.gelu(x, approximate="tanh")

    def silu(self, x, quantizer, /):
        return F.silu(x)

    def geglu(self, x, quantizer, /):
        return self.gelu(x.chunk(2, -1)[0], quantizer) * x.chunk(2, -1)[1]

    def swiglu(self, x, quantizer, /):
        return self.silu(x.chunk(2, -1)[0], quantizer) * x.chunk(2, -1)[1]

    fused_attn_fwd = None  # reached only through the module below


class Generator:
    offset = 0

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


class DotProductAttention(torch.nn.Module):
    """By default it is causal, and takes the sequence first. It returns the heads as one dimension."""

    def __init__(
        self, heads, kv_channels, num_gqa_groups=None, *, qkv_format="sbhd", attn_mask_type="causal", softmax_scale=None
    ):
        super().__init__()
        assert qkv_format == "bshd"
        self.sizes = (heads, kv_channels), (num_gqa_groups or heads, kv_channels)
        self.mask, self.scale = attn_mask_type, softmax_scale

    def forward(self, q, k, v):
        dense(q, k, v)
        assert (q.shape[2:], k.shape[2:]) == self.sizes
        torch.cuda.default_generators[None].offset += 4
        assert self.mask != "causal" or q.shape[1] == k.shape[1], "its plain causal mask is at the top left"
        causal = {"causal": True, "causal_bottom_right": True, "no_mask": False}[self.mask]
        return attend(q, k, v, self.scale, causal).flatten(2)


@pytest.fixture
def installed(pretend_gpu, monkeypatch):
    pretend_gpu(te)
    modules = {
        "transformer_engine.common": types.SimpleNamespace(te_rocm_build=True),
        "transformer_engine.pytorch": types.SimpleNamespace(DotProductAttention=DotProductAttention),
        "transformer_engine_torch": Extension(),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.cuda, "default_generators", {None: Generator()})
    return modules


def test_every_op_matches_the_reference_and_leaves_the_generator(installed):
    ran = set()
    for case in cases_for("te", CPU):
        sample = sample_of(case, CPU)
        (candidate,) = te.candidates(case.op, sample.args)
        if candidate.refusal(sample.args) is None:
            verify(candidate, case.op, sample)
            ran.add(case.op)
    assert ran == set(te.SERVES)
    assert torch.cuda.default_generators[None].offset == 0


def test_its_tanh_gelu_never_stands_for_the_exact_one(installed):
    args = torch.ones(8, 64), "none"
    assert "tanh form" in next(te.candidates("gelu", args)).refusal(args)
    assert offers("te", "gelu_and_mul", args[:1], named=True) == ([], None)


def test_a_release_without_silu_says_so(installed, monkeypatch):
    monkeypatch.delattr(Extension, "silu")
    args = torch.ones(8, 64), False
    assert "does not have it" in next(te.candidates("silu", args)).refusal(args)


def test_it_takes_part_only_when_named_or_imported(installed, monkeypatch):
    args = torch.ones(8, 64), False
    assert offers("te", "silu", args) == ([], "it takes part only when it is named in `backends`, or already imported")
    assert gate.untested("te", CPU) is None
    assert len(offers("te", "silu", args, named=True)[0]) == 1
    monkeypatch.setitem(sys.modules, "transformer_engine", types.ModuleType("transformer_engine"))
    assert len(offers("te", "silu", args)[0]) == 1


def test_nvidias_build_from_source_is_a_reason(installed):
    installed["transformer_engine.common"].te_rocm_build = False
    assert "NVIDIA's TransformerEngine" in offers("te", "silu", (torch.ones(8, 64), False), named=True)[1]


@pytest.mark.parametrize(
    ("distributions", "reason"),
    [
        ({}, "not installed"),
        ({"transformer_engine": "2.4.0", "transformer_engine_cu12": "2.4.0"}, "NVIDIA's"),
        ({"transformer_engine": "1.9.0"}, "older than 2.0"),
        ({"transformer_engine": "2.4.0"}, None),
        ({"transformer_engine_rocm7": "2.17.0", "transformer_engine_rocm_torch": "2.17.0"}, None),
        ({"transformer_engine_rocm": "1.14.0"}, "1.14.0 is older"),
    ],
)
def test_the_package_is_told_apart_without_importing_it(distributions, reason, tmp_path, monkeypatch):
    for name, number in distributions.items():
        (tmp_path / "transformer_engine.py").write_text("raise SystemExit('imported')")
        (tmp_path / f"{name}-{number}.dist-info").mkdir()
        (tmp_path / f"{name}-{number}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(te, "why_not_rocm", lambda _: None)
    assert reason in te.why_unusable(CPU) if reason else te.why_unusable(CPU) is None
