"""A process that runs candidates, so that their crash or hang ends nothing else. Both ends of it are here."""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from amdtune.cache.attempts import Announce
from amdtune.ops import Call
from amdtune.tuning.budget import Budget

# Not multiprocessing, whose children run the user's script again. Replies take the place of stdout, which libraries
# print to. Ctrl-C ends the worker with no traceback.
STARTUP = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
replies = os.dup(1)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from amdtune.tuning.worker import serve
serve(replies)
"""
# What a user, a scheduler or a lack of memory does to a process says nothing of the code in it.
_INTERRUPTED = (-1, -signal.SIGINT, -signal.SIGTERM, -9, 0xC000013A)

_WINDOWS_CRASHES = 0xC0000000  # and above
_WINDOWS_STATUSES = {
    0xC0000005: "access violation",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "aborted",
    0xE06D7363: "unhandled C++ exception",
}


class Progress(NamedTuple):
    call: Call
    state: Literal["tuned", "known", "skipped", "left"] | None  # None if the call goes on
    message: str | None = None


Job: TypeAlias = Callable[[Call, torch.device, Budget, Announce], Progress]  # it must pickle


class Order(NamedTuple):
    job: Job
    modules: Sequence[str]  # to import, as they register candidates
    calls: Sequence[Call]
    device: torch.device
    seconds: float


class Setup(NamedTuple):
    """How a worker is started."""

    variables: Mapping[str, str] = {}  # for ROCm's libraries, which read them once. An empty one is unset
    quiet: bool = False
    detached: bool = False  # from the terminal, so that Ctrl-C does not reach it


def serve(replies: int) -> None:
    """Replies with a job's announcements, and its Progress for each call. An order outlives the one who gave it."""

    def reply(message: object) -> None:
        with contextlib.suppress(OSError):
            os.write(replies, pickle.dumps(message))

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        order = pickle.load(sys.stdin.buffer)
        for module in order.modules:
            importlib.import_module(module)
        budget = Budget(order.seconds)
        reply(None)
        for call in order.calls:
            reply(order.job(call, order.device, budget, reply))


class Worker:
    """Each reply goes to the inbox, with this worker. The last is an EOFError."""

    def __init__(self, inbox: "SimpleQueue[tuple[Worker, Any]]", setup: Setup) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace") if setup.quiet else None  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name not in setup.variables}
        self._process = subprocess.Popen(
            [sys.executable, "-c", STARTUP, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=inherited | {name: value for name, value in setup.variables.items() if value},
            start_new_session=setup.detached,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) * setup.detached,  # a console of its own
        )
        threading.Thread(target=self._listen, args=(inbox,), name="amdtune-worker", daemon=True).start()

    def _listen(self, inbox: "SimpleQueue[tuple[Worker, Any]]") -> None:
        assert self._process.stdout
        with self._process.stdout as replies, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, pickle.load(replies)))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # its pipe closes before it has an exit status
        inbox.put((self, EOFError()))

    def send(self, order: Order) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # it has died, as the inbox will say
            pickle.dump(order, self._process.stdin)
            self._process.stdin.flush()

    @property
    def was_interrupted(self) -> bool:
        return self._process.returncode in _INTERRUPTED

    @property
    def ending(self) -> str:
        code = self._process.returncode or 0
        if code >= _WINDOWS_CRASHES:
            return _WINDOWS_STATUSES.get(code, f"exit status {code:#x}")
        return (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"

    def stop(self) -> str:
        """Returns the last line that a quiet worker printed."""
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if self._log is None:
            return ""
        with self._log as log:
            log.seek(0)
            return log.read().strip().rpartition("\n")[2][:300]
