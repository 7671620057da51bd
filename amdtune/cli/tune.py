"""Tune the calls in a results file, or in a CSV of TunableOp's, without the model.

It resumes where an earlier run stopped, uses all local GPUs, and runs under torchrun for more machines.
"""

import argparse
import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from tqdm import tqdm

from amdtune.cache import Line, default_path, results_at
from amdtune.cache.file import ResultsFile
from amdtune.cli import common, flags
from amdtune.cli.errors import INTERRUPTED_STATUS, UsageError
from amdtune.offline import distributed, tunableop
from amdtune.offline.inventory import Inventory, NotOurs
from amdtune.offline.recorded import run_recorded, tune_recorded
from amdtune.ops import key_of
from amdtune.policy import Policy
from amdtune.scope.report import printable
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch, Queue
from amdtune.tuning.worker import Progress


class Work(NamedTuple):
    out: Path
    batches: list[Batch]
    known: list[Line]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--persist", metavar="OUT", help="where results go (default: FILE; for a CSV, the default file)"
    )
    parser.add_argument(
        "--device", action="append", metavar="D", help='"cpu", "cuda" for all GPUs, or "cuda:1"; repeatable'
    )
    parser.add_argument(
        "--budget", type=float, default=math.inf, metavar="SECONDS", help="stop after this long, once a call is tuned"
    )
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for a candidate that hangs")
    flags.add_limit_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    policy, devices = common.policy_of(arguments), _devices(arguments.device)
    if not arguments.timeout > 0:
        raise UsageError(f"--timeout is {arguments.timeout}: give seconds, more than 0")

    def new_pool(out: Path) -> Pool:
        job, results = partial(tune_recorded, policy._replace(persist=out)), results_at(out)
        return Pool(
            job, lambda line: results.add([line]), devices, arguments.timeout, arguments.budget, arguments.modules
        )

    if distributed.world_size() == 1:
        work = _plan(arguments.file, policy, devices)
        with contextlib.closing(new_pool(work.out)) as pool:
            return _follow(run_recorded(pool, work.batches), work)
    with distributed.joined():
        try:
            planned = _plan(arguments.file, policy, devices) if distributed.rank() == 0 else None
        except UsageError:
            distributed.from_rank_zero(None)
            raise
        if (work := distributed.from_rank_zero(planned)) is None:
            return 2
        events = distributed.run(work.batches, work.known, work.out, new_pool)
        return _follow(events, work) if distributed.rank() == 0 else len(list(events))


def _devices(names: list[str] | None) -> list[torch.device]:
    local = [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]
    for name in names or ():
        if not any(name in (str(device), device.type) for device in local):
            raise UsageError(f"there is no device {name!r} here. Choose from: {', '.join(map(str, local))}")
    chosen = [device for device in local if not names or str(device) in names or device.type in names]
    gpus = [device for device in chosen if device.type != "cpu"]
    if gpus and distributed.world_size() > 1:  # the ranks on one machine share its GPUs out
        rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return [*(gpus[rank::ranks] or [gpus[rank % len(gpus)]]), *chosen[len(gpus) :]]
    return chosen


def _plan(source: Path, policy: Policy, devices: list[torch.device]) -> Work:
    with common.using(source):
        try:
            inventory = Inventory().read(source, common.complain)
            calls, out = inventory.calls(), policy.persist or source.resolve()
        except NotOurs:
            inventory = Inventory()
            calls, out = tunableop.read(source, common.complain), policy.persist or default_path()
            calls.update({other: 0 for call in calls for other in tunableop.other_origins(call)})  # they go last
    if not any(policy.covers(call.op) for call in calls):
        raise UsageError(f"{source} has no call {'of the ops that --ops allows' if calls else 'that can be tuned'}")
    in_place = out.exists() and out.samefile(source) and bool(inventory.calls())
    target = inventory if in_place else common.read_inventory(out) if out.exists() else Inventory()
    with common.using(out, "write"), ResultsFile(out).lock():
        out.open("ab").close()
    if uncounted := inventory.counts - target.counts:  # so that OUT can be shown, and tuned again, by itself
        results_at(out).add(replace(inventory.records[call], count=count) for call, count in uncounted.items())
    queue, types = Queue(), [device.type for device in devices]
    for call, count in calls.items():
        if policy.covers(call.op):  # on its own kind of device if there is one
            queue.add(call, torch.device(call.device if call.device in types else types[0]), count)
    return Work(out, queue.batches(), list(target.lines()))


def _follow(events: Iterable[Progress], work: Work) -> int:
    states: Counter[str] = Counter()
    total, status = sum(len(batch.calls) for batch in work.batches), 0
    with tqdm(total=total, unit="call", disable=None) as bar:
        try:
            for call, state, message in events:
                if message:
                    bar.write(printable(f"{'skipped ' * (state == 'skipped')}{key_of(call)}: {message}"), sys.stderr)
                if state:
                    states[state] += 1
                    bar.update()
        except KeyboardInterrupt:
            status = INTERRUPTED_STATUS
    left = total - states["tuned"] - states["known"] - states["skipped"]
    counts = f"{states['tuned']} tuned, {states['known']} already known, {states['skipped']} skipped"
    rest = f", {left} left: run the command again to go on" if left else ""
    print(printable(f"{total} calls: {counts}{rest}. Results are in {work.out}"))
    if states["skipped"] == total:
        common.complain("amdtune tune: none of the calls could be tuned")
        return 1
    return status
