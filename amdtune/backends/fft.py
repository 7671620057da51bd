"""Convolution by FFT, for large filters.

Every input reaches every output through the spectrum. So one NaN fills the result, exact zeros are lost, and a loud
passage buries a quiet one in its rounding errors. That is why this backend races only when it is named.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amdtune.backends.candidate import Candidate
from amdtune.backends.torch.conv import CONVS, Conv, conv_supports
from amdtune.backends.torch.routes import WORKSPACE_BYTES
from amdtune.ops import Args
from amdtune.ops.conv import zero_pad

_VERSION = "1"
_MIN_TAPS = 49


def why_unusable(device: torch.device) -> str | None:
    return None


def candidates(op: str, args: Args) -> Iterator[Candidate]:
    if op in CONVS:
        yield Candidate.of(_convolve, "fft", "spectrum", _VERSION, conv_supports(_may_gain))


def _size(conv: Conv) -> list[int]:
    """The padded input's sizes, rounded up to three significant bits, which FFT libraries factor well."""
    sizes = [n + 2 * pad for n, pad in zip(conv.x.shape[2:], conv.padding, strict=True)]
    return [n + -n % (1 << max(0, n.bit_length() - 3)) for n in sizes]


def _may_gain(conv: Conv) -> bool | str:
    if math.prod(conv.kernel) < _MIN_TAPS * math.prod(conv.stride) or set(conv.dilation) != {1}:
        return "the filter is small or dilated"
    spectra = conv.weight.shape[0] * conv.weight.shape[1] * math.prod(_size(conv)) * 4
    return spectra <= WORKSPACE_BYTES or "the filters' spectra would take too much memory"


def _convolve(*args: Any) -> Tensor:
    conv = Conv(*args)
    wide, size = torch.promote_types(conv.x.dtype, torch.float32), _size(conv)
    signal = torch.fft.rfftn(zero_pad(conv.x, conv.padding).to(wide), size)
    filters = torch.fft.rfftn(conv.weight.to(wide), size).conj()  # the conjugate makes it a correlation
    if filters.shape[0] == conv.groups == signal.shape[1]:
        spectrum = signal * filters[:, 0]
    else:
        by_group = signal.unflatten(1, (conv.groups, -1)), filters.unflatten(0, (conv.groups, -1))
        spectrum = torch.einsum("ngc...,gkc...->ngk...", *by_group).flatten(1, 2)
    valid = (slice(0, (n - 1) * step + 1, step) for n, step in zip(conv.out_size, conv.stride, strict=True))
    out: Tensor = torch.fft.irfftn(spectrum, size)[(..., *valid)]
    if conv.bias is not None:
        out = out + conv.bias.view(-1, *[1] * len(size))
    return out.to(conv.x.dtype)
