"""A stand-in for a native backend that really ends its process.

BRITTLE names the ways in which it misbehaves. Each child adds a line to the file that BRITTLE_STARTS names.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from amdtune.backends import Candidate

SERVES = ("gelu",)
BUILDS = False
calls = []


def why_unusable(device):
    return None


def version():
    return "1"


def built_files():
    return list(Path(os.environ["BRITTLE_STARTS"]).parent.glob("*.so"))


def load(device):
    if "builds" in os.environ["BRITTLE"]:
        Path(os.environ["BRITTLE_STARTS"]).with_name("kernels.so").touch()
    if "starves" in os.environ["BRITTLE"]:  # as hipblasLtCreate does
        print("Hip error: 'out of memory'(2) at hipblaslt.cpp:162", file=sys.stderr, flush=True)
        os._exit(1)
    if "unloadable" in os.environ["BRITTLE"]:
        raise SystemExit("its build failed")
    while "waits" in os.environ["BRITTLE"] and not Path(os.environ["BRITTLE_STARTS"]).with_name("go on").exists():
        time.sleep(0.05)
    if "headless" in os.environ["BRITTLE"]:
        raise RuntimeError("Python.h: No such file or directory")
    if "full" in os.environ["BRITTLE"]:
        raise torch.OutOfMemoryError("HIP out of memory")


def sound(x, approximate):
    calls.append("sound")
    if "needy" in os.environ["BRITTLE"] and x.dtype == torch.float32:
        raise ImportError("libneeded.so")
    if "searches" in os.environ["BRITTLE"]:
        assert (os.getenv("MIOPEN_FIND_MODE"), os.getenv("MIOPEN_FIND_ENFORCE")) == ("FAST", None)
    return F.gelu(x, approximate=approximate)


def aborts(x, approximate):
    print("it dislikes this input", flush=True)
    os.abort()


def wrong(x, approximate):
    calls.append("wrong")
    return x + 1


def rough(x, approximate):
    return sound(x, approximate) * 1.05


def hangs(x, approximate):
    time.sleep(600)


def candidates(op, args):
    chosen = [kernel for kernel in (aborts, hangs, wrong) if kernel.__name__ in os.environ["BRITTLE"]]
    offered = [Candidate.of(kernel, "rocblas", kernel.__name__, version()) for kernel in (*chosen, sound)]
    if "rough" in os.environ["BRITTLE"]:
        offered.append(Candidate("rocblas", "rough", version(), lambda *_: rough, rough_rtol=0.1))
    return offered


def plug_into_worker():
    global BUILDS
    BUILDS = "builds" in os.environ["BRITTLE"]
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Path(os.environ["BRITTLE_STARTS"]).open("a") as starts:
        print("started", file=starts)
    sys.modules["amdtune.backends.rocblas"] = sys.modules[__name__]
