"""Working through a queue with a worker for each device, replaced when a candidate kills it or hangs."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from amdtune.cache import Line, Trial
from amdtune.ops import Call
from amdtune.tuning.queue import Batch
from amdtune.tuning.worker import Job, Order, Progress, Setup, Worker

_STOCK_TIMEOUTS = 30  # MIOpen's first search and a library's build may take this many times a candidate's timeout
_START_SECONDS = 300  # for a worker's imports
_GRACE = 10  # seconds after the budget's end, for a trial to finish
_MOST_CRASHES = 64  # in one call
_CRASHED, _HUNG = "it crashed the process", "it made no progress"


def ended_a_worker(trial: Trial) -> bool:
    return (trial.reason or "").startswith((_CRASHED, _HUNG))


@dataclass
class _Lane:
    """A device, and what is going on there."""

    device: torch.device
    worker: Worker | None = None
    calls: deque[Call] = field(default_factory=deque)
    running: Line | None = None  # the epitaph of the candidate that is running
    crashes: int = 0
    heard: float = 0.0
    longest_pause: float | None = None  # between candidates. None until the worker has taken its order

    def stop(self) -> str:
        worker, self.worker = self.worker, None
        return worker.stop() if worker else ""


class Pool:
    def __init__(
        self,
        job: Job,
        bury: Callable[[Line], None],
        devices: Sequence[torch.device],
        timeout: float,
        budget: float = math.inf,
        modules: Sequence[str] = (),
    ) -> None:
        """`bury` stores the line of a candidate that ended its worker, where the job will find it.

        Any budget but 0 lasts until one call is tuned, or a short one would end every run at the same place.
        """
        self._job, self._bury, self._modules, self._setup = job, bury, modules, Setup()
        self._lanes = [_Lane(device) for device in devices]
        self._timeout, self._budget_ends = timeout, time.monotonic() + budget
        self._deadline = math.inf if budget else self._budget_ends
        self._inbox: queue.SimpleQueue[tuple[Worker, Any]] = queue.SimpleQueue()

    def close(self) -> None:
        for lane in self._lanes:
            lane.stop()

    def run(self, batches: Sequence[Batch], setup: Setup) -> Iterator[Progress]:
        """Every call ends in one Progress that has a state. Workers that had another setup are replaced."""
        if setup != self._setup:
            self._setup = setup
            self.close()
        waiting = {
            lane.device.type: deque(b for b in batches if b.device.type == lane.device.type) for lane in self._lanes
        }
        while True:
            for lane in self._lanes:
                while not lane.calls and waiting[lane.device.type]:
                    lane.calls.extend(waiting[lane.device.type].popleft().calls)
                    yield from self._start(lane)
            busy = {lane.worker: lane for lane in self._lanes if lane.calls}
            if not busy:
                return
            if self._inbox.empty():
                for lane in busy.values():
                    yield from self._check_patience(lane)
            try:
                worker, message = self._inbox.get(timeout=0.2)
            except queue.Empty:
                continue
            for lane in self._lanes:
                if lane.worker is worker:
                    yield from self._hear(lane, worker, message)

    def _start(self, lane: _Lane) -> Iterator[Progress]:
        seconds = self._deadline - time.monotonic()
        while lane.calls and seconds <= 0:
            yield Progress(lane.calls.popleft(), "left")
        if lane.calls:
            lane.worker = lane.worker or Worker(self._inbox, self._setup)
            lane.running, lane.longest_pause, lane.heard = None, None, time.monotonic()
            lane.worker.send(Order(self._job, self._modules, list(lane.calls), lane.device, seconds))

    def _finish(self, lane: _Lane, progress: Progress) -> Iterator[Progress]:
        lane.calls.popleft()
        if progress.state == "tuned" and self._deadline == math.inf:
            self._deadline = max(self._budget_ends, time.monotonic())
        lane.running, lane.crashes, lane.heard = None, 0, time.monotonic()
        yield progress
        if lane.worker is None:
            yield from self._start(lane)

    def _hear(self, lane: _Lane, worker: Worker, message: Any) -> Iterator[Progress]:
        if isinstance(message, EOFError):
            lane.running = None if worker.was_interrupted else lane.running
            yield from self._lose_worker(lane, f"{_CRASHED} ({worker.ending})")
        elif isinstance(message, Progress):
            if message.state == "skipped" and lane.device.type != "cpu":
                lane.stop()  # a fault on a GPU may have ruined the process's context
            yield from self._finish(lane, message)
        else:
            pause = 0 if lane.running or lane.longest_pause is None else time.monotonic() - lane.heard
            lane.running, lane.longest_pause, lane.heard = (
                message,
                max(lane.longest_pause or 0, pause),
                time.monotonic(),
            )

    def _check_patience(self, lane: _Lane) -> Iterator[Progress]:
        now = time.monotonic()
        if lane.running:  # a candidate may take as long as stock and the reference did, several times over
            limit = self._timeout + 3 * (lane.longest_pause or 0)
        else:
            limit = self._timeout * _STOCK_TIMEOUTS + _START_SECONDS * (lane.longest_pause is None)
        if now - lane.heard > limit:
            yield from self._lose_worker(lane, f"{_HUNG} in {self._timeout:g} s, and was taken for hung")
        elif now > self._deadline + _GRACE:
            lane.stop()
            yield from self._finish(lane, Progress(lane.calls[0], "left"))

    def _lose_worker(self, lane: _Lane, reason: str) -> Iterator[Progress]:
        """Write the candidate down, and try the call again without it."""
        reason = ": ".join(filter(None, [reason, lane.stop()]))
        if not lane.calls:
            return
        lane.crashes += 1
        if lane.running is None or lane.crashes > _MOST_CRASHES:
            yield from self._finish(lane, Progress(lane.calls[0], "skipped", f"outside any candidate, {reason}"))
            return
        (trial,) = lane.running.trials
        self._bury(replace(lane.running, trials=(replace(trial, reason=reason),)))
        yield Progress(lane.calls[0], None, f"{trial.backend}/{trial.name} is set aside: {reason}")
        yield from self._start(lane)
