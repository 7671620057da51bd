"""The cases of a self-test: the awkward ones, and those that reach the kernels which take only tidy calls."""

from collections.abc import Collection, Iterator

import torch

from amdtune.backends import registry
from amdtune.kernels.chip import chip_of
from amdtune.kernels.views import FLOATS
from amdtune.offline.cases import Case, cases, fp8_cases, spec


def cases_for(
    backend: str, device: torch.device, ops: Collection[str] | None = None, dtypes: Collection[str] | None = None
) -> list[Case]:
    found = [case for dtype in FLOATS for case in [*cases(dtype), *tidy_cases(dtype)]]
    if device.type == "cuda" and (fp8 := chip_of(device).fp8_dtypes):
        found += all_fp8_cases(*fp8)
    if backend in registry.NATIVE:
        found = [case for case in found if case.op in registry.native(backend).SERVES]
    return [case for case in found if (not ops or case.op in ops) and (not dtypes or case.specs[0].dtype in dtypes)]


def all_fp8_cases(e4m3: str, e5m2: str) -> list[Case]:
    a, b, one = spec(e5m2, 64, 256), spec(e4m3, 256, 128, order=(1, 0)), spec("float32")
    mixed = Case("scaled_mm", "mixed", (a, b, one, one, None, None, "torch.float16", False))
    return [*fp8_cases(e4m3), mixed]


def tidy_cases(t: str) -> Iterator[Case]:
    def attention(name: str, length: int, head: int, causal: bool) -> Case:
        heads = spec(t, 2, 4, length, head, order=(0, 2, 1, 3))
        return Case("scaled_dot_product_attention", name, (heads, heads, heads, None, 0.0, causal, None, False))

    yield Case("matmul", "dense_batch", (spec(t, 3, 64, 128), spec(t, 3, 128, 192, order=(0, 2, 1)), None))
    yield Case("matmul", "row_major_batch", (spec(t, 2, 40, 64), spec(t, 2, 64, 72), None))
    yield Case("silu", "rows", (spec(t, 2, 9, 512), False))
    for causal in (False, True):
        yield attention("long" + "_causal" * causal, 256, 128, causal)
        yield attention("short" + "_causal" * causal, 72, 96, causal)
