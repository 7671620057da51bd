"""All that a new op takes: softplus(input, beta), with one right candidate and one that overflows."""

import torch
import torch.nn.functional as F

import amdtune
from amdtune.ops.base import Bound, Op, as_float, spells
from amdtune.ops.cases import spec


class Softplus(Op):
    def condition(self, input, beta):
        input.mul_(60)

    def awkward_cases(self, dtype):
        yield "view", spec(dtype, 7, 33, gap=2, skip=1), 1.0
        yield "steep", spec(dtype, 500), 4.0


SOFTPLUS = Softplus("softplus", F.softplus)


@spells(F.softplus, torch.ops.aten.softplus)
def _softplus(input, beta=1.0):
    return Bound(SOFTPLUS, (input, as_float(beta)))


def stable(input, beta):
    return torch.logaddexp(input * beta, input.new_zeros(())) / beta


def naive(input, beta):
    return (input * beta).exp().log1p() / beta


for candidate in (stable, naive):
    amdtune.register("softplus", candidate, backend="toy")
