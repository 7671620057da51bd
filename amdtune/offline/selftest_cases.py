"""The cases of a self-test: the awkward ones, and those that reach the kernels which take only tidy calls."""

from collections.abc import Collection

import torch

from amdtune.backends import registry
from amdtune.kernels.chip import chip_of
from amdtune.kernels.views import FLOATS
from amdtune.ops.cases import Case, cases


def cases_for(
    backend: str, device: torch.device, ops: Collection[str] | None = None, dtypes: Collection[str] | None = None
) -> list[Case]:
    found = cases(*FLOATS, *(chip_of(device).fp8_dtypes if device.type == "cuda" else ()), tidy=True)
    if backend in registry.NATIVE:
        found = [case for case in found if case.op in registry.native(backend).SERVES]
    return [case for case in found if (not ops or case.op in ops) and (not dtypes or case.specs[0].dtype in dtypes)]
