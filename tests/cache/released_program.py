"""The program that wrote tests/fixtures/format-1-verdicts.jsonl with 0.1.0."""

import torch
import torch.nn.functional as F
from torch import nn

import amdtune


def decorated(**policy):
    """Each with its argument."""

    def project(x, scale=2):
        return F.linear(x, torch.ones(6, 8)) * scale

    convnet = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8)).requires_grad_(False)
    yield amdtune.tuned(project, backends=["fake"], **policy), torch.ones(40, 8)
    yield amdtune.tuned(convnet, backends=["fake"], keep_strides=False, **policy), torch.ones(1, 4, 9, 9)
