"""What Triton's launcher is given."""

import struct
import types

import pytest
import torch

from amdtune import _private
from amdtune.kernels.views import scratch
from amdtune.ops.cases import spec
from tests.kernels.triton.absent_gpu import AbsentGpu, absent_chip

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces Triton's driver")


def test_kernels_share_one_launcher_and_get_their_own_parameters(monkeypatch):
    from amdtune.kernels.triton import activation, launch, row_norm

    chip, signatures, launches, binaries = absent_chip("sm_90", monkeypatch), [], [], []

    def launcher_cls(_, src, metadata):
        signatures.append(src.signature)
        return lambda *args: launches.append(args[9:])

    utils = types.SimpleNamespace(
        load_binary=lambda *_: ("module", "function", 32, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": chip.shared_bytes},
    )
    monkeypatch.setattr(AbsentGpu, "launcher_cls", launcher_cls, raising=False)
    monkeypatch.setattr(AbsentGpu, "utils", utils, raising=False)
    compile_triton = _private.compile_triton
    monkeypatch.setattr(_private, "compile_triton", lambda *args: binaries.append(compile_triton(*args)))
    activation.Plain(chip, launch.Schedule((128,)), "silu", scratch(100))
    row_norm.RmsNorm(chip, launch.Schedule((2, 64)), scratch(1, 64), spec("float32", 1, 64), (64,), None, 1e-5)

    x, out = torch.empty(2, 64)
    _, norm = map(_private.LoadedTriton, binaries)
    norm.launcher((1, 1, 1), lambda: 0, [launch.Free(1), 64, 64, 1e-5, False, True, 2, 64, None])(x, None, None, out)
    (eps,) = struct.unpack("I", struct.pack("f", 1e-5))
    assert launches == [(x.data_ptr(), out.data_ptr(), 1, 64, 64, eps, *[0] * (len(signatures[1]) - 6))]
    assert signatures[0] == signatures[1]
