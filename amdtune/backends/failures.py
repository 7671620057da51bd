"""Whose fault an exception is: a candidate's, the environment's, or nobody's, if a signal raised it."""

import itertools
import re
import signal
import traceback
from types import FrameType

import torch

# The status by which a C function says that memory ran out, by the start of its name.
_MEMORY_STATUSES = {"hipblasLt": 2, "cublasLt": 3, "rocblas_": 5, "(hip|cu)(Module|Launch)": 2, "(hip|nv)rtc": 1}
_NO_MEMORY = "|".join(
    [
        r"out.?of.?memory|not enough memory|t allocate|bad.alloc|MemoryError|alloc_?failed",
        *(rf"{prefix}\w* failed with status {status}\b" for prefix, status in _MEMORY_STATUSES.items()),
    ]
)
_NO_TOOL = r"C(\+\+)? compiler|Compiler: \S+ is not found|Ninja is required|ld\.lld not found|rtc-builtins"
_NO_HEADER = r"Python\.h|\.h(pp)?'?:? (No such file|file not found)"
_ENVIRONMENT = re.compile(
    rf"{_NO_MEMORY}|{_NO_TOOL}|{_NO_HEADER}|No space left|not enough space|t start new thread"
    r"|stream is capturing|during graph capture"
    r"|\b(OS|FileNotFound|Permission|BlockingIO|Interrupted|CalledProcess|Import|ModuleNotFound)Error",
    re.IGNORECASE,
)


def explain(error: BaseException) -> str:
    """An exception in one line. Never keep the exception itself: its traceback holds tensors.

    Whoever blames a candidate asks here. So an exception that is the program's own is raised again from here.
    """
    if _is_from_a_signal_handler(error):
        raise error
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:300]}" if message else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or bool(re.search(_NO_MEMORY, str(error), re.I))


def blames_the_environment(reason: str | None) -> bool:
    """Such a failure is no verdict: the candidate may work once there is memory, a compiler or a library."""
    return bool(reason and _ENVIRONMENT.search(reason))


def _is_from_a_signal_handler(error: BaseException) -> bool:
    """A handler runs on top of whatever it interrupts. It may have been uninstalled, or have dropped its arguments."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in codes or _was_given(frame, caller) for caller, frame in itertools.pairwise(frames))


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith("amdtune."):  # reading its variables would keep them alive
        return False
    values = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
    return any(value is caller for value in values)
