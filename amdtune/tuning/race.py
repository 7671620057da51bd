"""One race: check and screen each candidate, verify those that could win, then time these in alternation.

It holds one sample at a time, and nothing refers back to it, so its memory is free when it ends.
"""

import contextlib
import math
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec.structs import replace

from amdtune.backends import Candidate, Kernel
from amdtune.backends.failures import blames_the_environment, explain
from amdtune.cache import Trial
from amdtune.choice import is_accurate
from amdtune.ops import OPS, Args, Call, tokens
from amdtune.policy import Policy
from amdtune.tuning import memory
from amdtune.tuning.budget import Budget, OutOfTime
from amdtune.tuning.building import Build, build_all
from amdtune.tuning.conform import WrongResult, completed
from amdtune.tuning.devices import synchronize
from amdtune.tuning.qualify import qualified
from amdtune.tuning.samples import GROSS_ERROR, Sample, random_args
from amdtune.tuning.stock import SLOW, VERY_SLOW, Stock
from amdtune.tuning.timing import Timer, Timing
from amdtune.tuning.watch import Watch

_CLEAR_LOSS = 1.3  # times a rival's cost: such a candidate is no finalist
_CLEAR_WIN = 2.0  # so far ahead of stock that it needs no final against it
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_FINAL_SECONDS = 0.05  # rounds beyond the minimum stop here
_STEADY = 1.02


@dataclass(eq=False)
class Runner:
    trial: Trial
    kernel: Kernel
    candidate: Candidate | None = None
    timings: list[Timing] = field(default_factory=list)
    verified: bool = False

    @property
    def median(self) -> Timing:
        return Timing(*map(statistics.median_low, zip(*self.timings, strict=True)))

    @property
    def best(self) -> Timing:
        return Timing(*map(min, zip(*self.timings, strict=True)))

    @property
    def is_steady(self) -> bool:
        """Whether more timings would hardly move its median."""
        return self.median.cost <= _STEADY * self.best.cost


class Race:
    """It holds its outcome even if it raises."""

    def __init__(
        self,
        call: Call,
        args: Args,
        policy: Policy,
        budget: Budget,
        on_attempt: Callable[[Candidate | None], None],
        stock: Stock,
    ) -> None:
        """`on_attempt` is told of a candidate before its code runs, and gets None once the process has survived it."""
        self.call, self.args, self.policy, self.budget, self.on_attempt = call, args, policy, budget, on_attempt
        self.op, self.device, self.stock = OPS[call.op], args[0].device, stock
        self.trials: list[Trial] = []
        self.setbacks: list[Trial] = []  # not to be stored: the environment is to blame
        self.runners: list[Runner] = []
        self.pacer = Runner(stock.trial, stock.run)
        self.sample: Sample | None = None

    def run(self, candidates: Sequence[Candidate], timer: Timer, blind: bool) -> None:
        """`blind` says that the arguments are random ones, and no caller's."""
        self.timer = timer
        try:
            self.screen(candidates)
            unverified = self.finalists()
            while True:  # if a finalist drops out, or stock does, another moves up
                self.verify(unverified, blind)
                if not (unverified := [runner for runner in self.finalists() if not runner.verified]):
                    break
            self.final()
        except OutOfTime:
            unsettled = [runner for runner in self.finalists() if not self.is_settled(runner)]
            self.runners = [runner for runner in self.runners if runner not in unsettled]
        finally:
            self.sample = None
        if self.pacer.timings or not self.stock.is_a_rival:
            self.pacer.trial = self.stock.trial
            self.trials += map(self.timed, (self.pacer, *self.runners))

    def run_untimed(self, candidates: Sequence[Candidate]) -> None:
        """The checks alone, on the sample that was drawn."""
        assert self.sample is not None
        build = build_all(candidates, self.sample.result, self.args, self.budget)
        for candidate in candidates:
            with self.attempt(candidate):
                self.trials.append(self.check(candidate, build(candidate)))

    def draw(self, specs: Args | None) -> Sample:
        """Random inputs with these specs, or the caller's. It is no part of an attempt, as no candidate is to blame."""
        self.sample = None
        inputs = self.args if specs is None else partial(random_args, self.op, specs, self.device)
        self.sample = Sample(self.op, inputs, specs is not None, self.stock.result_for)
        fault = self.sample.stock_fault if self.stock.is_a_rival else None
        if fault and specs is not None:
            # Hard data has corners in which stock's own kernels disagree, such as a query that sees no key.
            self.sample, plain = None, partial(random_args, self.op, specs, self.device, hard=False)
            fault = Sample(self.op, plain, True, self.stock.result_for).stock_fault
            self.sample = Sample(self.op, inputs, True, self.stock.result_for)
        if fault:
            self.stock.trial = replace(self.stock.trial, reason=fault)
        return self.sample

    def screen(self, candidates: Sequence[Candidate]) -> None:
        """On random data, as the caller's may be zeros or NaN. On those, wrong kernels look right, and run faster."""
        if not candidates:
            self.stock.result_for(*self.args)
            self.pace(self.args)
            return
        sample = self.draw(self.call.args)
        self.allowance = sample.stock_error / (sample.scale or 1)  # on other samples, if stock is spared those
        self.tolerances = self.policy.tolerances_for(self.call, sample.result)
        self.pace(sample.args)
        build = build_all(candidates, sample.result, self.args, self.budget)
        for candidate in qualified(candidates, partial(self.qualifying_time, build, sample)):
            self.budget.require_time()
            with self.attempt(candidate):
                trial = self.check(candidate, kernel := build(candidate))
                if (trial.error or 0) > GROSS_ERROR and not is_accurate(trial, self.tolerances):
                    self.trials.append(trial)
                    continue
                # One that is just outside this tolerance is timed all the same: another policy may admit it.
                runner = Runner(trial, completed(self.call, kernel, sample.result, trial.reuses_result), candidate)
                self.budget.require_time()
                self.measure(runner, sample.args, 2)
                self.runners.append(runner)

    def pace(self, args: Args) -> None:
        known = self.stock.trial
        if self.stock.may_run:
            self.measure(self.pacer, args, 2)
        elif known.device_time:
            self.pacer.timings.append(Timing(known.host_time or 0, known.device_time))

    def qualifying_time(self, build: Build, sample: Sample, candidate: Candidate) -> float:
        """The device's time for one unchecked run: a library's solutions all cost the host the same."""
        self.budget.require_time()
        with self.attempt(candidate):
            run = partial(build(candidate), *sample.args)
            first = self.timer(run)
            return (self.timer(run) if first.host > first.device / 10 else first).device  # it was loading its kernel
        return math.inf

    def check(self, candidate: Candidate, kernel: Kernel) -> Trial:
        sample = self.sample
        assert sample is not None
        sample.poison_free_memory()
        with Watch(peak := memory.Peak(self.device)):
            out = kernel(*sample.args)
        workspace, check = max(0, peak.read() - sample.result.nbytes), sample.check(out)
        others = sample.check_statistics(self.op, kernel)
        deterministic = torch.are_deterministic_algorithms_enabled()
        if deterministic and not torch.allclose(out.clone(), kernel(*sample.args), rtol=0, atol=0, equal_nan=True):
            raise WrongResult("its results vary, and deterministic mode is on")
        storage = weakref.ref(out.untyped_storage())
        del out
        reuses = storage() is not None  # it keeps that memory, or it is an input's
        return Trial(
            *candidate.identity, checks=(check, *others), reuses_result=reuses, workspace=workspace, blind=True
        )

    def finalists(self) -> list[Runner]:
        """Those that stock or an accurate rival does not clearly beat."""
        rivals = [runner for runner in self.runners if is_accurate(runner.trial, self.tolerances)]
        rivals += [self.pacer] if self.stock.is_a_rival and self.pacer.timings else []
        return [runner for runner in self.runners if not any(_is_clear_loss(runner, rival) for rival in rivals)]

    def verify(self, runners: Sequence[Runner], blind: bool) -> None:
        """On the caller's data, which has the large means and outliers, and at another size of the call's bucket."""
        if self.pacer.timings and min(self.stock.first_run, self.pacer.best.cost) > SLOW:
            beaten = any(self.is_far_ahead(runner) for runner in runners)
            self.stock.may_run &= not beaten and self.pacer.best.cost < VERY_SLOW
        if not blind and self.runners:  # with no finalist too, as stock may be wrong on this data
            self.budget.require_time()
            self.draw(None)
            self.check_again(runners, lambda runner: runner.kernel, "")
            for runner in runners:
                runner.trial = replace(runner.trial, blind=False)
        ragged = self.op.resize(tokens.ragged, *self.call.args)
        if runners and ragged != self.call.args:
            self.budget.require_time()
            self.check_ragged(runners, self.draw(ragged))
        for runner in runners:
            runner.verified = True

    def check_ragged(self, runners: Sequence[Runner], sample: Sample) -> None:
        takers = {
            each: each.candidate for each in runners if each.candidate and not each.candidate.refusal(sample.args)
        }
        build = build_all(list(takers.values()), sample.result, sample.args, self.budget)
        self.check_again(list(takers), lambda runner: build(takers[runner]), "at another size in the bucket, ")

    def check_again(self, runners: Sequence[Runner], kernel_of: Callable[[Runner], Kernel], where: str) -> None:
        sample = self.sample
        assert sample is not None
        if not self.stock.may_run:
            sample.stock_error = self.allowance * sample.scale
        for runner in (runner for runner in runners if runner in self.runners):
            self.budget.require_time()
            with self.attempt(runner.candidate, runner, where):
                out = sample.run(kernel_of(runner))
                check = sample.check(out[0] if isinstance(out, tuple) and self.call.statistics else out)
                runner.trial = replace(runner.trial, checks=(*runner.trial.checks, check))
                del out

    def final(self) -> None:
        """Rounds in rotating order, so that drift in clocks and load falls on all alike."""
        self.sample, elapsed = None, 0.0
        finalists = self.finalists()
        paced = self.stock.may_run and self.stock.is_a_rival
        if len(finalists) + paced < 2:
            return
        args = random_args(self.op, self.call.args, self.device)
        for round_number in range(_MAX_ROUNDS):
            field = [self.pacer] * paced + [runner for runner in finalists if runner in self.runners]
            turn = round_number % max(1, len(field))
            for runner in field[turn:] + field[:turn]:
                self.budget.require_time()
                with self.attempt(runner.candidate, runner):
                    self.measure(runner, args)
                elapsed += runner.timings[-1].cost
            had_enough = elapsed > _FINAL_SECONDS or all(runner.is_steady for runner in field)
            if had_enough if round_number + 1 >= _MIN_ROUNDS else elapsed > VERY_SLOW:
                break

    def measure(self, runner: Runner, args: Args, runs: int = 1) -> None:
        for _ in range(runs):
            timing = self.timer(partial(runner.kernel, *args))
            self.budget.require_quiet()
            runner.timings.append(timing)
            if timing.cost > SLOW:
                break

    def is_far_ahead(self, runner: Runner) -> bool:
        return not self.pacer.timings or runner.median.cost * _CLEAR_WIN < self.pacer.median.cost

    def is_settled(self, runner: Runner) -> bool:
        return len(runner.timings) > _MIN_ROUNDS + 1 or self.is_far_ahead(runner) or not self.stock.is_a_rival

    def timed(self, runner: Runner) -> Trial:
        if not runner.timings:
            return runner.trial
        ours = _rounded(runner.median)
        trial = replace(runner.trial, time=ours.cost, host_time=ours.host, device_time=ours.device)
        if not self.pacer.timings:
            return trial
        theirs = _rounded(self.pacer.median)
        return replace(trial, stock_time=theirs.cost, stock_device_time=theirs.device)

    @contextlib.contextmanager
    def attempt(self, candidate: Candidate | None, runner: Runner | None = None, where: str = "") -> Iterator[None]:
        """Turn a candidate's failure into its trial."""
        self.on_attempt(candidate)
        try:
            yield
        except OutOfTime:
            self.on_attempt(None)
            raise
        except (Exception, SystemExit) as error:
            if candidate is None:
                raise
            reason = where + str(error) if isinstance(error, WrongResult) else explain(error)
            trials = self.setbacks if blames_the_environment(reason) else self.trials
            trials.append(Trial(*candidate.identity, reason=reason))
            self.runners = [other for other in self.runners if other is not runner]
            error.__traceback__ = None  # from Python 3.12 it is in a cycle with this frame, and would keep the tensors
            synchronize(self.device)  # raises if the failure broke the device: the other candidates are not to blame
            if self.sample:
                self.sample.restore()
        self.on_attempt(None)


def _is_clear_loss(runner: Runner, rival: Runner) -> bool:
    """Both when run eagerly and in a graph, where host time does not count."""
    ours, theirs = runner.best, rival.best
    return ours.cost > _CLEAR_LOSS * theirs.cost and ours.device > _CLEAR_LOSS * theirs.device


def _rounded(timing: Timing) -> Timing:
    return Timing(*(max(float(f"{seconds:.4g}"), 1e-9) for seconds in timing))
