"""Keeping a capture from breaking the program's other threads. While it lasts, CUDA and torch refuse them two things:
to wait for the whole device, and to draw from the generator that the graph draws from."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from amdtune import _private
from amdtune.forms.graph.gpu import Gpu

# Packages whose threads never use the GPU.
_HOUSEKEEPERS = ("tqdm", "ipykernel", "IPython", "jupyter_client", _private.COMPILE_WORKERS)
_SETTLING_SECONDS = 0.02
_LONGEST_WAIT = 30  # seconds, in case that the captured call needs a lock which the waiting thread holds


def other_threads_run() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return not all(map(_is_harmless, others))


def _is_harmless(thread: threading.Thread) -> bool:
    packages = (getattr(code, "__module__", None) or "" for code in (type(thread), getattr(thread, "_target", None)))
    is_known = thread.name.startswith(("amdtune", "Dummy-")) or thread in _private.compiler_threads()
    return is_known or any(each.startswith(_HOUSEKEEPERS) for each in packages)


@contextlib.contextmanager
def holding_back_waits(ended: threading.Event, own_wait: Callable[[], None]) -> Iterator[None]:
    """Another thread that waits for the device first waits for the capture to end."""
    owner = threading.get_ident()

    def before_waiting() -> None:
        if threading.get_ident() == owner:
            own_wait()
        else:
            ended.wait(_LONGEST_WAIT)

    with _private.before_device_waits(before_waiting):
        yield


def others_are_drawing(gpu: Gpu) -> bool:
    """Looking takes a moment, in which the waits for the device that have begun get under way."""
    position = gpu.random_position()
    time.sleep(_SETTLING_SECONDS)
    return gpu.random_position() != position
