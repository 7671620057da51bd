"""Sites and changes of layout, in programs whose images have several names and are written in place.

AMDTUNE_FULL_SWEEP=1 takes ten times as many programs.
"""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.compiling import compiled, fresh_dynamo, inductor_ties, sites_in, without_inductor  # noqa: F401
from tests.platforms import FULL_SWEEP

PROGRAMS = 400 if FULL_SWEEP else 40
MAY_HAVE_WINNERS = ["fused_conv", "conv_batch_norm", "group_norm_silu", "group_norm", "batch_norm", "silu", "pad"]

# Each takes the images `a` and `b`, and gives one of their shape.
CONVOLUTIONS = [
    "F.conv2d({a}, w, None, 1, 1)",
    "F.conv2d(F.pad({a}, (1, 1, 1, 1), 'replicate'), w, v)",
    "F.conv2d(torch.cat([{a}[:, :2], {b}[:, 2:]], 1), w, None, 1, 1)",
    "F.batch_norm(F.conv2d({a}, w, None, 1, 1), v, v.exp())",
]
OTHERS = ["F.group_norm({a}, 2)", "F.silu(F.group_norm({a}, 2))", "F.silu({a})", "{a}.tanh()", "{a} + {b}"]
# Not dropout: in inference it returns its input, which torch.compile itself takes for a copy.
SAME_VALUES = ["{a}.contiguous()", "{a}.clone()", "{a} / 1.0", "{a}.float()", "{a}[:]", "{a}.detach()"]
WRITES = ["F.relu({a}, True)", "{a}.mul_(0.5)", "{a}.add_({b}.tanh())", "({b}[0].neg_(), {a})[1]", "(w.neg_(), {a})[1]"]


def source_of(draw):
    names, lines = ["x", "y"], ["def program(x, y, w, v):"]
    for number in range(draw.randint(4, 10)):
        step = draw.choice(draw.choice([CONVOLUTIONS, OTHERS, SAME_VALUES, WRITES]))
        a, b = draw.choice([names[-1], names[-1], draw.choice(names)]), draw.choice(names)
        lines.append(f"t{number} = {step.format(a=a, b=b)}")
        names.append(f"t{number}")
    return "\n    ".join([*lines, f"return F.conv2d({names[-1]}, w), {draw.choice(names)}"])


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_results_strides_and_writes_are_stock_s(seed, fakes, graphs, winners_get_sites):
    draw, names = random.Random(seed), {"torch": torch, "F": F}
    print(source := source_of(draw))
    exec(source, names)
    for op in ["conv2d", *draw.sample(MAY_HAVE_WINNERS, 4)]:
        fakes.add(op)
    ours = compiled(names["program"], keep_strides=seed % 4 == 0)
    args = torch.randn(2, 4, 6, 7), torch.randn(2, 4, 6, 7), torch.randn(4, 4, 3, 3) / 6, torch.randn(4)
    copies = [each.clone() for each in args]
    with draw.choice([torch.no_grad, torch.inference_mode])():
        got, expected = (*ours(*args), *args), (*names["program"](*copies), *copies)
    torch.testing.assert_close(got, expected, check_stride=True, rtol=1e-3, atol=1e-3)
    assert sites_in(graphs)
