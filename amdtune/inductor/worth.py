"""Whether a call is better left to Inductor, or handed back to amdtune."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from amdtune import _private
from amdtune.backends.failures import explain
from amdtune.cache import Place, Verdict, line_at, place_of
from amdtune.cache.families import families_of
from amdtune.cache.recorder import recorder_for
from amdtune.choice import Choice, beats_stock, choose, is_miss
from amdtune.intercept.stay import outside_scopes
from amdtune.ops import OPS, Call, TensorSpec, stock_of
from amdtune.ops.spec import DTYPES
from amdtune.policy import Policy
from amdtune.tuning import Budget, later, memory, timing
from amdtune.tuning.budget import OutOfTime
from amdtune.tuning.devices import on_device
from amdtune.tuning.samples import random_args
from amdtune.tuning.tune import tune
from amdtune.tuning.waiting import Waiting

logger = logging.getLogger("amdtune")

# Inductor writes its own kernels for these. For the other ops it calls the library that stock calls.
REDUCTIONS = frozenset(
    {"channel_rms_norm_silu", "group_norm", "group_norm_silu", "instance_norm", "layer_norm", "normalize", "rms_norm"}
)
ELEMENTWISE = frozenset({"batch_norm", "gelu", "interpolate", "pad", "reflection_pad", "silu", "upsample_bilinear"})
GENERATED = REDUCTIONS | ELEMENTWISE

_SITE_SECONDS = 15e-6  # of host time, for the way from compiled code through the dispatcher and back
_ROUNDS = 5


class Judge:
    """For one graph. It races the calls that lack trials, if the policy says so."""

    def __init__(self, policy: Policy, budget: Budget) -> None:
        self.policy, self._budget = policy, budget
        self._choices: dict[tuple[Call, torch.device], Choice] = {}
        self._fused_by_inductor: dict[Call, float] = {}  # a norm, and the seconds that it takes with its neighbours
        self.seconds = 0.0  # that it has spent measuring
        self.policy.results.refresh()

    def tune_largest_first(self, calls: Iterable[tuple[Call, torch.device]]) -> None:
        """Smaller ones then borrow. A small call's times are mostly those of its launches, and mislead a large one."""
        for call, device in sorted(calls, key=lambda each: -OPS[each[0].op].work(*each[0].args)):
            self._choice(call, device)

    def wants_a_site(self, call: Call, device: torch.device, broken_fusions: int) -> bool:
        if broken_fusions and call.op in ELEMENTWISE and not self.policy.skips_stock(call.op):
            return False  # inside its neighbour's kernel it costs next to nothing
        choice = self._choice(call, device)
        if choice.wants_tuning:  # a site records it, raises, or takes up its winner when that comes
            is_awaited = self.policy.on_miss == "later" and call.op not in GENERATED
            return is_awaited or self.policy.on_miss in ("record", "error")
        if choice.avoids_stock or not choice.replaces_stock:
            return choice.avoids_stock
        return self._beats_inductor(choice, device, broken_fusions)

    def wants_a_fusion(self, call: Call, apart: Call, device: torch.device, broken_fusions: int, spared: int) -> bool:
        """`apart` is its convolution or norm alone, and `spared` the bytes that it keeps from going through memory."""
        choice = self._choice(call, device)
        if choice.wants_tuning and self.policy.on_miss == "record":
            recorder_for(self.policy.results).count(line_at(place_of(call, device), call))
        if not (choice.winner and choice.winner.time and choice.replaces_stock):
            return False
        if call.op not in GENERATED and (rival := self._choice(apart, device).winner) and rival.time:
            theirs = (self.policy.graph and rival.device_time) or rival.time  # stock's own includes the host's
            with self._measuring():
                if theirs + spared * seconds_to_copy_a_byte(device) < choice.winner.time:
                    return False
        if call.op in GENERATED and not choice.avoids_stock and (seconds := self._inductor_seconds(choice, device)):
            self._fused_by_inductor[apart] = seconds
        return choice.avoids_stock or self._beats_inductor(choice, device, broken_fusions)

    def wants_one_product(
        self, layers: Sequence[Call], readers: Sequence[tuple[Call, Call]], device: torch.device
    ) -> bool:
        """`readers` are calls on the layers' results, before and after. Their winner may not take a slice."""
        gain = self._gain_of_one_product(layers, device)
        if not gain > 0:  # which spares the readers' races
            return False
        return gain > sum(self._seconds(after, device) - self._seconds(before, device) for before, after in readers)

    def _gain_of_one_product(self, layers: Sequence[Call], device: torch.device) -> float:
        """It spares launches and reads of the layers' input, and must copy their weights."""
        if math.isnan(apart := sum(self._seconds(call, device) for call in layers)):
            return 0
        (x, weight, *bias), fewer = layers[0].tensors, len(layers) - 1
        rows = sum(call.tensors[1].shape[0] for call in layers)
        weights, biases = (TensorSpec.contiguous(shape, weight.dtype) for shape in [(rows, weight.shape[1]), (rows,)])
        with self._measuring():
            gap, a_byte = seconds_between_kernels(device), seconds_to_copy_a_byte(device)
        copy = gap + weights.nbytes * a_byte
        if fewer * (gap + x.nbytes / 2 * a_byte) <= copy:  # it is not worth a race
            return 0
        joined = self._seconds(replace(layers[0], args=(x, weights, biases if bias else None)), device)
        return apart - fewer * gap - joined - copy  # each of the times includes a gap

    def _seconds(self, call: Call, device: torch.device) -> float:
        """On the device. NaN if the call has not been timed, so that no comparison holds."""
        winner = self._choice(call, device).winner
        return (winner and winner.device_time) or math.nan

    def _choice(self, call: Call, device: torch.device) -> Choice:
        if (choice := self._choices.get((call, device))) is None:
            choice = self._choices[call, device] = self._choose(call, device)
        return choice

    def _choose(self, call: Call, device: torch.device) -> Choice:
        policy = self.policy
        find = functools.partial(families_of(policy.results).find, call, place_of(call, device))
        found, absent = find(), []
        missing = is_miss(found.entry, policy)
        if policy.on_miss == "later" and missing:
            later.add(Waiting(call, device, policy, self._budget))
        elif self._may_measure and (missing or not found.is_borrowed):
            with self._measuring():
                absent = tune(call, device, policy, self._budget)
        return choose(call, policy, find().entry, absent)

    def _beats_inductor(self, choice: Choice, device: torch.device, broken_fusions: int) -> bool:
        """Each broken fusion writes a tensor of the result's size to memory, and reads it back."""
        call, winner = choice.call, choice.winner
        assert winner
        assert winner.time
        assert winner.stock_time
        seconds = winner.time
        if broken_fusions:
            size = math.prod(OPS[call.op].result_shape(*call.args)) * DTYPES[call.tensors[0].dtype].itemsize
            with self._measuring():
                traffic = broken_fusions * size * seconds_to_copy_a_byte(device)
            seconds = max(seconds, (winner.device_time or seconds) + traffic)
        host_time = None if self.policy.graph else (winner.host_time or 0) + _SITE_SECONDS  # a replay needs no host
        at_a_site = replace(winner, time=seconds, host_time=host_time)
        if call.op in GENERATED:
            theirs = self._fused_by_inductor.get(call) or self._inductor_seconds(choice, device)
        else:
            theirs = (_has_a_boolean_mask(call) and self._inductor_seconds(choice, device)) or winner.stock_time
        return beats_stock(replace(at_a_site, stock_time=theirs))

    def _inductor_seconds(self, choice: Choice, device: torch.device) -> float | None:
        ratio = self._inductor_against_stock(choice.call, device)
        return ratio * choice.winner.stock_time if ratio and choice.winner and choice.winner.stock_time else None

    def _inductor_against_stock(self, call: Call, device: torch.device) -> float | None:
        """The ratio of their times. A call borrows it from where it borrows its trials."""
        results = self.policy.results
        machine, key = families_of(results).find_on(call, device).source
        place: Place = machine, f"inductor {key}"
        if place not in results.verdicts and self._may_measure and memory.has_room_to_race(call, device):
            try:
                with self._measuring(), self._budget.turn(), memory.given_back(device), on_device(device):
                    results.add([line_at(place, None, verdict=_race_inductor(call, device))])
            except OutOfTime:
                pass
            except Exception as error:
                logger.warning("could not time Inductor on %s: %s", key, explain(error))
        times = dict(results.verdicts[place].times) if place in results.verdicts else {}
        return times["inductor"] / times["stock"] if times.keys() >= {"inductor", "stock"} else None

    @property
    def _may_measure(self) -> bool:
        return self.policy.on_miss in (None, "tune") and self._budget.remaining > 0

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with _private.unobserved(), outside_scopes():
                yield
        finally:
            self.seconds += time.perf_counter() - began


def _has_a_boolean_mask(call: Call) -> bool:
    """Stock's attention makes numbers of it in several kernels, and Inductor in one."""
    return any(spec.dtype == "bool" for spec in call.tensors)


def _race_inductor(call: Call, device: torch.device) -> Verdict:
    args, stock = random_args(OPS[call.op], call.args, device), stock_of(call)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]

    def on(*given: Tensor) -> Tensor:
        rest = iter(given)
        return stock(
            *(next(rest) if isinstance(spec, TensorSpec) else a for spec, a in zip(call.args, args, strict=True))
        )

    runs = {"stock": on, "inductor": _private.compile_alone(on, tensors)}
    timer = timing.timer_for(device, sum(spec.nbytes for spec in call.tensors))
    # Without the host's time: a kernel that is compiled alone pays for a whole graph's wrappers.
    rounds = [[timer(functools.partial(run, *tensors)).device for run in runs.values()] for _ in range(_ROUNDS)]
    times = dict(zip(runs, map(min, *rounds), strict=True))
    return Verdict(min(times, key=times.__getitem__), tuple(times.items()))


@functools.cache
def seconds_to_copy_a_byte(device: torch.device) -> float:
    size = timing.flush_bytes(device)  # less would stay in the cache
    with memory.given_back(device), on_device(device):
        source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
        seconds = _least_seconds(functools.partial(target.copy_, source), device)
        del source, target
    return _rounded(seconds / size)


@functools.cache
def seconds_between_kernels(device: torch.device) -> float:
    """What a timer gives for no work."""
    with memory.given_back(device), on_device(device):
        return _rounded(_least_seconds(lambda: None, device))


def _least_seconds(run: Callable[[], object], device: torch.device) -> float:
    timer = timing.timer_for(device, 0)
    return min(timer(run).device for _ in range(_ROUNDS))


def _rounded(seconds: float) -> float:
    """In coarse steps, so that noise seldom changes the graph, which would then be compiled again."""
    return seconds and float(2 ** (round(2 * math.log2(seconds)) / 2))
