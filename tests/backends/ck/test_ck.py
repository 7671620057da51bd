"""The `ck` backend's Python side, against a stand-in for the compiled binding and a stand-in for hipcc.

tests/backends/rocm builds and drives the real binding.
"""

import ctypes
import math
import types

import pytest
import torch
import torch.nn.functional as F

from amdtune.backends import ck
from amdtune.backends.ck import toolchain
from amdtune.backends.ck.binding import Binding
from amdtune.kernels import libraries
from amdtune.ops.cases import Case, spec
from amdtune.tuning.selftest.examine import cases_for
from tests.contract import sample_of, verify
from tests.pretend import CPU

DTYPES = torch.float16, torch.bfloat16, torch.float32
DECLINED = {"views", "grouped_view", "long_groups", "no_parameters"}  # unaligned, or without a weight and a bias


class StandInBinding:
    """Reads dense channels-last memory, as binding.cpp does. Instance 1 needs a workspace and an even batch."""

    def __init__(self, names=("Device<1, 2>\ntype_a", "Device<1, 2>\ntype_b")):
        self.ran = []
        self.amdtune_ck_text = lambda: self.text.encode()
        self.amdtune_ck_count = lambda _: len(names)
        self.amdtune_ck_name = lambda _, index: setattr(self, "text", names[index])
        self.amdtune_ck_workspace = lambda p, index: -1 if index and p._obj.batch % 2 else 64 * index
        self.amdtune_ck_run = lambda p, *args: self._run(p._obj, *args)

    def _run(self, p, index, x, weight, bias, out, workspace, stream):
        def last(address, *shape):
            dtype = DTYPES[p.dtype]
            memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
            return torch.frombuffer(memory, dtype=dtype).view(shape).movedim(-1, min(1, len(shape) - 1))

        assert bool(workspace) == bool(index)
        channels, filters = p.groups * p.channels, p.groups * p.filters
        if not filters:
            parameters = last(weight, channels).float(), last(bias, channels).float()
            shape = p.batch, p.input[0], channels
            last(out, *shape).copy_(F.group_norm(last(x, *shape).float(), p.groups, *parameters, p.eps))
        else:
            x, weight = (
                last(x, p.batch, *p.input[: p.dims], channels),
                last(weight, filters, *p.window[: p.dims], p.channels),
            )
            geometry = (each[: p.dims] for each in (p.stride, p.padding, p.dilation))
            result = (F.conv2d if p.dims == 2 else F.conv3d)(x.float(), weight.float(), None, *geometry, p.groups)
            last(out, p.batch, *p.output[: p.dims], filters).copy_(result)
        self.ran.append(index)
        return 0


def instances(case, stand_in):
    sample = sample_of(case, CPU)
    offered = ck.instances(case.op, sample.args, ck.chip_of(CPU), Binding(stand_in, CPU), "1")
    return sample, [candidate for candidate in offered if not candidate.refusal(sample.args)]


@pytest.mark.parametrize("case", cases_for("ck", CPU, ck.PLANS, ["float16", "float32"]), ids=str)
def test_tensors_reach_the_binding_channels_last_and_come_back_as_stocks(case, pretend_gpu):
    pretend_gpu(ck)
    sample, accepting = instances(case, StandInBinding())
    assert bool(accepting) == (case.name not in DECLINED)
    for candidate in accepting:
        verify(candidate, case.op, sample)


def test_an_instance_goes_by_its_name_wherever_it_is_in_the_list(pretend_gpu):
    pretend_gpu(ck)
    case = Case(
        "conv2d", "", (spec("float32", 2, 4, 5, 5), spec("float32", 4, 4, 1, 1), None, (1, 1), (0, 0), (1, 1), 1)
    )
    _, (first, second) = instances(case, StandInBinding())
    assert first.name != second.name
    sample, reordered = instances(case, stand_in := StandInBinding(("Device<1, 2>\ntype_b", "Device<1, 2>\ntype_a")))
    verify(next(candidate for candidate in reordered if candidate.name == first.name), case.op, sample)
    assert stand_in.ran == [1]


@pytest.fixture
def rocm(pretend_gpu, tmp_path, monkeypatch):
    """A folder shaped like ROCm, whose hipcc only fails."""
    pretend_gpu(ck)
    files = {
        "bin/hipcc": f"#!/bin/sh\necho ran >> {tmp_path}/runs; echo 'ld: error: no instance library'; exit 1",
        "include/ck/ck.hpp": "",
        "include/ck/version.h": "#define CK_VERSION 1.2.0",
        "include/hip/hip_version.h": "#define HIP_VERSION_MAJOR 7",
    }
    for name, text in files.items():
        (path := tmp_path / "rocm" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(toolchain, "find", toolchain.find.__wrapped__)
    monkeypatch.setattr(libraries, "file_of", lambda name: tmp_path / name)
    return tmp_path / "rocm"


def test_only_the_self_test_builds_and_a_failure_names_its_error(rocm, tmp_path):
    args = torch.ones(4, 8), torch.ones(8, 8), None
    (unbuilt,) = ck.candidates("linear", args)
    with pytest.raises(RuntimeError, match="not built"):
        unbuilt.build(None, *args)
    assert not (tmp_path / "runs").exists()
    ck.load(CPU)
    with pytest.raises(RuntimeError, match=r"failed to build.*no instance library"):
        unbuilt.build(None, *args)
    assert not list(tmp_path.rglob("*.so"))


def test_a_rocm_of_another_major_version_than_torchs_is_not_used(rocm, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    assert "has HIP 7, and torch has HIP 6" in toolchain.find()


def test_on_windows_the_binding_is_said_to_need_linux(rocm, monkeypatch):
    (rocm / "bin/hipcc").rename(rocm / "bin/hipcc.exe")
    monkeypatch.setattr(toolchain, "sys", types.SimpleNamespace(platform="win32"))
    assert "needs Linux" in toolchain.find()
