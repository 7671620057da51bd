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
