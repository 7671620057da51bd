"""The lines of a results file."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import torch

from amdtune.cache.machine import Machine, machine_of
from amdtune.ops import Call, TensorSpec, key_of

FORMAT = 1
STOCK = "stock"
_RESULT_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32")

Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]
Identity: TypeAlias = tuple[str, str, str]  # a candidate's backend, name and version


class Check(NamedTuple):
    """A candidate's result on one sample, against the reference."""

    error: Amount  # the largest absolute error
    scale: Amount  # the reference's largest absolute value
    stock_error: Amount


class Trial(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What one candidate did on one call. Times are seconds."""

    backend: str
    name: str
    version: str = ""
    time: Seconds | None = None  # the larger of host and device time
    host_time: Amount | None = None
    device_time: Seconds | None = None
    stock_time: Seconds | None = None  # measured in alternation with `time`
    stock_device_time: Seconds | None = None
    checks: tuple[Check, ...] = ()
    reason: str | None = None  # why it did not run, or was set aside
    refused: bool = False  # it declined this exact call, and is asked again about the next
    reuses_result: bool = False  # it returns the same memory twice, so its result is copied
    workspace: Annotated[int, msgspec.Meta(ge=0)] = 0  # bytes of a GPU's memory that it needs beside its result
    blind: bool = False  # it was checked on random data alone

    @property
    def identity(self) -> Identity:
        return self.backend, self.name, self.version

    @property
    def error(self) -> float | None:
        """The largest error, relative to the result's scale."""
        return max((check.error / (check.scale or 1) for check in self.checks), default=None)

    @property
    def speedup(self) -> float | None:
        return self.stock_time / self.time if self.time and self.stock_time else None


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How a decorated callable runs fastest for one signature."""

    form: str
    times: tuple[tuple[str, Seconds], ...] = ()  # of a whole call, in each form that was raced


class Line(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Trials of a call; or a note that it came `count` more times and wants tuning; or a callable's verdict."""

    format: int
    key: str
    machine: Machine
    call: Call | None = None
    result: TensorSpec | None = None  # stock's
    trials: tuple[Trial, ...] = ()
    count: Annotated[int, msgspec.Meta(ge=0)] = 0
    verdict: Verdict | None = None

    def __post_init__(self) -> None:
        if self.call is None and (self.verdict is None or self.trials or self.count):
            raise ValueError("the line has no `call`")
        if self.result and self.result.dtype not in _RESULT_DTYPES:
            raise ValueError(f"no op has a result of dtype {self.result.dtype!r}")


Place: TypeAlias = tuple[Machine, str]  # where the results keep something: a machine and a key


def place_of(call: Call, device: torch.device) -> Place:
    return machine_of(device), key_of(call)


def line_at(place: Place, call: Call | None, *trials: Trial, **fields: Any) -> Line:
    return Line(FORMAT, place[1], place[0], call, trials=trials, **fields)
