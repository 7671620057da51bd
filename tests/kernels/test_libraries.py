"""Finding the copy of a library that torch brings."""

import ctypes
import shutil
from pathlib import Path

import msgspec
import pytest
import torch

from amdtune.kernels import libraries
from tests.platforms import WINDOWS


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
        ("hipblas", "_rocm_sdk_libraries_gfx110X_all/bin/libhipblas.dll"),
        ("rocblas", "_rocm_sdk_libraries/bin/rocblas.dll"),
        ("rocblas", "_rocm_sdk_libraries_gfx110X_all/bin/rocblas.dll"),
        ("hiprtc", "_rocm_sdk_core/bin/hiprtc0701.dll"),
        ("amdhip64", "_rocm_sdk_core/bin/amdhip64_7.dll"),
    ],
)
def test_the_names_in_the_windows_wheels(name, file, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr(libraries, "_loaded", list)
    neighbours = "_rocm_sdk_core/bin/hiprtc-builtins0701.dll", "_rocm_sdk_core/bin/hipblaslt-bench.exe"
    for each in (file, f"_rocm_sdk_devel/bin/{Path(file).name}", *neighbours):
        (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / each).touch()
    assert libraries.path_of(name) == str(tmp_path / file)


def test_of_two_copies_the_one_that_is_loaded_is_taken(tmp_path, monkeypatch):
    """AMD's wheels for two families of chips can be installed side by side."""
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    name = "bin/twin.dll" if WINDOWS else "lib/libtwin.so.5"
    for family in ("gfx110X_all", "gfx120X_all"):
        (copy := tmp_path / f"_rocm_sdk_libraries_{family}" / name).parent.mkdir(parents=True)
        shutil.copy(msgspec._core.__file__, copy)
    assert libraries.path_of("twin") != str(copy)
    ctypes.CDLL(str(copy))
    assert libraries.path_of("twin") == str(copy)
