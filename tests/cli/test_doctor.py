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

    def advice(arch="gfx1100", fused=True, nhwc=False, platform="linux", integrated=(False,), built_for=()):
        gpus = [
            types.SimpleNamespace(gcnArchName=f"{arch}:xnack-", name="Radeon", total_memory=2**34, is_integrated=each)
            for each in integrated
        ]
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: gpus[getattr(at, "index", at)])
        monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(doctor_advice, "sys", types.SimpleNamespace(platform=platform))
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


@pytest.mark.parametrize(("arch", "may_opt_in"), [("gfx1201", True), ("gfx1030", False), ("gfx908", False)])
def test_it_says_when_attention_falls_back_to_math(arch, may_opt_in, advice_on):
    assert "math kernel" not in advice_on(arch)
    advice = advice_on(arch, fused=False)
    assert "math kernel" in advice
    assert ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in advice) == ("slower or wrong" in advice) == may_opt_in


@pytest.mark.parametrize(
    ("machine", "advised"),
    [
        ({"arch": "gfx1100"}, set()),
        ({"arch": "gfx1151", "integrated": [True]}, {"amd-ttm"}),
        ({"arch": "gfx1151", "integrated": [True], "platform": "win32"}, {"Variable Graphics Memory"}),
        ({"arch": "gfx1036", "integrated": [True, False], "platform": "win32"}, {"also has a card: cuda:1"}),
        ({"arch": "gfx942", "integrated": [True]}, {"numa_balancing=0"}),  # MI300A
        ({"arch": "gfx1031", "built_for": ["gfx1030", "gfx90a:xnack-"]}, {"none for gfx1031"}),
        ({"arch": "gfx90a", "built_for": ["gfx1030", "gfx90a:xnack-"]}, {"numa_balancing=0"}),
    ],
)
def test_each_kind_of_machine_gets_its_own_advice(machine, advised, advice_on, monkeypatch, tmp_path):
    (balancing := tmp_path / "numa_balancing").write_text("1\n")
    monkeypatch.setattr(doctor_advice, "_NUMA_BALANCING", balancing)
    advice = advice_on(**machine)
    topics = (
        "amd-ttm",
        "Variable Graphics Memory",
        "also has a card: cuda:1",
        "numa_balancing=0",
        f"none for {machine['arch']}",
    )
    assert {topic for topic in topics if topic in advice} == advised


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_the_override_of_the_chip_is_not_called_safe_to_unset(platform, advice_on, monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert ("the GPU stops working" in advice_on(platform=platform)) == (platform == "linux")


@pytest.mark.parametrize(("tuning", "searches"), [("1", True), ("0", False)])
def test_tunableop_is_named_only_while_it_searches_and_with_what_it_gains(tuning, searches, advice_on, monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_ENABLED", "1")
    monkeypatch.setenv("PYTORCH_TUNABLEOP_TUNING", tuning)
    assert ("GEMM. Without it stock may get a slower kernel" in advice_on()) == searches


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
        (["selftest", "--report", "."], "cannot write ."),
    ],
)
def test_bad_options_are_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
