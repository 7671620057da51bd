"""A short benchmark against stock: a race of a few calls that are typical of image and language models."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from amdtune.cache import results_at
from amdtune.offline.inventory import Inventory
from amdtune.offline.recorded import run_recorded, tune_recorded
from amdtune.offline.summary import Listed, summarise
from amdtune.ops import OPS, Call, key_of
from amdtune.ops.base import switched, switches_of
from amdtune.ops.cases import spec
from amdtune.ops.spec import DTYPES
from amdtune.ops.switches import CUDNN_ENABLED, MIOPEN_FIND_ENFORCE, MIOPEN_FIND_MODE
from amdtune.policy import Policy
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch

SECONDS = 180
_HANG_SECONDS = 60
_NO_SEARCH = {MIOPEN_FIND_MODE.name: "FAST", MIOPEN_FIND_ENFORCE.name: ""}


class Benchmark(NamedTuple):
    races: list[Listed]
    mishaps: list[str]  # calls that were not raced, and candidates that crashed or hung


def run(policy: Policy, device: torch.device, dtype: str) -> Benchmark:
    """In a worker, and apart from the user's results."""
    batches = [Batch([call], device) for call in _calls(device, dtype) if policy.covers(call.op)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "results.jsonl")).touch()
        job, results = partial(tune_recorded, policy._replace(persist=path)), results_at(path)
        with contextlib.closing(Pool(job, lambda line: results.add([line]), [device], _HANG_SECONDS, SECONDS)) as pool:
            mishaps = [
                f"{key_of(call)}: {message or 'the time ran out'}"
                for call, state, message in run_recorded(pool, batches)
                if state != "tuned"
            ]
        return Benchmark(summarise(Inventory().read(path, lambda bad: mishaps.append(bad.cause)), policy), mishaps)


def _calls(device: torch.device, dtype: str) -> Iterator[Call]:
    def call(op: str, *args: object, **chosen: bool | str) -> Call:
        settings = dict(switched(switches_of(OPS[op], device.type, DTYPES[dtype]))) | chosen
        return Call(op, device.type, args, tuple(settings.items()))  # type: ignore[arg-type]

    side = 32 if device.type == "cpu" else 128
    image, channels, heads = spec(dtype, 1, 256, side, side), spec(dtype, 256), spec(dtype, 1, 10, 16 * side, 64)
    convolution = image, spec(dtype, 256, 256, 3, 3), channels, (1, 1), (1, 1), (1, 1), 1
    yield call("group_norm", image, 32, channels, channels, 1e-6)
    yield call("conv2d", *convolution, **_NO_SEARCH)
    if device.type == "cuda":  # as ComfyUI has it on most Radeons
        yield call("conv2d", *convolution, **_NO_SEARCH, **{CUDNN_ENABLED.name: False})
    yield call("scaled_dot_product_attention", heads, heads, heads, None, 0.0, False, None, False)
    yield call("linear", spec(dtype, 16 * side, 1280), spec(dtype, 1280, 1280), spec(dtype, 1280))
    yield call("linear", spec(dtype, 1, 4096), spec(dtype, 4096, 4096), None)
