"""A `with` block has no whole call of its own, so the outermost modules that it calls each get a verdict.

A module is found on the stack, during its first call. While any block is open, the calls of those that were found
are diverted to here. So is `backward`, once a block has met a step of training.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Function
from amdtune.forms.stock import Stock
from amdtune.forms.training import Step, StepRace
from amdtune.forms.whole_calls import MOST_EXACT, WholeCalls, running
from amdtune.intercept import layout
from amdtune.intercept.enter import call_module, step_aside
from amdtune.intercept.miss import catch_up
from amdtune.intercept.stay import CURRENT, Stay, tallying
from amdtune.policy import Policy

_AS_AROUND = Policy(keep_strides=True, graph=False)  # the block itself weighs channels-last


class _Known(NamedTuple):
    module: weakref.ref[nn.Module]
    whole_calls: WholeCalls | None  # None if it is to be intercepted as any other code
    has_images: bool
    step_races: dict[Hashable, StepRace]  # by policy and signature


_known: dict[int, _Known] = {}
_blocks: dict[Stay, Step | None] = {}  # that are open, each with its latest step of training


def watch(stay: Stay, frame: int) -> None:
    """`frame` is the id of the one that has the block."""
    if stay.kind and stay.policy.on_miss not in ("record", "error"):
        stay.is_in_whole_call = functools.partial(_find_module, frame)
        stay.after_leaving.insert(0, _unwatch)
        with tallying:
            if not _blocks:
                _private.divert_calls(_modules(), _diversion)
            _blocks[stay] = None


def _unwatch(stay: Stay) -> None:
    with tallying:
        step = _blocks.pop(stay, None)
        if not _blocks:
            _private.undivert_calls(_modules(), _diversion)
            _private.undivert_backward(_backward)
    if step:
        step.race.end(step)


def _modules() -> list[nn.Module]:
    return [module for known in list(_known.values()) if known.whole_calls and (module := known.module()) is not None]


def _find_module(frame: int) -> bool:
    if (module := _private.outermost_module(frame)) is None:
        return False
    if id(module) not in _known:
        parts = list(module.modules())
        # One of torch's layers costs less to intercept than to step aside from. Compiled code would compile twice.
        is_a_layer = len(parts) == 1 and any(map(_is_torchs, type(module).__mro__))
        is_worth_it = not (is_a_layer or any(_private.is_compiled(type(part)) for part in parts))
        has_images = any(isinstance(part, (nn.Conv2d, nn.Conv3d)) for part in parts)
        weakref.finalize(module, _known.pop, id(module), None)
        with tallying:
            _known[id(module)] = _Known(weakref.ref(module), WholeCalls() if is_worth_it else None, has_images, {})
            _private.divert_calls([module] if is_worth_it and _blocks else [], _diversion)
    return _known[id(module)].whole_calls is not None


def _is_torchs(kind: type) -> bool:
    return kind is not nn.Module and kind.__module__.startswith("torch.nn.")


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    stay, known = CURRENT.get(), _known.get(id(module))
    if stay is None or stay not in _blocks or not (known and known.whole_calls):
        return call_module(module, *args, **kwargs)
    if (step := _blocks.get(stay)) and step.is_in_a_pass:
        return call_module(module, *args, **kwargs)
    catch_up(stay)
    args, flows = (module, *args), stay.routes.policy.keep_strides is False
    if stay.kind == "dispatch" and torch.is_grad_enabled():
        if flows:
            return call_module(*args, **kwargs)
        if step is None or step.had_a_backward:
            step = _next_step(stay, known, args, kwargs)
        return step.run(call_module, args, kwargs)
    function = _function_for(type(module).__qualname__)
    with _private.without_function_modes():
        arguments = Arguments(args, kwargs)
        stays_in_flow = flows and (known.has_images or any(map(layout.is_channels_last, arguments.tensors)))
        race = known.whole_calls.settled(function, arguments, stay.policy)
    if stays_in_flow:
        return call_module(*args, **kwargs)
    if race is None or not isinstance(race.winner, Stock):
        return running(known.whole_calls.race, stay.guest(_AS_AROUND), function, args, kwargs, arguments)
    for tally in stay.tallies:
        tally.races[race] = None
    return running(step_aside, stay, _private.call_undiverted, args, kwargs)


def _next_step(stay: Stay, known: _Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    if last := _blocks.get(stay):
        last.race.end(last)
    races = known.step_races
    with _private.without_function_modes():
        arguments = Arguments(args, kwargs)
        key = stay.policy, arguments.signature()
        if key not in races and len(races) >= MOST_EXACT:
            key = stay.policy, arguments.coarse_signature()
        if key not in races:
            races[key] = StepRace(f"{type(args[0]).__qualname__}.forward+backward", arguments.shapes())
    for tally in stay.tallies:
        tally.races[races[key]] = None
    step = races[key].begin(stay)
    with tallying:
        _blocks[stay] = step
        _private.divert_backward(_backward)
    return step


def _backward(*args: Any, **kwargs: Any) -> Any:
    step = _blocks.get(stay) if (stay := CURRENT.get()) else None
    if step is None or step.is_in_a_pass or _private.is_being_traced():
        return _private.run_backward(*args, **kwargs)
    gradients = step.run(_private.run_backward, args, kwargs)
    step.had_a_backward = True
    return gradients


@functools.cache
def _function_for(name: str) -> Function:
    function = functools.partial(_private.call_undiverted)
    vars(function)["__qualname__"] = f"{name}.forward"
    return function


_diversion = _private.Diversion(_call)
