"""`amdtune doctor`, and the options that it shares with `selftest`."""

import types

import pytest
import torch

from amdtune import _private
from amdtune.backends import registry
from amdtune.cli import doctor_advice, main


def test_it_gives_the_versions_and_a_state_for_every_backend(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    lines = {line.split()[0]: line for line in reversed(capsys.readouterr().out.splitlines()) if line}
    assert torch.__version__ in lines["torch"]
    assert {"ROCm", "device", "architecture", *registry.BUILT_IN} <= set(lines)
    assert all(lines[backend].split(maxsplit=2)[1:] == ["unusable", "it needs a GPU"] for backend in registry.NATIVE)


@pytest.mark.parametrize(
    ("name", "value", "costly"),
    [
        ("HIP_LAUNCH_BLOCKING", "1", True),
        ("HIP_LAUNCH_BLOCKING", "0", False),
        ("MIOPEN_FIND_ENFORCE", "3", True),
        ("MIOPEN_FIND_ENFORCE", "1", False),
    ],
)
def test_it_names_variables_that_cost_speed(name, value, costly, monkeypatch, capsys):
    monkeypatch.setenv(name, value)
    main(["doctor", "--device", "cpu"])
    assert (f"{name}={value}" in capsys.readouterr().out) == costly


@pytest.fixture
def advice_on(monkeypatch):
    """torch's answers stand in for those of an AMD card."""
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    for name in ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "MIOPEN_FIND_MODE", "PYTORCH_MIOPEN_SUGGEST_NHWC"):
        monkeypatch.delenv(name, raising=False)

    def advice(arch="gfx1151", fused=True, nhwc=False):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=arch))
        monkeypatch.setattr(doctor_advice, "has_fused_attention", lambda _: fused)
        monkeypatch.setattr(_private, "miopen_keeps_channels_last", lambda _: nhwc)
        return " ".join(doctor_advice.advice_for(torch.device("cuda:0")))

    return advice


@pytest.mark.parametrize("version", ["2.9.1", "2.13.0"])
@pytest.mark.parametrize(
    ("arch", "nhwc", "advised"), [("gfx1100", False, "=1"), ("gfx1100", True, "=0"), ("gfx942", False, "=1")]
)
def test_advice_on_the_layout_follows_torch_and_names_its_risk(advice_on, version, arch, nhwc, advised, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    advice = advice_on(arch, nhwc=nhwc)
    assert f"PYTORCH_MIOPEN_SUGGEST_NHWC{advised}" in advice
    assert ("Radeons much slower" in advice) == (arch == "gfx1100")
    assert "NHWC" not in advice_on("gfx942", nhwc=True)


def test_it_names_the_remedy_for_miopens_searches(advice_on, monkeypatch):
    assert "MIOPEN_FIND_MODE=FAST" in advice_on()
    monkeypatch.setenv("MIOPEN_FIND_MODE", "2")
    assert "MIOPEN_FIND_MODE" not in advice_on()


@pytest.mark.parametrize(
    ("platform", "remedy", "other"), [("linux", "/dev/kfd", "Adrenalin"), ("win32", "Adrenalin", "/dev")]
)
def test_a_missing_gpu_gets_its_platforms_remedy(platform, remedy, other, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor_advice, "sys", types.SimpleNamespace(platform=platform))
    advice = " ".join(doctor_advice.advice_for(torch.device("cpu")))
    assert remedy in advice
    assert other not in advice


@pytest.mark.parametrize("fused", [False, True])
def test_it_says_when_attention_falls_back_to_math(fused, advice_on):
    advice = advice_on(fused=fused)
    assert ("math kernel" in advice) == ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in advice) == (not fused)
    assert "PYTORCH_MIOPEN_SUGGEST_NHWC=1" in advice


@pytest.mark.gpu
def test_it_asks_torch_whether_attention_is_fused(device):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not doctor_advice.has_fused_attention(device)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor", "--device", "cuda:99"], "there is no device 'cuda:99'"),
        (["selftest", "--device", "gpu"], "there is no device 'gpu'"),
        (["selftest", "--timeout", "nan"], "--timeout is nan"),
    ],
)
def test_bad_options_are_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
