"""Where candidates come from: built-in backends, `register` and plug-ins."""

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Protocol, cast

import torch

from amdtune.backends.candidate import Candidate, Kernel, Supports
from amdtune.backends.failures import explain
from amdtune.backends.native import NativeBackend
from amdtune.backends.subnormals import sparing_gradients
from amdtune.ops import OPS, Args
from amdtune.ops.gemm import Gemm
from amdtune.ops.in_place import InPlace, OnCopies

ENTRY_POINT_GROUP = "amdtune.backends"
STOCK = "stock"
NATIVE = ("hipblaslt", "rocblas", "aiter", "ck", "te")  # each races only after its self-test
BUILT_IN = ("torch", "fft", "triton", "hip", "miopen", *NATIVE)  # modules of this package
_ON_REQUEST = {"fft": "it spreads a NaN or a rounding error everywhere", "miopen": "its searches can take minutes"}


class Backend(Protocol):
    """A built-in backend's module. Importing it is cheap: its library is imported by these functions."""

    def why_unusable(self, device: torch.device) -> str | None: ...

    def candidates(self, op: str, args: Args) -> Iterable[Candidate]: ...


_lock = threading.RLock()
_registered: dict[str, dict[tuple[str, str], Candidate]] = {}  # by op; the inner dicts are replaced, never changed
_plugins: dict[str, str] = {}  # why each failed to load; empty if it did not
_plugins_loaded = False
changes = 0  # to the registered candidates
on_change: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Registration:
    op: str
    candidate: Candidate

    def remove(self) -> None:
        """Take the candidate out of the race and out of dispatch. Its stored trials stay."""
        with _lock:
            _replace(self.op, {k: other for k, other in _registered[self.op].items() if other is not self.candidate})


def register(
    op: str, fn: Kernel, *, backend: str, name: str | None = None, supports: Supports | None = None, version: str = ""
) -> Registration:
    """Add a candidate for an op.

    `fn` and `supports` get the arguments of the op's `torch.nn.functional` form, positionally, with defaults filled
    in and autocast applied. `supports` returns True, or else False or a reason. Trials are stored under backend,
    name and version, so change `version` whenever `fn` changes.
    """
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}. The ops are: {', '.join(sorted(OPS))}")
    if not callable(fn) or not (supports is None or callable(supports)):
        raise TypeError("`fn` and `supports` must be callable")
    name = name or getattr(fn, "__name__", type(fn).__name__)
    if not (isinstance(backend, str) and isinstance(name, str) and isinstance(version, str)):
        raise TypeError("`backend`, `name` and `version` must be strings")
    if backend in ("", STOCK):
        raise ValueError(f"a backend cannot be called {backend!r}: choose a name of your own")
    candidate = _pure(op, Candidate.of(fn, backend, name, version, supports))
    with _lock:
        if (backend, name) in _registered.get(op, {}):
            raise ValueError(f"{op} has a candidate {backend}/{name} already: remove it, or pass another `name`")
        _replace(op, {**_registered.get(op, {}), (backend, name): candidate})
    return Registration(op, candidate)


def _pure(name: str, candidate: Candidate) -> Candidate:
    if not isinstance(op := OPS[name], InPlace):
        return candidate
    return replace(candidate, build=lambda *args: OnCopies(op, candidate.build(*args)))


def _replace(op: str, candidates: dict[tuple[str, str], Candidate]) -> None:
    global changes
    _registered[op] = candidates
    changes += 1
    announce_change()


def announce_change() -> None:
    for notify in on_change:
        notify()


def load_plugins() -> None:
    """Import each entry point of the group, and call it if it is a function. It registers its candidates."""
    global _plugins_loaded
    if _plugins_loaded:
        return
    with _lock:
        for entry_point in () if _plugins_loaded else metadata.entry_points(group=ENTRY_POINT_GROUP):
            if entry_point.name in _plugins:  # a plug-in opened a scope while it was loading
                continue
            _plugins[entry_point.name] = ""
            try:
                if callable(loaded := entry_point.load()):
                    loaded()
            except (Exception, SystemExit) as error:
                _plugins[entry_point.name] = reason = f"its plug-in failed to load: {explain(error)}"
                warnings.warn(f"amdtune: backend {entry_point.name!r} is unusable: {reason}", stacklevel=2)
        _plugins_loaded = True


def backend_names() -> list[str]:
    """Every name that an allowlist may hold."""
    load_plugins()
    registered = [backend for candidates in list(_registered.values()) for backend, _ in candidates]
    return list(dict.fromkeys([STOCK, *BUILT_IN, *_plugins, *registered]))


def module_of(backend: str) -> Backend:
    return cast(Backend, importlib.import_module(f"amdtune.backends.{backend}"))


def native(backend: str) -> NativeBackend:
    return cast(NativeBackend, module_of(backend))


@functools.cache
def _why_built_in_unusable(backend: str, device: torch.device) -> str | None:
    try:
        reason = module_of(backend).why_unusable(device)
        if backend in NATIVE and not reason:
            native(backend).version()  # reading it can fail too
    except (Exception, SystemExit) as error:
        return f"it failed to load: {explain(error)}"
    return reason


def why_unusable(backend: str, device: torch.device) -> str | None:
    return _why_built_in_unusable(backend, device) if backend in BUILT_IN else _plugins.get(backend) or None


def why_left_out(backend: str, device: torch.device, named: bool) -> str | None:
    """`named` says that an allowlist holds the backend."""
    if (reason := why_unusable(backend, device)) or named:
        return reason
    if backend in _ON_REQUEST:
        return f"it takes part only when it is named in `backends`, as {_ON_REQUEST[backend]}"
    # Its libraries load with global symbols, which have crashed other packages in the process.
    if backend == "te" and "transformer_engine" not in sys.modules:
        return "it takes part only when it is named in `backends`, or already imported"
    return None


def registered(backend: str, op: str) -> list[Candidate]:
    load_plugins()
    return [candidate for candidate in _registered.get(op, {}).values() if candidate.backend == backend]


def candidates(backend: str, op: str, args: Args) -> list[Candidate]:
    """Raises whatever a built-in backend does."""
    serves = backend in BUILT_IN and (backend not in NATIVE or op in native(backend).SERVES)
    built_in = module_of(backend).candidates(OPS[op].served_as or op, args) if serves else ()
    built_in = sparing_gradients("matmul" if isinstance(OPS[op], Gemm) else op, args, built_in)
    return [*registered(backend, op), *(_pure(op, each) for each in built_in)]


def offers(backend: str, op: str, args: Args, named: bool = False) -> tuple[list[Candidate], str | None]:
    """A backend's candidates for this call, and why it is unusable here, if it is."""
    load_plugins()
    if reason := why_left_out(backend, args[0].device, named):
        return registered(backend, op), reason
    try:
        return candidates(backend, op, args), None
    except (Exception, SystemExit) as error:
        return registered(backend, op), f"it failed to list its candidates: {explain(error)}"
