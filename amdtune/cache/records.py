"""The lines of a results file."""

import functools
import platform
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import torch

from amdtune.ops import Call, TensorSpec, key_of

FORMAT = 1
STOCK = "stock"
_RESULT_DTYPES = ("float16", "bfloat16", "float32", "float64")

Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]
Identity: TypeAlias = tuple[str, str, str]  # a candidate's backend, name and version


class Machine(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a measurement holds for: a kind of device, and the libraries behind stock."""

    device: str
    arch: str
    torch: str
    runtime: str = ""
    dnn: str = ""  # the version of the MIOpen or cuDNN that is loaded

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.device} ({self.arch})", f"torch {self.torch}", self.runtime]))

    def differences(self, here: "Machine") -> list[str]:
        pairs = zip(self.__struct_fields__, msgspec.structs.astuple(self), msgspec.structs.astuple(here), strict=True)
        return [f"{name} {theirs or 'none'}, not {ours or 'none'}" for name, theirs, ours in pairs if theirs != ours]


@functools.cache
def machine_of(device: torch.device) -> Machine:
    version = str(torch.__version__)
    if device.type == "cpu":
        return Machine(_cpu_name(), torch.backends.cpu.get_cpu_capability(), version)
    if device.type != "cuda":
        return Machine(device.type, platform.machine(), version)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    runtime = f"hip {torch.version.hip}" if torch.version.hip else f"cuda {torch.version.cuda}"
    dnn = str(torch.backends.cudnn.version() or "")
    return Machine(f"{gpu.name}, {gpu.multi_processor_count} CUs", arch, version, runtime, dnn)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return model[1] if model else platform.processor() or platform.machine()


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
