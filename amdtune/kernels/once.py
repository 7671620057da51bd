"""Compiling once, though candidates that share a binary are built side by side."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


def once(function: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, but threads that ask for the same result wait for the one that makes it."""
    cached = functools.cache(function)
    locks: dict[Hashable, threading.Lock] = {}

    @functools.wraps(function)
    def call(*args: Hashable) -> T:
        with locks.setdefault(args, threading.Lock()):
            return cached(*args)

    return call
