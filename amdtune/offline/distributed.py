"""Tuning under torchrun. Only rank 0 reads and writes the user's files, so machines need share no disk."""

import contextlib
import datetime
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from amdtune.cache import Line, results_at
from amdtune.cache.file import ResultsFile
from amdtune.offline.recorded import run_recorded
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch
from amdtune.tuning.worker import Progress

_BATCHES_A_ROUND = 4  # for each rank. Results reach rank 0's file after every round.


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Gloo on any hardware: all that travels is Python objects."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_rank_zero(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def run(
    batches: Sequence[Batch], known: Sequence[Line], out: Path, new_pool: Callable[[Path], Pool]
) -> Iterator[Progress]:
    """Each rank tunes its share into a file of its own, which starts with what is known. Rank 0 gets all events."""
    with tempfile.TemporaryDirectory() as folder:
        own = ResultsFile(Path(folder) / "results.jsonl")
        own.append(known)
        with contextlib.closing(new_pool(out if rank() == 0 else own.path)) as pool:
            step = world_size() * _BATCHES_A_ROUND
            for start in range(0, len(batches), step):
                events = list(run_recorded(pool, batches[start + rank() : start + step : world_size()]))
                gathered: Any = [None] * world_size() if rank() == 0 else None
                dist.gather_object((events, [line for line in own.read() if isinstance(line, Line)]), gathered)
                for their_events, lines in gathered or ():
                    results_at(out).add(lines)
                    yield from their_events
