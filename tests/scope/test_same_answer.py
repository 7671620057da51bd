"""Seeded programs run twice, with and without amdtune, while their state and sizes change between calls."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import choice


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Linear(8, 8)
        self.scale, self.noise, self.calls = 1.0, 0.0, 0

    def forward(self, image):
        self.calls += 1
        maps = F.interpolate(F.silu(self.norm(self.conv(image))), scale_factor=2)
        tokens = maps.view(len(maps), 8, -1).mT[:, None, :40]
        mixed = self.out(F.scaled_dot_product_attention(tokens, tokens, tokens, scale=self.scale))
        return maps, F.layer_norm(mixed, (8,)) + self.noise * torch.randn(8) + self.calls


CHANGES = [
    lambda model, draw: None,
    lambda model, draw: setattr(model, "scale", draw),
    lambda model, draw: setattr(model, "noise", draw),
    lambda model, draw: setattr(model.norm, "eps", draw),
    lambda model, draw: model.conv.weight.data.mul_(0.5 + draw),
    lambda model, draw: setattr(model.out.weight, "data", model.out.weight.data.t()),
    lambda model, draw: setattr(model.conv, "bias", None if draw < 0.5 else nn.Parameter(torch.randn(8))),
    lambda model, draw: model.norm.register_forward_hook(lambda _, __, out: out * (0.5 + draw)),
    lambda model, draw: model.to(torch.float64 if draw < 0.3 else torch.float32),
]
POLICIES = [{}, {"intercept": "dispatch"}, {"keep_strides": False}, {"on_miss": "later"}, {"skip_stock": ["conv2d"]}]


def program(seed, model, block):
    dice, results = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(8):
        dice.choice(CHANGES)(model, dice.random())
        shape = dice.choice([1, 2]), 4, dice.randint(6, 20), dice.randint(6, 20)
        for _ in range(dice.randint(1, 5)):
            image = torch.randn(shape, dtype=model.conv.weight.dtype) * dice.choice([0, 1, 1, 30])
            if dice.random() < 0.1:
                image[0, 0, 0, 0] = torch.nan
            with dice.choice([torch.no_grad, torch.inference_mode])(), block():
                results.append(model(image))
        amdtune.tune_pending()
    return results, torch.get_rng_state()


@pytest.mark.usefixtures("however_small", "fakes")
@pytest.mark.parametrize("seed", range(20))
def test_a_program_whose_state_changes_gives_stocks_answers(monkeypatch, seed):
    monkeypatch.setattr(choice, "beats_stock", lambda trial: trial.backend != "stock")
    policy, stock = POLICIES[seed % len(POLICIES)], Network()
    scope, model = amdtune.tuned(**policy), copy.deepcopy(stock)
    expected, state = program(seed, stock, contextlib.nullcontext)
    results, our_state = program(
        seed, *((scope(model), contextlib.nullcontext) if seed % 2 else (model, lambda: scope))
    )
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3, equal_nan=True, check_stride=not policy)
    assert torch.equal(our_state, state)
    assert any(row.backend == "torch" for row in scope.report().rows)
