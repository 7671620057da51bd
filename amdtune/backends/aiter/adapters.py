"""An adapter: one of aiter's functions, the calls that it can take, and how it is called."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from amdtune.backends import operands
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.native import declining, require_room
from amdtune.backends.own_kernels import specs_of
from amdtune.kernels.chip import Chip
from amdtune.ops import TensorSpec

SUPPORTED = ("gfx90a", "gfx942", "gfx950", "gfx11", "gfx12")
OLDER = ("gfx908", "gfx1030")  # only its flash attention knows these, and its compiled code fails to import there
INSTINCT = ("gfx90a", "gfx942", "gfx950")
WITH_ASSEMBLY = ("gfx942", "gfx950")


class Adapter(NamedTuple):
    op: str
    name: str
    places: Sequence[str]  # where the function is, in the newest release first
    refusal: Callable[..., str | None]  # of the chip and the call's specs
    kernel: Callable[..., Kernel]  # of the function, the chip, the result's spec and the call's specs
    chips: tuple[str, ...] = SUPPORTED
    why_too_old: Callable[[Release, Function], str | None] = lambda *_: None
    rough_rtol: float = 0.0


def adapted(backend: str, adapter: Adapter, chip: Chip, release: Release | str) -> Candidate:
    if isinstance(release, str):
        return declining(backend, adapter.name, "", release)
    function = release.function(*adapter.places)
    if function is None:
        return declining(backend, adapter.name, release.version, f"aiter {release.number} does not have it")
    if reason := _why_absent(adapter, function, chip, release):
        return declining(backend, adapter.name, release.version, reason)

    def build(result: TensorSpec, *args: Any) -> Kernel:
        if function.is_compiled:  # it aborts if it cannot load its code
            require_room(chip.device)
        return adapter.kernel(function, chip, result, *specs_of(args))

    supports = operands.library_supports_unless(partial(adapter.refusal, chip), adapter.op, chip)
    return Candidate(backend, adapter.name, release.version, build, supports, True, rough_rtol=adapter.rough_rtol)


def _why_absent(adapter: Adapter, function: Function, chip: Chip, release: Release) -> str | None:
    if not chip.arch.startswith(adapter.chips):
        return f"it has no kernel for {chip.arch}"
    if function.is_compiled and release.why_only_triton:
        return release.why_only_triton
    return adapter.why_too_old(release, function)
