"""A worker's job that tells what its process started with."""

import os

from amdtune.tuning.worker import Progress

AT_START = dict(os.environ)


def tell(call, *_):
    return Progress(call, "known", f"{os.getpid()} {AT_START.get('MIOPEN_FIND_MODE')}")
