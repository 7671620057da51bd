"""What the backends of AMD's libraries share."""

import gc
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn, Protocol

import torch

from amdtune.backends.candidate import Candidate
from amdtune.ops import Args

NEEDS_GPU = "it needs a GPU"
_LIBRARY_BYTES = 2**27  # several times what a handle or a code object takes


class NativeBackend(Protocol):
    """A backend whose library can end the process. It races only after a self-test in a child process.

    `why_unusable` and `version` run before that test, so they call nothing in the library. A candidate's name up to
    a colon is its family, which passes or fails as one. A list `CASES`, if it has one, adds to the ops' own cases.
    """

    SERVES: tuple[str, ...]  # the ops
    BUILDS: bool  # its first use on a machine compiles for long, so even a stored winner waits for the self-test

    def why_unusable(self, device: torch.device) -> str | None: ...

    def version(self) -> str: ...

    def load(self, device: torch.device) -> object:
        """Import, build or start the library. The self-test does this first, and an exception fails it."""

    def built_files(self) -> Iterable[Path]:
        """Only if it `BUILDS`: what it has built so far. A self-test holds only while those files are there."""

    def candidates(self, op: str, args: Args) -> Iterable[Candidate]: ...


def why_not_rocm(device: torch.device) -> str | None:
    if device.type != "cuda":
        return NEEDS_GPU
    return None if torch.version.hip else "it needs an AMD GPU and ROCm's build of torch"


def require_no_capture() -> None:
    """Call it before a library's blocking call. HIP refuses one while any stream is captured, on any thread."""
    others_count = torch.version.hip and threading.active_count() > 1
    if torch.cuda.is_current_stream_capturing() or (others_count and _is_any_stream_capturing()):
        raise RuntimeError("the library cannot start during graph capture")


def _is_any_stream_capturing() -> bool:
    """Neither HIP nor torch can be asked without ruining the capture. But whoever captures holds the stream."""
    for stream in [each for each in gc.get_objects() if type(each) is torch.cuda.Stream]:
        with torch.cuda.stream(stream):
            if torch.cuda.is_current_stream_capturing():
                return True
    return False


def require_room(device: torch.device) -> None:
    """Call it before a library allocates outside torch's pool: some end the process if they cannot."""
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] >= _LIBRARY_BYTES:
        return
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < _LIBRARY_BYTES:
        raise torch.OutOfMemoryError("the device is out of memory for the library's own needs")


def family_of(name: str) -> str:
    return name.partition(":")[0]


def declining(backend: str, family: str, version: str, reason: str) -> Candidate:
    """One line in the report for a whole family that cannot take a call, and not hundreds."""

    def build(*_: object) -> NoReturn:
        raise ValueError(reason)

    return Candidate(backend, family, version, build, lambda *_: reason)
