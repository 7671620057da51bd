"""A `with` block gives each kind of training step one verdict, for both its passes."""

import copy
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amdtune
from amdtune import _private
from amdtune.forms import overhead
from amdtune.tuning import timing
from tests.fakes import calls_in

x, STEPS = torch.randn(4, 8), 10


class Model(nn.Module):
    """It notes whether each of its passes is intercepted."""

    def __init__(self, recomputes=False):
        super().__init__()
        self.layer, self.recomputes, self.passes = nn.Linear(8, 8), recomputes, []

    def note(self, _=None):
        self.passes.append(bool(_private.dispatch_modes()))

    def inner(self, x):
        self.note()
        return self.layer(x).tanh()

    def forward(self, x):
        out = checkpoint(self.inner, x, use_reentrant=False) if self.recomputes else self.inner(x)
        if out.requires_grad:
            out.register_hook(self.note)
        return out


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """Of a pass, by its form."""
    seconds = {"stock": 1, "intercept": 2}
    monkeypatch.setattr(timing, "time_whole_call", lambda run: (run(), seconds[run.func.__self__.name]))
    return seconds


def train(*models, batch=x, backward=torch.Tensor.backward):
    """One step. Returns whether its passes were intercepted."""
    for model in models:
        model.passes.clear()
        batch = model(batch)
    backward(batch.sum())
    return {each for model in models for each in model.passes}


def block(**policy):
    return amdtune.tuned(intercept="dispatch", **{"backends": ["fake"], **policy})


@pytest.mark.parametrize("one_block", [True, False])
@pytest.mark.parametrize(("cost", "form"), [(2, "stock"), (0.5, "intercept")])
def test_both_passes_follow_the_verdict(fakes, seconds, one_block, cost, form):
    fake, model, seconds["intercept"] = fakes.add(), Model(), cost
    twin, engine = copy.deepcopy(model), torch.autograd._engine_run_backward
    for _ in range(1 if one_block else STEPS):
        with block() as scope:
            for _ in range(STEPS if one_block else 1):
                served = calls_in(fake, lambda: train(model))
    for _ in range(STEPS):
        train(twin)
    assert (model.passes, bool(served)) == ([form == "intercept"] * 2, form == "intercept")
    (verdict,) = scope.report().whole_calls
    assert (verdict.callable, verdict.form, verdict.times["stock"]) == ("Model.forward+backward", form, 2)
    torch.testing.assert_close(model.layer.weight.grad, twin.layer.weight.grad)
    assert torch.autograd._engine_run_backward is engine


def test_a_step_has_one_form_for_all_its_modules_and_what_they_recompute(fakes):
    fakes.add()
    models = Model(recomputes=True), Model(recomputes=True)
    with block():
        forms = [train(*models) for _ in range(STEPS)]
    assert ({len(each) for each in forms}, forms[0], forms[-1]) == ({1}, {True}, {False})
    assert [len(model.passes) for model in models] == [3, 3]


def test_a_winner_in_the_backward_pass_alone_keeps_the_step_intercepted(fakes, seconds):
    fake, seconds["intercept"] = fakes.add("layer_norm_backward"), 0.5
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    with block():
        served = [calls_in(fake, lambda: model(x).square().sum().backward()) for _ in range(STEPS)]
    assert served[-3:] == [1] * 3


def test_gradients_that_are_returned(fakes):
    fakes.add()
    model, found = Model(), []
    with block():
        for _ in range(STEPS):
            form = train(model, backward=lambda loss: found.extend(torch.autograd.grad(loss, model.layer.weight)))
    assert form == {False}
    torch.testing.assert_close(found, found[:1] * STEPS)


def test_calls_between_the_passes_and_other_models_keep_their_winners(fakes, seconds):
    fake, model, other = fakes.add(), Model(), Model()
    with block():
        for _ in range(STEPS):
            train(model)
        assert calls_in(fake, lambda: other.layer(x)) == 1
        seconds["intercept"] = 0.5
        with torch.no_grad():
            assert [calls_in(fake, lambda: other(x)) for _ in range(300)][-1] == 1


@pytest.mark.parametrize("policy", [{"skip_stock": ["linear"]}, {"keep_strides": False}, {"on_miss": "record"}])
def test_some_policies_need_every_call(fakes, policy):
    fakes.add()
    model = Model()
    with block(**policy):
        assert [train(model) for _ in range(STEPS)] == [{True}] * STEPS


def test_a_very_slow_stock_gets_no_turn(fakes, seconds, monkeypatch):
    fakes.add(cost=0.1)
    model, seconds["intercept"] = Model(), 1e-5
    monkeypatch.setattr(overhead, "_seconds_per_interception", lambda: (0, 1e-7))
    with block():
        assert [train(model) for _ in range(STEPS)] == [{True}] * STEPS


def test_a_new_candidate_brings_a_new_race(fakes, seconds):
    fakes.add(cost=2)
    model = Model()
    with block():
        assert [train(model) for _ in range(STEPS)][-1] == {False}
        fake, seconds["intercept"] = fakes.add(), 0.5
        assert [calls_in(fake, lambda: train(model)) for _ in range(STEPS)][-1]


def test_a_step_whose_backward_pass_fails_is_no_measurement(fakes):
    fakes.add()
    model = Model()
    for _ in range(3):
        with block():
            train(model)
    with pytest.raises(RuntimeError, match="out of memory"), block() as scope:  # noqa: PT012
        (out := model(x)).register_hook(Mock(side_effect=RuntimeError("out of memory")))
        out.sum().backward()
    assert scope.report().whole_calls[0].times == {"intercept": 4}


def test_a_backward_pass_that_fails_leaves_the_block_intercepting(fakes):
    fake, model = fakes.add(), Model()
    with block():
        for _ in range(STEPS):
            train(model)
        (loss := model(x).sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        assert calls_in(fake, lambda: model.layer(x)) == 1
