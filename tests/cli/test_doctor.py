"""`amdtune doctor`, and the options that it shares with `selftest`."""

import types

import pytest
import torch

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


@pytest.mark.parametrize("fused", [False, True])
def test_it_says_when_attention_falls_back_to_math(fused, monkeypatch):
    """torch's answers stand in for those of a Radeon."""
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName="gfx1151"))
    monkeypatch.setattr(doctor_advice, "has_fused_attention", lambda _: fused)
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "0")
    monkeypatch.delenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", raising=False)
    advice = " ".join(doctor_advice.advice_for(torch.device("cuda:0")))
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
