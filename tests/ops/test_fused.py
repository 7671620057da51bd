"""The fused ops of `amdtune.functional`, against the ops that they stand for."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.functional import channel_rms_norm_silu, conv_batch_norm, fused_conv, group_norm_silu, linear_activation
from tests.fakes import only_row

x, filters, bias = torch.randn(2, 4, 5, 6), torch.randn(4, 4, 3, 3), torch.randn(4)
weight, statistics = torch.randn(4, 6), {"running_mean": bias, "running_var": bias.abs()}
CALLS = {
    "conv_batch_norm": (
        lambda x: conv_batch_norm(x, filters, padding=1, **statistics, norm_bias=bias, residual=x, activation="relu"),
        lambda x: F.relu(x + F.batch_norm(F.conv2d(x, filters, padding=1), bias, bias.abs(), None, bias)),
    ),
    "linear_activation": (
        lambda x: linear_activation(x, weight, bias, activation="relu"),
        lambda x: (x @ weight.T + bias).clamp(min=0),
    ),
    "group_norm_silu": (lambda x: group_norm_silu(x, 2, bias), lambda x: F.silu(F.group_norm(x, 2, bias))),
    "channel_rms_norm_silu": (
        lambda x: channel_rms_norm_silu(x, bias),
        lambda x: F.silu(F.rms_norm(x.movedim(1, -1), (4,), bias, 0).movedim(-1, 1)),
    ),
    "fused_conv": (
        lambda x: fused_conv(
            x, filters, bias, (2, 1), [(1, 0), 1], padding_mode="replicate", upsample=(2, 1), residual=x
        ),
        lambda x: x + F.conv2d(F.pad(x.repeat_interleave(2, 2), (1, 1, 1, 0), "replicate"), filters, bias, (2, 1)),
    ),
}


@pytest.mark.parametrize("op", CALLS)
def test_outside_a_scope_it_is_the_ops_that_it_fuses(op):
    fused, apart = CALLS[op]
    torch.testing.assert_close(fused(x), apart(x))


@pytest.mark.parametrize("op", CALLS)
def test_it_runs_unfused_for_a_gradient(fakes, intercept, op):
    (fused, apart), fake, leaf = CALLS[op], fakes.add(op), x.clone().requires_grad_()
    with amdtune.tuned(intercept=intercept, backends=["fake"]):
        gradient = torch.autograd.grad(fused(leaf).square().sum(), leaf)
    torch.testing.assert_close(gradient, torch.autograd.grad(apart(leaf).square().sum(), leaf), rtol=1e-4, atol=1e-3)
    assert fake.calls == 0


@pytest.mark.parametrize("op", CALLS)
def test_autocast_gives_the_same_dtype_in_a_scope(fakes, intercept, op):
    fused = CALLS[op][0]
    fakes.add(op)
    with torch.autocast("cpu", torch.bfloat16):
        expected = fused(x)
        with amdtune.tuned(intercept=intercept, backends=["fake"]):
            torch.testing.assert_close([fused(x), fused(x)], [expected] * 2, rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fused_conv(x[0], filters), r"3, 4 or 5 dimensions, not \[4, 5, 6\]"),
        (lambda: fused_conv(x, filters, padding_mode="reflect"), "not 'reflect'"),
        (lambda: fused_conv(x, filters, padding=(1, 1, 1, 1)), "padding needs 2 values"),
        (lambda: fused_conv(x, filters, padding="same"), "whole numbers, not 'same'"),
        (lambda: fused_conv(x, filters, padding=-1), "cannot be negative"),
        (lambda: fused_conv(x, filters, upsample=3), "not by 3"),
        (lambda: fused_conv(x, filters, upsample=2.0), "upsample must be whole numbers"),
        (lambda: fused_conv(x, filters, residual=x), "must match the size"),
        (lambda: conv_batch_norm(x, filters, **statistics, activation="gelu"), "not 'gelu'"),
        (lambda: conv_batch_norm(x, filters[:3], **statistics), "running_mean should contain 3 elements"),
        (lambda: channel_rms_norm_silu(x, bias[:3]), "a value a channel"),
        (lambda: linear_activation(x, weight, activation="tanh"), "not 'tanh'"),
        (lambda: linear_activation(x, weight.T, activation="relu"), "cannot be multiplied"),
        (lambda: group_norm_silu(x, 3), "divisible"),
    ],
)
def test_a_bad_argument_is_named(fakes, call, message):
    fakes.add("fused_conv")
    with amdtune.tuned(), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize(("relu", "wins"), [(torch.relu, True), (lambda y: torch.fmax(y, y.new_zeros(())), False)])
def test_a_relu_that_hides_nan_loses_its_race(fakes, relu, wins):
    fakes.add("linear_activation", lambda *args: relu(F.linear(*args[:3])))
    with amdtune.tuned(backends=["fake"]) as scope:
        linear_activation(x, weight, bias, activation="relu")
    assert (only_row(scope).backend == "fake") is wins
