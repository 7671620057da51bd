"""The process-wide off switch."""

import os

_disabled = False
_environment_overruled = False


def _disabled_by_environment() -> bool:
    return os.environ.get("AMDTUNE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def is_off() -> bool:
    return _disabled or (not _environment_overruled and _disabled_by_environment())


def turn(on: bool) -> None:
    global _disabled, _environment_overruled
    _disabled, _environment_overruled = not on, on and _disabled_by_environment()
