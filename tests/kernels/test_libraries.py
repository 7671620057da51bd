"""Finding the copy of a library that torch brings."""

import pytest
import torch

from amdtune.kernels import libraries


@pytest.mark.parametrize("name", ["libexample.so", "libexample.so.13", "libexample-672ee683.so.11.2"])
def test_a_neighbour_with_a_longer_name_is_not_taken_for_it(name, tmp_path, monkeypatch):
    (folder := tmp_path / "torch/lib").mkdir(parents=True)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    for each in ("libexample-builtins.so.13.0", "libexampleLt.so.13", name):
        (folder / each).touch()
    assert libraries.path_of("example") == str(folder / name)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("hipblaslt", "_rocm_sdk_libraries_gfx110X_all/bin/libhipblaslt.dll"),
        ("hipblas", "_rocm_sdk_libraries_gfx110X_all/bin/hipblas.dll"),
        ("rocblas", "_rocm_sdk_libraries_gfx110X_all/bin/rocblas.dll"),
        ("hiprtc", "_rocm_sdk_core/bin/hiprtc0701.dll"),
        ("amdhip64", "_rocm_sdk_core/bin/amdhip64_7.dll"),
    ],
)
def test_the_names_in_the_windows_wheels(name, file, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr(libraries.Path, "exists", lambda _: False)  # Windows has no /proc
    for each in (file, "_rocm_sdk_core/bin/hiprtc-builtins0701.dll", "_rocm_sdk_core/bin/hipblaslt-bench.exe"):
        (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / each).touch()
    assert libraries.path_of(name) == str(tmp_path / file)
