"""Running a self-test in child processes, one after another, until its journal is complete."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace

from amdtune.backends.selftest import journal

WORKER = "amdtune.offline.selftest"
STALL_SECONDS = 3600.0  # with no progress. One of aiter's modules can take most of that to build on a small host
TRY_LATER = 75  # a worker's exit status when memory ran out
# What a user, a scheduler or a lack of memory does to a process says nothing of the library in it.
_NOT_ITS_FAULT = (TRY_LATER, -signal.SIGINT, -signal.SIGTERM, -9)


class Interrupted(Exception):
    """The test ended with no verdict."""


def complete(
    path: Path, backend: str, device: torch.device, options: Sequence[str] = (), stall_seconds: float = STALL_SECONDS
) -> None:
    """A child that dies is recorded against what it had started, and the next one skips that."""
    command = [sys.executable, "-m", WORKER, str(path), backend, str(device), *options]
    while not journal.is_complete(before := journal.read(path)):
        status, last_words = _run(command, path, stall_seconds)
        written = journal.read(path)[len(before) :]
        if journal.is_complete(written):  # even if the library then crashed in its exit handlers
            return
        ending = f"it made no progress in {stall_seconds:g} s" if status is None else _describe(status)
        detail = f"{ending}: {last_words}" if last_words else ending
        if status in _NOT_ITS_FAULT or not written or written[-1].state != "started":
            raise Interrupted(detail)
        journal.append(path, replace(written[-1], state="crashed", detail=detail))


def _run(command: Sequence[str], path: Path, stall_seconds: float) -> tuple[int | None, str]:
    """Returns the exit status, or None for a stall, and the last line of output."""
    # The child finds the packages that this process would, and shares no pipe with it: it may outlive this process,
    # because a build of aiter's that is cut short leaves a lock that hangs every later one.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=path.parent, env=environment
        )
        status = _wait(child, path, stall_seconds)
        log.seek(0)
        return status, log.read().strip().rpartition("\n")[2][:300]


def _wait(child: subprocess.Popen[bytes], path: Path, stall_seconds: float) -> int | None:
    progress = journal.read(path)
    while True:
        try:
            return child.wait(stall_seconds)
        except subprocess.TimeoutExpired:
            before, progress = progress, journal.read(path)
        if progress == before:
            child.kill()
            child.wait()
            return None


def _describe(status: int) -> str:
    return f"the process died ({signal.strsignal(-status)})" if status < 0 else f"the process exited with {status}"
