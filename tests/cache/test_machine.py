"""The machine that a measurement holds for."""

import types

import torch

from amdtune.cache import machine_of


def test_a_miopen_that_torch_was_not_built_for_is_recorded_and_stops_nothing(monkeypatch):
    def incompatible():
        raise RuntimeError("cuDNN version incompatibility")

    card = types.SimpleNamespace(name="Radeon", gcnArchName="gfx1100", multi_processor_count=48)
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.backends.cudnn, "version", incompatible)
    monkeypatch.setattr(torch._C, "_cudnn", types.SimpleNamespace(getVersionInt=lambda: 3005001), raising=False)
    assert machine_of.__wrapped__(torch.device("cuda:0")).dnn == "3005001"
