"""A note on disk of the candidate that is running, so that one which kills the process is not tried again."""

import contextlib
import ctypes
import glob
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from filelock import FileLock

from amdtune.cache import file
from amdtune.cache.records import Line
from amdtune.cache.results import Results

# Gets the line to store should the process die in the candidate that is about to run, and None once it has survived.
Announce: TypeAlias = Callable[[Line | None], None]

_SUFFIX = ".attempt"


class Attempts:
    """The note lies beside the results file. Its writer holds a lock, so a note with a free lock is a dead one's."""

    def __init__(self, results: Results) -> None:
        self._path = Path(f"{results.path}.{uuid.uuid4().hex}{_SUFFIX}") if results.is_on_disk else None
        self._cleanup = contextlib.ExitStack()
        self._note: BinaryIO | None = None  # it stays open: opening it for each run of a race adds up to seconds
        self._writing = threading.RLock()

    def __enter__(self) -> "Attempts":
        return self

    def __exit__(self, *_: object) -> None:
        self._path = None
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def announce(self, epitaph: Line | None) -> None:
        """If the process ends before the next announcement, the next one to tune adds `epitaph` to the results."""
        with self._writing:
            if self._path is None:
                return
            try:
                if self._note is None:
                    self._cleanup.enter_context(_owning(self._path))
                    self._note = self._cleanup.enter_context(self._path.open("wb", buffering=0))
                    self._cleanup.enter_context(_when_the_console_closes(self._withdraw))
                size = self._note.tell()
                self._note.seek(0)
                self._note.write((file.encode(epitaph) if epitaph else b"").ljust(size))
            except OSError:  # the results cannot be saved here either, which has its own warning
                self._path = None

    def _withdraw(self) -> None:
        with self._writing:
            self.announce(None)
            self._path = None


@contextlib.contextmanager
def _when_the_console_closes(action: Callable[[], None]) -> Iterator[None]:
    """That is how programs are often ended on Windows, through no fault of a candidate. Other handlers still run."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(lambda _: action() or 0)
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
            undo.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, handler, False)
        yield


def collect_epitaphs(results: Results) -> None:
    """Move the notes of dead processes into the results."""
    if results.path is None or not results.is_on_disk:
        return
    # Not Path.glob, which raises in a folder that cannot be read.
    for path in map(Path, glob.glob(f"{glob.escape(str(results.path))}.{'[0-9a-f]' * 32}{_SUFFIX}")):
        with contextlib.suppress(OSError, ValueError), _owning(path):  # its writer lives, or it is blank
            results.add([file.decode(path.read_bytes())])


@contextlib.contextmanager
def _owning(path: Path) -> Iterator[None]:
    lock_path = Path(f"{path}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
        lock_path.unlink(missing_ok=True)
