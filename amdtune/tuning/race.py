"""One race: check each candidate, screen it against stock, then time the finalists in alternation."""

import contextlib
import functools
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from msgspec.structs import replace

from amdtune.backends import Candidate, Kernel, explain
from amdtune.cache import STOCK, Check, Trial
from amdtune.choice import is_accurate
from amdtune.ops import OPS, Args, Call, TensorSpec, stock_of, tokens
from amdtune.policy import Policy
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.conform import WrongResult, completed
from amdtune.tuning.qualify import qualified
from amdtune.tuning.samples import GROSS_ERROR, Sample, random_args
from amdtune.tuning.timing import Timer, Timing, synchronize
from amdtune.tuning.watch import Watch

_CLEAR_LOSS = 1.5  # times stock's cost: such a candidate is no finalist
_CLEAR_WIN = 2.0  # so far ahead that it needs no final, if the budget leaves none
_LONG_RUN = 0.05  # seconds: one such run is measurement enough to drop a loser
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_FINAL_SECONDS = 0.25  # rounds beyond the minimum stop here

Build: TypeAlias = Callable[[Candidate], Kernel]


@dataclass
class Runner:
    trial: Trial
    run: Callable[[], object]
    candidate: Candidate | None = None
    timings: list[Timing] = field(default_factory=list)

    @property
    def median(self) -> Timing:
        return Timing(*map(statistics.median_low, zip(*self.timings, strict=True)))


class Race:
    """It holds its outcome even if it raises."""

    def __init__(
        self, call: Call, args: Args, policy: Policy, budget: Budget, on_attempt: Callable[[Candidate | None], None]
    ) -> None:
        """`on_attempt` is told of a candidate before its code runs, and gets None once the process has survived it."""
        self.call, self.args, self.policy, self.budget, self.on_attempt = call, args, policy, budget, on_attempt
        self.op, self.device, self.stock = OPS[call.op], args[0].device, stock_of(call)
        self.result: TensorSpec | None = None  # stock's
        self.trials: list[Trial] = []
        self.setbacks: list[Trial] = []  # not to be stored: memory or time ran out
        self.losers: list[Runner] = []  # their trials wait for stock's last timing, as its first ones run long

    def run(self, candidates: Sequence[Candidate], timer: Timer) -> None:
        self.candidates, self.timer = candidates, timer
        self.result = TensorSpec.of(self.stock(*self.args))
        with _building(candidates, self.result, self.args, self.budget) as build:
            if candidates:
                self.make_samples()
        # Stock is timed on random data as its rivals are: a kernel can be faster on zeros.
        stock = Runner(Trial(STOCK, STOCK), lambda: self.stock(*(self.random.args if candidates else self.args)))
        self.measure(stock, 2)
        finalists: list[Runner] = []
        try:
            for candidate in qualified(candidates, lambda candidate: self.qualifying_time(candidate, build)):
                self.budget.require_time()
                with self.attempt(candidate):
                    finalists += self.screen(candidate, build(candidate), stock)
            self.final(stock, finalists)
        except OutOfTime:
            finalists = [each for each in finalists if _is_settled(each, stock)]
        self.trials += [_timed(runner, stock) for runner in (stock, *finalists, *self.losers)]

    def run_untimed(self, candidates: Sequence[Candidate]) -> None:
        """The checks alone."""
        with _building(candidates, self.random.result, self.args, self.budget) as build:
            for candidate in candidates:
                with self.attempt(candidate):
                    self.trials.append(self.check(candidate, build(candidate)))

    def make_samples(self) -> None:
        """Before any candidate's attempt, where a failure would be held against it."""
        _ = self.random, self.real

    @functools.cached_property
    def random(self) -> Sample:
        """The caller's data may be zeros or NaN, on which wrong kernels look right."""
        return Sample(self.op, random_args(self.op, self.call.args, self.device), synthetic=True, run_stock=self.stock)

    @functools.cached_property
    def real(self) -> Sample:
        """Random data lacks the large means and outliers that break some kernels."""
        return Sample(self.op, self.args, synthetic=False, run_stock=self.stock)

    @functools.cached_property
    def ragged(self) -> Sample | None:
        """Another size from the call's bucket, all of which the winner will serve."""
        specs = self.op.resize(tokens.ragged, *self.call.args)
        if specs == self.call.args:
            return None
        return Sample(self.op, random_args(self.op, specs, self.device), synthetic=True, run_stock=self.stock)

    @functools.cached_property
    def build_ragged(self) -> Build:
        """Another size may need another binary. When one finalist asks, its rivals' are compiled beside it."""
        sample = self.ragged
        assert sample is not None
        takers = [each for each in self.candidates if each.compiles and not each.refusal(sample.args)]
        with _building(takers, sample.result, sample.args, self.budget) as build:
            return build

    def qualifying_time(self, candidate: Candidate, build: Build) -> float:
        """The device's time for one unchecked run: a library's solutions all cost the host the same."""
        self.budget.require_time()
        with self.attempt(candidate):
            run = functools.partial(build(candidate), *self.random.args)
            first = self.timer(run)
            return (self.timer(run) if first.host > first.device / 10 else first).device  # it was loading its kernel
        return math.inf

    def screen(self, candidate: Candidate, kernel: Kernel, stock: Runner) -> list[Runner]:
        """Returns the candidate if it is a finalist."""
        trial = self.check(candidate, kernel)
        tolerances = self.policy.tolerances_for(self.call, self.random.result)
        if (trial.error or 0) > GROSS_ERROR and not is_accurate(trial, tolerances):
            self.trials.append(trial)
            return []
        # One that is just outside this tolerance is timed all the same: another policy may admit it.
        run = completed(self.call, kernel, self.random.result, trial.reuses_result)
        runner = Runner(trial, lambda: run(*self.random.args), candidate)
        self.budget.require_time()
        self.measure(runner, 2)
        if _is_clear_loss(runner, stock):
            self.losers.append(runner)
            return []
        runner.trial = replace(trial, checks=(*trial.checks, *self.check_ragged(candidate)))
        return [runner]

    def check(self, candidate: Candidate, kernel: Kernel) -> Trial:
        self.random.poison_free_memory()
        with Watch():
            first = kernel(*self.random.args)
        checks = [self.random.check(first)]
        self.budget.require_time()
        second = self.real.run(kernel)
        checks.append(self.real.check(second))
        self.budget.require_time()
        values = second.clone() if torch.are_deterministic_algorithms_enabled() else None
        third = kernel(*self.real.args)
        if values is not None and not torch.allclose(values, third, rtol=0, atol=0, equal_nan=True):
            raise WrongResult("its results vary, and deterministic mode is on")
        others = [second, *(arg for arg in self.real.args if isinstance(arg, torch.Tensor))]
        reuses = any(other.untyped_storage().data_ptr() == third.untyped_storage().data_ptr() for other in others)
        return Trial(*candidate.identity, checks=tuple(checks), reuses_result=reuses)

    def check_ragged(self, candidate: Candidate) -> list[Check]:
        self.budget.require_time()
        sample = self.ragged
        if sample is None or candidate.refusal(sample.args):
            return []
        try:
            return [sample.check(sample.run(self.build_ragged(candidate)))]
        except WrongResult as error:
            raise WrongResult(f"at another size in the bucket, {error}") from None

    def final(self, stock: Runner, finalists: list[Runner]) -> None:
        """Rounds in rotating order, so that drift in clocks and load falls on all alike."""
        if not finalists:
            return
        elapsed = 0.0
        for round_number in range(_MAX_ROUNDS):
            field = [stock, *finalists]
            for runner in field[round_number % len(field) :] + field[: round_number % len(field)]:
                self.budget.require_time()
                if runner.candidate is None:
                    self.measure(stock)
                else:
                    finalists.remove(runner)
                    with self.attempt(runner.candidate):
                        self.measure(runner)
                        finalists.append(runner)
                elapsed += runner.timings[-1].cost
            if round_number + 1 >= _MIN_ROUNDS and elapsed > _FINAL_SECONDS:
                break

    def measure(self, runner: Runner, runs: int = 1) -> None:
        for _ in range(runs):
            runner.timings.append(self.timer(runner.run))
            if runner.timings[-1].cost > _LONG_RUN:
                break

    @contextlib.contextmanager
    def attempt(self, candidate: Candidate) -> Iterator[None]:
        """Turn a candidate's failure into its trial."""
        self.on_attempt(candidate)
        try:
            yield
        except OutOfTime:
            self.on_attempt(None)
            raise
        except (Exception, SystemExit) as error:
            reason = str(error) if isinstance(error, WrongResult) else explain(error)
            trials = self.setbacks if is_out_of_memory(error) else self.trials
            trials.append(Trial(*candidate.identity, reason=reason))
            error.__traceback__ = None  # from Python 3.12 it is in a cycle with this frame, and would keep the tensors
            self.recover()
        self.on_attempt(None)

    def recover(self) -> None:
        synchronize(self.device)  # raises if the failure broke the device: the other candidates are not to blame
        for sample in vars(self).values():
            if isinstance(sample, Sample):
                sample.restore()


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "out of memory" in text or "t allocate" in text


def _is_clear_loss(runner: Runner, stock: Runner) -> bool:
    """Both when run eagerly and in a graph, where host time does not count."""
    ours, theirs = (Timing(*map(min, zip(*each.timings, strict=True))) for each in (runner, stock))
    return ours.cost > _CLEAR_LOSS * theirs.cost and ours.device > _CLEAR_LOSS * theirs.device


def _is_settled(runner: Runner, stock: Runner) -> bool:
    return len(runner.timings) > _MIN_ROUNDS + 1 or runner.median.cost * _CLEAR_WIN < stock.median.cost


def _timed(runner: Runner, stock: Runner) -> Trial:
    ours, theirs = (Timing(*(max(float(f"{t:.4g}"), 1e-9) for t in each.median)) for each in (runner, stock))
    times = {"time": ours.cost, "host_time": ours.host, "device_time": ours.device}
    return replace(runner.trial, **times, stock_time=theirs.cost, stock_device_time=theirs.device)


@contextlib.contextmanager
def _building(candidates: Sequence[Candidate], result: TensorSpec, args: Args, budget: Budget) -> Iterator[Build]:
    """Compile in parallel, while the block runs. It ends when all builds have, or they would slow what is timed."""
    slow = [candidate for candidate in candidates if candidate.compiles]
    pool = futures.ThreadPoolExecutor(min(16, os.cpu_count() or 1), "amdtune-build")
    try:
        builds = {candidate: pool.submit(candidate.build, result, *args) for candidate in slow}
        yield lambda candidate: builds[candidate].result() if candidate.compiles else candidate.build(result, *args)
        if futures.wait(builds.values(), min(max(budget.remaining, 0), 1e6)).not_done:
            raise OutOfTime
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
