"""A site: a place in compiled code that hands a call back to amdtune, through one operator that Inductor cannot open.

No winner is built into the code. A site finds its call's route as a mode does, so it follows new sizes, new trials and
the off switch, and code from Inductor's cache cannot run a winner of the past.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from amdtune import _private
from amdtune.intercept import switch
from amdtune.intercept.enter import enclosing
from amdtune.intercept.modes import route_call
from amdtune.intercept.stay import Owner, Stay, tallying
from amdtune.ops import SPELLINGS
from amdtune.policy import Policy

Server: TypeAlias = Callable[..., Any]  # of spelling, func, args and kwargs

SERVER: ContextVar[Server | None] = ContextVar("amdtune_server", default=None)  # to which sites hand their calls


class Site(NamedTuple):
    func: Callable[..., Tensor]  # a spelling of an op
    args: tuple[Any, ...]  # with `...` for each tensor
    kwargs: dict[str, Any]
    order: tuple[int, ...] = ()  # the result's dimensions, outermost first; empty if it is contiguous

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        rest = iter(tensors)
        args = [next(rest) if each is ... else each for each in self.args]
        return args, {name: next(rest) if each is ... else each for name, each in self.kwargs.items()}


_sites: dict[str, Site] = {}
_owners: dict[str, Owner] = {}


def name_of(site: Site, op: str, owner: Owner | None) -> str:
    """By which the operator knows it. It is the same in every process, as it is part of the keys of Inductor's caches.

    A site needs an `owner` if it may run where nobody is `serving`, as in a backward pass.
    """
    spelling = f"{getattr(site.func, '__module__', 'Tensor')}.{site.func.__name__}"
    name = f"{op} as {spelling}{site[1:]} {_in_words(owner.policy) if owner else ''}"
    _sites[name] = site
    if owner:
        _owners[name] = owner
    return name


def _in_words(policy: Policy) -> str:
    return repr([sorted(field) if isinstance(field, frozenset) else field for field in policy])


def stay_of(owner: Owner) -> Stay:
    flows, is_replayed = owner.policy.keep_strides is False, bool(owner.policy.graph)
    return Stay(owner, enclosing(), intercepts=False, channels_last=flows, graph=is_replayed)


def server_for(stay: Stay) -> Server:
    if stay.policy.kind is None or switch.is_off():
        return lambda _, func, args, kwargs: func(*args, **kwargs)
    return partial(route_call, stay)


@contextlib.contextmanager
def serving(stay: Stay) -> Iterator[Stay]:
    """Entering a stay costs more, and sites need no mode."""
    outside = SERVER.set(server_for(stay))
    try:
        yield stay
    finally:
        SERVER.reset(outside)
        with tallying:
            for tally in stay.tallies:
                stay.add_to(tally, timed=False)


def _serve(tensors: list[Tensor], name: str) -> Tensor:
    if (server := SERVER.get()) is None:
        with serving(stay_of(_owners[name])):
            return _serve(tensors, name)
    site = _sites[name]
    args, kwargs = site.arguments(tensors)
    with _private.without_autocast():  # its casts are in the graph
        out: Tensor = server(SPELLINGS[site.func], site.func, args, kwargs)
    if (out.permute(site.order) if site.order else out).is_contiguous() and not out.storage_offset():
        return out
    return _empty_result(site, out).copy_(out)


def _describe(tensors: list[Tensor], name: str) -> Tensor:
    site = _sites[name]
    args, kwargs = site.arguments(tensors)
    with _private.without_autocast():
        return _empty_result(site, site.func(*args, **kwargs))


def _empty_result(site: Site, like: Tensor) -> Tensor:
    return torch.empty_permuted(like.shape, site.order or tuple(range(like.ndim)), dtype=like.dtype, device=like.device)


# With exact strides, the call that comes is the one that was raced.
torch.library.define("amdtune::serve", "(Tensor[] tensors, str site) -> Tensor", tags=[torch.Tag.needs_exact_strides])
torch.library.impl("amdtune::serve", "default", _serve)
torch.library.register_fake("amdtune::serve", _describe)
SERVE = torch.ops.amdtune.serve.default
