"""Calling C functions that return a status."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any


class StatusError(RuntimeError):
    """The library declined a call."""


def bind(library: ctypes.CDLL, symbol: str, parameters: Sequence[Any]) -> Callable[..., None]:
    function = library[symbol]  # not the attribute, which every user of this library would share
    function.argtypes = parameters

    def call(*args: Any) -> None:
        if status := function(*args):
            raise StatusError(f"{symbol} failed with status {status}")

    return call
