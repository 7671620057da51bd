"""What users saved with 0.1.0."""

import copy
import io

import pytest
import torch
from torch import nn

import amdtune
from tests.fakes import ROOT


def saved_and_loaded(module):
    torch.save(module, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("again", [lambda module: module, copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_decorated_module_loads_and_is_tuned_under_its_policy(fakes, again):
    fakes.add(backend="torch"), fakes.add(cost=0.1)
    module = again(torch.load(ROOT / "tests/fixtures/module-0.1.pt", weights_only=False))
    x = torch.randn(3, 4)
    torch.testing.assert_close(module(x), nn.Sequential(*module)(x))
    report = amdtune.report(module)
    assert {(row.op, row.backend) for row in report.rows} == {("linear", "torch"), ("gelu", "stock")}
    assert "no graph: the call runs on the CPU" in str(report)


@pytest.mark.parametrize("again", [lambda module: module, copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_so_does_one_with_its_own_forward_and_a_scope(fakes, again):
    fakes.add()
    module = again(torch.load(ROOT / "tests/fixtures/module-with-own-forward-0.1.pt", weights_only=False))
    x = torch.randn(3, 8)
    torch.testing.assert_close(module(x), module[0](x))
    assert [(row.op, row.backend) for row in amdtune.report(module).rows] == [("linear", "fake")]
    with module.scope:
        module[1](module[0](x))
    assert [row.op for row in module.scope.report().rows] == ["gelu"]
