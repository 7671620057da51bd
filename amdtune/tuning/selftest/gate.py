"""AMD's libraries can end the process, so each races only after its self-test, which runs in the background."""

import functools
import hashlib
import logging
import shutil
import threading
import time
import warnings
from pathlib import Path

import torch
from filelock import FileLock
from tqdm import tqdm

from amdtune.backends import Candidate, explain, registry
from amdtune.backends.native import declining, family_of
from amdtune.folders import cache_folder
from amdtune.kernels.chip import chip_of
from amdtune.ops import Args
from amdtune.tuning.selftest import examine
from amdtune.tuning.selftest.findings import Findings, forget_lacks

logger = logging.getLogger("amdtune")

PATIENCE_SECONDS = 30.0  # from its start. A test that takes longer is building, and its candidates join later
UNTESTED = "its self-test has not finished on this machine. Its candidates join when it has"
_BUILD_TOOLS = ("c++", "hipcc", "ninja")


@functools.cache
def _our_code() -> str:
    """Findings are of our adapters and cases as much as of the library, and must not outlive them."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("backends/**/*.py"), *package.glob("ops/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _path_of(backend: str, version: str, device: torch.device) -> Path:
    chip = chip_of(device)
    identity = _our_code(), version, chip.arch, chip.cus, str(torch.__version__), torch.version.hip, torch.version.cuda
    # A library's failed build does not say that a tool was missing.
    tools = list(filter(shutil.which, _BUILD_TOOLS)) if registry.native(backend).BUILDS else []
    digest = hashlib.sha256(repr((identity, tools)).encode()).hexdigest()[:16]
    return cache_folder() / "selftest" / f"{backend}-{digest}.jsonl"


class Gate:
    def __init__(self, backend: str, device: torch.device) -> None:
        module = registry.native(backend)
        self.backend, self.ops, self.device = backend, module.SERVES, device
        self.path, self.cases = _path_of(backend, module.version(), device), examine.cases_for(backend, device)
        self._findings: Findings | None = None
        self._done, self._lock = threading.Event(), threading.Lock()
        self._deadline: float | None = None  # of all waiting. None until the test is started
        self._owes_warning = False

    def findings(self) -> Findings | None:
        """None until a test has ended. The process that started it warns once of a crash."""
        if self._findings is None and self._deadline is None:
            so_far = Findings.read(self.path)
            if so_far.cover(self.cases) and not (so_far.lack or self._has_lost_builds(so_far)):
                self._findings = so_far
        if self._findings and self._owes_warning:
            self._owes_warning = False
            if what := self._findings.failure or self._findings.crashes:
                warnings.warn(
                    f"amdtune: tuning goes on without {'' if self._findings.failure else 'part of '}the {self.backend} "
                    f"backend: {what}. `amdtune selftest --backend {self.backend}` shows more, and tests it anew.",
                    stacklevel=2,
                )
        return self._findings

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

    def is_overdue(self) -> bool:
        """No call waits for it any longer."""
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _has_lost_builds(self, findings: Findings) -> bool:
        """As in a new container. Building them again must not fall to a user's call."""
        return bool(findings.built and findings.built.difference(registry.native(self.backend).built_files()))

    def _run(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.test.lock"):  # the ranks of a job share one test
                if self._has_lost_builds(Findings.read(self.path)):
                    self.path.unlink()
                forget_lacks(self.path)
                examine.examine(self.path, self.backend, self.device, self.cases, quick=True, detached=True)
                findings = Findings.read(self.path)
        except (examine.Interrupted, OSError) as error:  # not on disk, so the next process tries again
            findings = Findings([])
            findings.failure = f"its self-test failed: {explain(error)}"
        self._findings = findings
        registry.announce_change()
        self._done.set()


@functools.cache
def gate_of(backend: str, device: torch.device) -> Gate:
    return Gate(backend, device)


def untested(backend: str, device: torch.device, named: bool = False) -> Gate | None:
    """The self-test that a backend still owes before it may race on this device."""
    if backend not in registry.NATIVE or registry.why_left_out(backend, device, named):
        return None
    gate = gate_of(backend, device)
    return None if gate.findings() else gate


def offers(backend: str, op: str, args: Args, named: bool = False) -> tuple[list[Candidate], str | None]:
    """The registry's offers, as far as the self-test admits them.

    A backend that is `untested` may offer candidates, so that a stored winner, which has run on this kind of machine,
    needs no self-test. A race must leave them out.
    """
    device = args[0].device
    is_gated = backend in registry.NATIVE and not registry.why_left_out(backend, device, named)
    if not (is_gated and op in (gate := gate_of(backend, device)).ops):
        return registry.offers(backend, op, args, named)
    findings, registered = gate.findings(), registry.registered(backend, op)
    if findings is None and registry.native(backend).BUILDS:
        gate.start()
        return registered, UNTESTED
    if findings and findings.failure:
        return registered, findings.failure
    offered, unusable = registry.offers(backend, op, args, named)
    admitted, dtype = {}, str(args[0].dtype).removeprefix("torch.")
    for candidate in offered:
        family = family_of(candidate.name)
        if findings and candidate not in registered and (reason := findings.why_barred(op, family, dtype)):
            # One refusal stands for the whole family.
            admitted[family] = declining(backend, family, candidate.version, candidate.refusal(args) or reason)
        else:
            admitted[candidate.name] = candidate
    return list(admitted.values()), unusable
