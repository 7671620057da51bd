"""A backend's one self-test on a machine: starting it in the background, waiting a little, and its verdict."""

import functools
import hashlib
import logging
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from tqdm import tqdm

from amdtune.backends.candidate import explain
from amdtune.backends.native import NativeBackend
from amdtune.backends.selftest import child, journal
from amdtune.backends.selftest.journal import Record, Verdict
from amdtune.folders import cache_folder
from amdtune.kernels.chip import chip_of

logger = logging.getLogger("amdtune")

PATIENCE_SECONDS = 30.0  # from its start. A test that takes longer is building, and its candidates join later


@functools.cache
def _our_code() -> str:
    """A verdict is on our adapters and cases as much as on the library, and must not outlive them."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("backends/**/*.py"), *package.glob("ops/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def journal_path(backend: str, version: str, device: torch.device) -> Path:
    chip = chip_of(device)
    identity = _our_code(), version, chip.arch, chip.cus, str(torch.__version__), torch.version.hip, torch.version.cuda
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return cache_folder() / "selftest" / f"{backend}-{digest}.jsonl"


class Gate:
    def __init__(self, name: str, backend: NativeBackend, device: torch.device, on_verdict: Callable[[], None]) -> None:
        self.backend, self.ops, self.device = name, backend.SERVES, device
        self.path = journal_path(name, backend.version(), device)
        self._on_verdict = on_verdict
        self._verdict: Verdict | None = None
        self._done, self._lock = threading.Event(), threading.Lock()
        self._deadline: float | None = None  # of all waiting. None until the test is started
        self._owes_warning = False

    def verdict(self) -> Verdict | None:
        """None until a test has ended. The process that started it warns once of a crash."""
        if self._verdict is None and self._deadline is None and journal.is_complete(records := journal.read(self.path)):
            self._verdict = Verdict(records)
        if self._verdict and self._owes_warning:
            self._owes_warning = False
            if what := self._verdict.failure or self._verdict.crashes:
                warnings.warn(
                    f"amdtune: tuning goes on without {'' if self._verdict.failure else 'part of '}the {self.backend} "
                    f"backend: {what}. `amdtune selftest --backend {self.backend}` shows more, and tests it anew.",
                    stacklevel=2,
                )
        return self._verdict

    def start(self) -> None:
        with self._lock:
            if self._deadline is None:
                self._deadline, self._owes_warning = time.monotonic() + PATIENCE_SECONDS, True
                logger.info("testing the %s backend in a child process, once for this machine", self.backend)
                threading.Thread(target=self._run, name=f"amdtune-selftest-{self.backend}", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether the test has ended. All waits for one test together take no longer than the first one may."""
        self._deadline = deadline = min(self._deadline or 0, time.monotonic() + seconds)
        if time.monotonic() < deadline and not self._done.is_set():
            title = f"amdtune: testing the {self.backend} backend, once for this machine"
            with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False, disable=None) as line:
                while (left := deadline - time.monotonic()) > 0 and not self._done.wait(min(left, 0.5)):
                    line.update()
        return self._done.is_set()

    def _run(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"):  # the ranks of a job share one test
                child.complete(self.path, self.backend, self.device, ["--quick"])
            self._verdict = Verdict(journal.read(self.path))
        except (child.Interrupted, OSError) as error:  # not on disk, so the next process tries again
            self._verdict = Verdict([Record("unusable", detail=explain(error))])
        self._on_verdict()
        self._done.set()
