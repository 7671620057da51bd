"""`generate` of transformers. Its cache grows with each token, which no graph can hold, so it is lent a static one.

The cache outlasts the call, as a graph has its addresses built in. A model that lacks any of the methods that are
overridden here keeps its own `generate`.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from amdtune.forms.graph.form import has_graphs
from amdtune.forms.race import FormRace
from amdtune.intercept import switch
from amdtune.intercept.enter import enclosing
from amdtune.tuning import memory

_SHORTEST = 128  # tokens. Lengths are powers of two, so that most requests share a graph
_MOST_OF_WEIGHTS = 1 / 8  # each step reads all of a static cache, as it reads the weights
_MOST_OF_FREE_MEMORY = 1 / 8
_REPAYS = 0.8  # of stock's time on a static cache, which is somewhat slower than on its own
# With these, the program would get or change the cache, or it has chosen for itself.
_OWN_WAYS = ("compile_config", "is_assistant", "prefill_chunk_size", "return_dict_in_generate")


class _Lender:
    """One model's."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held by the call that may have the cache
        self.races: list[FormRace] = []  # that began in calls which had it
        self._cache: Any = None
        self._kind: Hashable = None
        self._length = 0
        self._watcher: object = None

    def is_in_vain(self) -> bool:
        settled = [race for race in self.races if race.winner and not race.lease.is_provisional]
        return bool(settled) and not any(map(_repays, self.races))

    def drop(self, *_: object) -> None:
        self._cache = self._kind = None

    def cache_for(self, model: Any, batch: int, length: int) -> Any:
        """An empty one, or None if it would not pay."""
        if self.is_in_vain():
            return None
        config, weight = model.config.get_text_config(decoder=True), next(model.parameters())
        heads = config.num_attention_heads  # with a mask, transformers repeats the keys for each
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        cast = torch.is_autocast_enabled(weight.device.type) and torch.get_autocast_dtype(weight.device.type)
        kind = batch, config.num_hidden_layers, width, torch.is_inference_mode_enabled(), cast
        if (cache := self._cache) is not None and kind == self._kind and length <= self._length:
            cache.reset()
            return cache
        length = max(_SHORTEST, 1 << (length - 1).bit_length())
        size = 2 * batch * config.num_hidden_layers * length * width * weight.element_size()
        weights = list(model.parameters())
        room = min(_MOST_OF_WEIGHTS * sum(w.nbytes for w in weights), _MOST_OF_FREE_MEMORY * memory.free(weight.device))
        if size > room or any(each.device != weight.device for each in weights):
            return None
        cache = sys.modules["transformers"].StaticCache(config=config, max_cache_len=length)
        if any(type(layer).__name__ != "StaticLayer" for layer in cache.layers):  # the others count in Python
            return None
        self._cache, self._kind, self._length = cache, kind, length
        self._watcher = weakref.ref(weight.untyped_storage(), self.drop)  # the model has moved
        return cache


class _Request:
    """One call of `generate`."""

    def __init__(self, model: Any, lender: _Lender, compiles: bool) -> None:
        self.model, self.lender, self._compiles = model, lender, compiles
        self.has_cache = False

    def may_borrow(self, config: Any, mode: str) -> bool:
        """Transformers makes a static cache anew for each request. It compiles for one, which beats a plain graph."""
        kind, own = config.cache_implementation, self.model.config
        is_replaceable = kind is None or (kind == "static" and (self._compiles or config.disable_compile))
        is_plain = mode in ("greedy_search", "sample") and not any(getattr(config, name, None) for name in _OWN_WAYS)
        is_known = getattr(self.model, "_can_compile_fullgraph", False) and own.get_text_config() is own
        return bool(is_replaceable and is_plain and is_known and own._attn_implementation in ("sdpa", "eager"))


_lenders: weakref.WeakKeyDictionary[nn.Module, _Lender] = weakref.WeakKeyDictionary()
_request: ContextVar[_Request | None] = ContextVar("amdtune_request", default=None)


def members(base: Any, scope_of: Callable[[nn.Module], Any]) -> dict[str, Any]:
    """The methods that a decorated model's class overrides."""

    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope, request = scope_of(self), None
        if scope and _replays(scope) and not kwargs.get("custom_generate") and has_graphs(self.device):
            lender = _lenders.setdefault(self, _Lender())
            request = _Request(self, lender, scope.policy.compile) if lender.lock.acquire(blocking=False) else None
        outside, earlier = _request.set(request), set(scope.whole_calls.races.values()) if request else set()
        try:
            return base.generate(self, *args, **kwargs)
        finally:
            _request.reset(outside)
            if request:
                if request.has_cache:
                    lender.races += set(scope.whole_calls.races.values()) - earlier
                if lender.is_in_vain():
                    lender.drop()
                lender.lock.release()

    def _prepare_cache_for_generation(self: Any, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(inputs)
        result = base._prepare_cache_for_generation(self, config, inputs, *args, **kwargs)
        made = [name for name, cache in inputs.items() if cache is not given.get(name)]
        if request := _request_of(self):
            cache = None
            if made and len(args) == 3 and type(inputs[made[0]]).__name__ in ("DynamicCache", "StaticCache"):
                mode, batch, length = args
                if request.may_borrow(config, mode):
                    cache = request.lender.cache_for(self, batch * (config.num_return_sequences or 1), length)
            request.has_cache = cache is not None
            inputs.update({made[0]: cache} if request.has_cache else {})
        return result

    def _valid_auto_compile_criteria(self: Any, inputs: dict[str, Any], config: Any) -> Any:
        """For a compiled model, `generate` may keep a step ahead of the GPU. That would draw once more at the end."""
        return not config.do_sample if _has_our_cache(self) else base._valid_auto_compile_criteria(self, inputs, config)

    def get_compiled_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call__ if _has_our_cache(self) else base.get_compiled_call(self, *args, **kwargs)

    ours = [generate, _prepare_cache_for_generation, _valid_auto_compile_criteria, get_compiled_call]
    if not all(hasattr(base, method.__name__) for method in ours):
        return {}
    return {method.__name__: functools.update_wrapper(method, getattr(base, method.__name__)) for method in ours}


def _replays(scope: Any) -> bool:
    policy = scope.policy.within(around.policy) if (around := enclosing()) else scope.policy
    is_on = policy.enabled is not False and policy.on_miss not in ("record", "error") and not switch.is_off()
    return bool(scope.policy.graph and is_on)


def _repays(race: FormRace) -> bool:
    name = race.winner.name if race.winner else ""
    return "graph" in name and race.times.get(name, 0) <= _REPAYS * race.times.get("stock", float("inf"))


def _request_of(model: nn.Module) -> _Request | None:
    request = _request.get()
    return request if request and request.model is model else None


def _has_our_cache(model: nn.Module) -> bool:
    return bool((request := _request_of(model)) and request.has_cache)
