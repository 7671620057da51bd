"""FP8 with a scale for each block. Stock has it only on some GPUs, and elsewhere a candidate serves with a warning."""

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import line_at, place_of, results_at
from amdtune.cache.recorder import recorder_for
from amdtune.kernels.chip import chip_of
from amdtune.ops import OPS, describe
from tests.fakes import only_row

pytestmark = [
    pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="this torch has no such function"),
    pytest.mark.filterwarnings("ignore:amdtune.*a candidate serves"),
]


def operands(device, rows, width):
    """With scales of blocks of 128 by `width` for the second, and the right product."""
    fp8 = chip_of(device).fp8_dtypes[0] if device.type == "cuda" else torch.float8_e4m3fn
    a, b = (torch.randn(n, 512, device=device).to(getattr(torch, str(fp8).removeprefix("torch."))) for n in (rows, 256))
    scale_a = torch.rand(4, rows, device=device).t()
    scale_b = torch.rand(2, 4, device=device).t() if width == 128 else torch.rand(4, 256, device=device)
    weight = b.t().float() * scale_b.repeat_interleave(128, 0).repeat_interleave(width, 1)
    return a, b.t(), scale_a, scale_b, a.float() * scale_a.repeat_interleave(128, 1) @ weight


def by_recipe(a, b, scale_a, scale_b):
    rows, square = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    second = (scale_b, square) if scale_b.shape[1] < b.shape[1] else (scale_b.t(), rows)
    return F.scaled_mm(a, b, scale_a, rows, *second)


@pytest.mark.parametrize("width", [1, 128])
@pytest.mark.parametrize("product", [by_recipe, lambda *args: torch._scaled_mm(*args, out_dtype=torch.bfloat16)])
def test_each_spelling_gives_the_product(fakes, intercept, device, product, width):
    if device.type == "cuda" and not chip_of(device).fp8_dtypes:
        pytest.skip("the chip has no FP8")
    with amdtune.tuned(intercept=intercept, ops=["block_scaled_mm"], backends=["torch"]) as scope:
        for rows in (32, 32, 72):
            *args, expected = operands(device, rows, width)
            assert (product(*args) - expected).abs().max() < 2e-2 * expected.abs().max()
    assert [bool(row.backend) for row in scope.report().rows] == [True, True]


def test_candidates_of_the_plain_fp8_product_get_no_blocks(fakes):
    plain, (*args, _) = fakes.add("scaled_mm"), operands(torch.device("cpu"), 32, 128)
    with amdtune.tuned() as scope:
        by_recipe(*args)
    assert (plain.calls, only_row(scope).op) == (0, "block_scaled_mm")


def test_scales_in_a_layout_that_stock_rejects_raise_its_error(intercept):
    a, b, scale_a, scale_b, _ = operands(torch.device("cpu"), 32, 128)
    with amdtune.tuned(intercept=intercept), pytest.raises((RuntimeError, ValueError), match="scal"):
        by_recipe(a, b, scale_a.contiguous(), scale_b)


def test_it_is_tuned_offline_from_its_record(cli, results):
    *args, expected = operands(torch.device("cpu"), 32, 128)
    call = describe(OPS["block_scaled_mm"], (*args, None, torch.bfloat16))
    recorder_for(results_at(results)).count(line_at(place_of(call, args[0].device), call))  # a CPU's stock rejects it
    cli("tune", results, "--device", "cpu")
    with amdtune.tuned(on_miss="error") as scope:
        assert (by_recipe(*args) - expected).abs().max() < 2e-2 * expected.abs().max()
    assert any(trial.name == "upcast" and trial.checks for trial in only_row(scope).trials)
