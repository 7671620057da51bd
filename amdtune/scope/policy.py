"""Checking the keywords of a policy. Modules that were pickled with 0.1.0 find `Policy` here."""

import difflib
import numbers
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from amdtune.backends import backend_names, registry
from amdtune.cache import STOCK, default_path
from amdtune.ops import OPS, Tolerance
from amdtune.policy import Kind, OnMiss, Policy


class Settings(TypedDict, total=False):
    """The keywords of `amdtune.tuned`. None leaves a field to the scope around, or to its default."""

    backends: Iterable[str] | None
    ops: Iterable[str] | None
    tolerance: Tolerance | float | None
    persist: str | os.PathLike[str] | bool | None
    on_miss: OnMiss | None
    budget: float | None
    intercept: Kind | None
    keep_strides: bool | None
    graph: bool | None
    enabled: bool | None
    skip_stock: Iterable[str] | None
    compile: bool | None


def parse_policy(settings: Settings) -> Policy:
    _require_known("policy field", settings, Policy._fields, TypeError)
    policy = Policy(**{name: _PARSERS[name](value) for name, value in settings.items() if value is not None})
    if policy.persist is None and os.environ.get("AMDTUNE_PERSIST"):
        _results_path(default_path(), "AMDTUNE_PERSIST")
    return policy


def _require_known(what: str, names: Iterable[Any], known: Sequence[str], error: type[Exception] = ValueError) -> None:
    for name in names:
        if name not in known:
            guess = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(name), known, 1))
            raise error(f"unknown {what} {name!r}.{guess} Choose from: {', '.join(known)}")


def _names(field: str, value: Any) -> list[Any]:
    if not isinstance(value, Iterable):
        raise TypeError(f"`{field}` must be a list of names, not {value!r}")
    return [value] if isinstance(value, str) else list(value)


def _backends(value: Any) -> frozenset[str]:
    names = _names("backends", value)
    if not all(name in (STOCK, *registry.BUILT_IN) for name in names):  # only then is it worth loading plug-ins
        _require_known("backend", names, backend_names())
    return frozenset(names)


def _ops(field: str, value: Any) -> frozenset[str]:
    names = _names(field, value)
    _require_known("op", names, sorted(OPS))
    return frozenset(names)


def _tolerance(value: Any) -> tuple[Tolerance]:
    return (value if isinstance(value, Tolerance) else Tolerance(rtol=value),)


def _persist(value: Any) -> Path | Literal[False]:
    if value is False:
        return False
    if not (value is True or isinstance(value, (str, os.PathLike))):
        raise TypeError(f"`persist` must be the path of a file, or False for memory only, not {value!r}")
    return _results_path(default_path() if value is True else value, "`persist`")


def _results_path(value: str | os.PathLike[str], source: str) -> Path:
    """A block may be entered for each token, and resolving takes a system call for each folder."""
    try:
        if not os.path.isabs(path := os.path.expanduser(value)):
            path = os.path.join(os.getcwd(), path)
        file = os.stat(path)
    except OSError:
        return _resolved(value, source)
    return _resolved_once(path, source, (file.st_dev, file.st_ino))


@lru_cache(maxsize=64)
def _resolved_once(value: str, source: str, file: tuple[int, int]) -> Path:
    return _resolved(value, source)


def _resolved(value: str | os.PathLike[str], source: str) -> Path:
    path = Path(value).expanduser().resolve()
    if os.path.isdir(path) or os.fspath(value).endswith(("/", os.sep)):
        raise ValueError(f"{source} is the folder {path}: name a file, such as {path / 'results.jsonl'}")
    return path


def _budget(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`budget` must be a number of seconds, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"`budget` is {value}: give seconds, 0 or more, or math.inf for no limit")
    return float(value)


def _one_of(field: str, choices: Sequence[str]) -> Any:
    def parse(value: Any) -> Any:
        _require_known(f"`{field}`", [value], choices)
        return value

    return parse


def _flag(field: str) -> Any:
    def parse(value: Any) -> bool:
        if value not in (True, False):
            raise TypeError(f"`{field}` must be True or False, not {value!r}")
        return bool(value)

    return parse


_PARSERS: dict[str, Any] = {
    "backends": _backends,
    "ops": partial(_ops, "ops"),
    "skip_stock": partial(_ops, "skip_stock"),
    "tolerance": _tolerance,
    "persist": _persist,
    "on_miss": _one_of("on_miss", get_args(OnMiss)),
    "budget": _budget,
    "intercept": _one_of("intercept", get_args(Kind)),
    "keep_strides": _flag("keep_strides"),
    "graph": _flag("graph"),
    "compile": _flag("compile"),
    "enabled": _flag("enabled"),
}
