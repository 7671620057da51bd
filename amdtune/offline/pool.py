"""One worker process for each device, replaced when a candidate kills it or hangs."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing import connection
from typing import NamedTuple

import torch
from msgspec.structs import replace

from amdtune.cache import Line, results_at
from amdtune.offline import worker
from amdtune.offline.worker import Done, Setup
from amdtune.ops import Call

_STOCK_TIMEOUTS = 30  # MIOpen's first search and a library's build may take this many times a candidate's timeout
_GRACE = 10  # seconds after the budget's end, for a trial to finish
_MOST_CRASHES = 64  # in one call


class Task(NamedTuple):
    """Exact calls that share a key. One worker takes them in turn, so the key is raced once."""

    calls: Sequence[Call]
    device_type: str


class Event(NamedTuple):
    call: Call
    state: str | None  # None if the call goes on
    message: str | None


class _Worker:
    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.calls: deque[Call] = deque()
        self.running: Line | None = None  # the epitaph of the candidate that is running
        self.crashes = 0
        self._process: multiprocessing.process.BaseProcess | None = None

    def send(self, seconds: float) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self._process = context.Process(target=worker.serve, args=(theirs, self.setup, self.device), daemon=True)
            self._process.start()
            theirs.close()
        self.running, self.longest_pause, self.heard = None, 0.0, time.monotonic()
        self.pipe.send((self.calls[0], seconds))

    def stop(self) -> str:
        """Returns how the process ended."""
        process, self._process = self._process, None
        if process is None:
            return "it had not started"
        process.kill()
        process.join()
        self.pipe.close()
        code = process.exitcode or 0
        return (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"


class Pool:
    def __init__(self, setup: Setup, devices: Sequence[torch.device], budget: float, timeout: float) -> None:
        self._workers = [_Worker(setup, device) for device in devices]
        self._table, self._timeout, self._deadline = results_at(setup.out), timeout, time.monotonic() + budget

    def close(self) -> None:
        for each in self._workers:
            each.stop()

    def run(self, tasks: Sequence[Task]) -> Iterator[Event]:
        """Every call ends in one event that has a state."""
        waiting = {
            each.device.type: deque(t for t in tasks if t.device_type == each.device.type) for each in self._workers
        }
        while True:
            for each in self._workers:
                while not each.calls and waiting[each.device.type]:
                    each.calls.extend(waiting[each.device.type].popleft().calls)
                    yield from self._start(each)
            busy = [each for each in self._workers if each.calls]
            if not busy:
                return
            ready = connection.wait([each.pipe for each in busy], timeout=0.2)
            for each in busy:
                yield from self._hear(each) if each.pipe in ready else self._check_patience(each)

    def _start(self, each: _Worker) -> Iterator[Event]:
        seconds = self._deadline - time.monotonic()
        while each.calls and seconds <= 0:
            yield Event(each.calls.popleft(), "left", None)
        if each.calls:
            each.send(seconds)

    def _finish(self, each: _Worker, done: Done) -> Iterator[Event]:
        each.crashes = 0
        yield Event(each.calls.popleft(), *done)
        yield from self._start(each)

    def _hear(self, each: _Worker) -> Iterator[Event]:
        try:
            message = each.pipe.recv()
        except (EOFError, OSError):
            time.sleep(0.1)  # its pipe closes just before it has an exit status
            yield from self._bury(each, f"it crashed the process ({each.stop()})")
            return
        if isinstance(message, Done):
            if message.state == "skipped" and each.device.type != "cpu":
                each.stop()  # a fault on a GPU may have ruined the process's context
            yield from self._finish(each, message)
        else:
            if each.running is None:
                each.longest_pause = max(each.longest_pause, time.monotonic() - each.heard)
            each.running, each.heard = message, time.monotonic()

    def _check_patience(self, each: _Worker) -> Iterator[Event]:
        now = time.monotonic()
        # A candidate may take as long as stock and the reference did, several times over.
        limit = self._timeout + 3 * each.longest_pause if each.running else self._timeout * _STOCK_TIMEOUTS
        if now - each.heard > limit:
            each.stop()
            yield from self._bury(each, f"it hung, and was stopped after {now - each.heard:.0f} s")
        elif now > self._deadline + _GRACE:
            each.stop()
            yield from self._finish(each, Done("left"))

    def _bury(self, each: _Worker, reason: str) -> Iterator[Event]:
        """Write the candidate down, and try the call again without it."""
        each.crashes += 1
        if each.running is None or each.crashes > _MOST_CRASHES:
            yield from self._finish(each, Done("skipped", f"outside any candidate, {reason}"))
            return
        (trial,) = each.running.trials
        self._table.add([replace(each.running, trials=(replace(trial, reason=reason),))])
        yield Event(each.calls[0], None, f"{trial.backend}/{trial.name} is set aside: {reason}")
        yield from self._start(each)
