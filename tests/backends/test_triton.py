"""When the Triton backend is unusable, and which stored trials it still answers for."""

import importlib.util
import shutil
import sys
import types

import pytest
import torch

from amdtune.backends import offers
from amdtune.backends import source_version as versions
from amdtune.backends import triton as backend
from amdtune.kernels.chip import amd_chip
from amdtune.ops import TensorSpec

triton = pytest.importorskip("triton")
GPU = torch.device("cuda:0")


@pytest.fixture
def on_amd(monkeypatch):
    """Triton's driver starts as AMD's does: it builds a C module, with Triton's own code."""

    class Config:
        @property
        def active(self):
            source = '#include <Python.h>\n#error "a driver that builds is not needed here"'
            return triton.runtime.build.compile_module_from_src(source, "hip_utils")

    def pretend(arch, starts=True):
        monkeypatch.setattr(torch.version, "hip", "7.1")
        monkeypatch.setattr(backend, "chip_of", lambda device: amd_chip(device, arch, 40))
        started = types.SimpleNamespace(active=types.SimpleNamespace(get_current_target=lambda: arch))
        monkeypatch.setattr(triton.runtime, "driver", started if starts else Config())

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return pretend


@pytest.mark.skipif(sys.platform == "win32", reason="triton-windows brings a compiler")
def test_with_no_c_compiler_it_is_unusable_and_says_what_to_install(on_amd, monkeypatch, tmp_path):
    on_amd("gfx1100", starts=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    reason = backend.why_unusable(GPU)
    assert "Failed to find C compiler" in reason
    assert "python3-dev" in reason


@pytest.mark.parametrize(
    ("arch", "version", "usable"),
    [
        ("gfx906", "3.7.0", False),
        ("gfx906", "3.8.0", True),
        ("gfx900", "3.8.0", False),
        ("gfx90c", "3.8.0", False),
        ("gfx803", "3.8.0", False),
        ("gfx908", "3.6.0", True),
        ("gfx90a", "3.6.0", True),
        ("gfx1010", "3.7.1", True),
        ("gfx1010", "3.8.0", False),
        ("gfx1013", "3.8.0", False),
        ("gfx1012", "3.8.0", True),
    ],
)
def test_it_is_unusable_on_a_chip_that_triton_rejects(on_amd, monkeypatch, arch, version, usable):
    on_amd(arch)
    monkeypatch.setattr(triton, "__version__", version)
    reason = backend.why_unusable(GPU)
    assert reason is None if usable else arch in reason


def test_triton_windows_has_no_amd_driver_before_3_5(on_amd, monkeypatch):
    on_amd("gfx1100")
    monkeypatch.setattr(backend, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    assert "from version 3.5" in backend.why_unusable(GPU)


@pytest.mark.parametrize(
    ("platform", "version", "advice"),
    [
        ("win32", "2.9.1+rocm7.2", '"triton-windows==3.5.*"'),
        ("win32", "2.10.0a0+rocm7.11", '"triton-windows==3.6.*"'),
        ("win32", "2.8.0a0+gitfc14c65", "needs torch 2.9 or later"),
        ("win32", "2.99.0", "triton-windows, in the version that its page pairs with torch 2.99.0"),
        ("linux", "2.10.0+rocm7.1", "do not take PyPI's"),
    ],
)
def test_the_advice_to_install_fits_the_platform(monkeypatch, platform, version, advice):
    with monkeypatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        patch.setattr(sys, "platform", platform)
        patch.setattr(torch, "__version__", version)
        patch.setattr(torch.version, "hip", "7.1")
        reason = backend.why_unusable(GPU)
    assert advice in reason


RELEASED = "activation attention channel_norm conv gemm grouped library_conv resample row_norm"


def version_of(file, root=versions._ROOT):
    module = types.ModuleType("kernel")
    module.__file__ = root / file
    return versions.source_version(module)


@pytest.mark.parametrize("file", ["hip/plans.py", *(f"triton/{name}.py" for name in RELEASED.split())])
def test_the_trials_that_users_have_stored_still_serve(file):
    """An edit to a kernel fails this. If each schedule keeps its results and its speed, put the file's new digest in
    `_AS_RELEASED`. If not, the stored trials must go: take the kernel off this list."""
    assert version_of(file) == {"triton": "07259d28", "hip": "ef951f36"}[file.partition("/")[0]]


@pytest.mark.parametrize(
    ("edited", "outdated"),
    [
        ("triton/attention.py", {"triton/attention.py"}),
        ("triton/tiles.py", {"triton/gemm.py"}),
        ("triton/channelwise.py", {"triton/library_conv.py"}),
        ("triton/new.py", set()),
        ("hip/kernels.hip", {"hip/plans.py"}),
        ("hip/conv.hip", set()),
        ("chip.py", {"triton/attention.py", "triton/gemm.py", "triton/library_conv.py", "hip/plans.py"}),
    ],
)
def test_an_edit_outdates_only_the_kernels_that_use_the_file(monkeypatch, tmp_path, edited, outdated):
    files = "triton/attention.py", "triton/gemm.py", "triton/library_conv.py", "hip/plans.py"
    before = {file: version_of(file) for file in files}
    root = shutil.copytree(versions._ROOT, tmp_path / "kernels")
    monkeypatch.setattr(versions, "_ROOT", root)
    with (root / edited).open("a") as source:
        source.write("\n")
    assert {file for file in files if version_of(file, root) != before[file]} == outdated


@pytest.mark.gpu
def test_bf16_parts_lose_nothing_where_a_large_mean_cancels(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, weight = 1000 + torch.randn(1, 64, 128, 128, device=device), torch.randn(32, 64, 3, 3, device=device)
    weight -= weight.mean((1, 2, 3), keepdim=True)
    args, exact = (x, weight, None, (1, 1), (0, 0), (1, 1), 1), torch.conv2d(x.double(), weight.double())
    in_parts = [c for c in offers("triton", "conv2d", args)[0] if c.name.startswith("bf16x6") and not c.refusal(args)]
    if not in_parts:
        pytest.skip("needs Triton 3.6 and matrix units")
    stock = torch.conv2d(*args)
    ours = in_parts[0].build(TensorSpec.of(stock), *args)(*args)
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max()
