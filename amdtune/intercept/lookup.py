"""A hit: finding a call's route and following it.

Beside a call into torch, each loop and each Python frame costs several times what it does alone, as they compete for
the processor's caches. So a hit is one function, written out for its pattern of arguments. That halves what a hit adds
to a call: 3.0 to 4.1 us, where one general function adds 5.9 to 8.9 (linear, matmul, layer_norm and conv2d on a CPU,
torch 2.13).
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, TypeAlias

from torch import Tensor

from amdtune import _private
from amdtune.ops import Spelling
from amdtune.ops.spec import ALIGNMENT

Server: TypeAlias = Callable[..., Any]  # of stay, spelling, func, args and kwargs. It runs the call

# Types and two sizes narrow the routes down, and guards in C++ find the exact one. Types are exact: a subclass's
# memory may mean anything, and it never gets a pattern. Only names of our own are filled in.
_SERVER = """
def serve(stay, spelling, func, args, kwargs):
    flat_args, flat_kwargs = {flat}
    if len(flat_args) != {positional} or len(flat_kwargs) != {named}:
        return otherwise(stay, spelling, func, args, kwargs)
    [{args}] = flat_args
    {take_kwargs}
    try:
        alike = routes[{blend}] if {same_types} else ()
    except (KeyError, TypeError):  # symbolic sizes have no hash
        alike = ()
    tensors = {tensors}
    for route in alike:
        if route.matches(*tensors) and ({scalars}{switches}) == route.values:
            if (({any_misaligned}) and misalignment(tensors)) == route.misalignment:
                break
    else:
        return otherwise(stay, spelling, func, args, kwargs)

    run = route.run
    if (run is not None and forward_ad_level() >= 0) or (route.expires is not None and route.expires(stay.budget)):
        return resolve(stay, spelling, func, args, kwargs, route)
    stay.counts[route] += 1
    if run is None:
        return func(*args, **kwargs) if kwargs else func(*args)
    try:
        return run(tensors, args, kwargs)
    except (Exception, SystemExit) as error:
        recover = route.fall_back(error)
    return recover(func, args, kwargs) if recover else resolve(stay, spelling, func, args, kwargs, route)
"""


def blend_of(tensors: Sequence[Tensor]) -> int:
    """As a server computes it."""
    return tensors[0].numel() + (3 * tensors[1].numel() if len(tensors) > 1 else 0)


def misalignment(tensors: Sequence[Tensor]) -> Any:
    offsets = tuple([tensor.data_ptr() % ALIGNMENT for tensor in tensors])
    return offsets if any(offsets) else 0


def flattened(spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With no tensor inside a list. Where lists are opened, the keywords' names follow as plain values."""
    if not spelling.takes_tensor_lists:
        return args, kwargs
    items = [item for value in (*args, *kwargs.values()) for item in (value if type(value) is list else [value])]
    return (*items, *kwargs), {}


@functools.lru_cache(maxsize=256)
def _server_code(opens_lists: bool, positional: int, is_tensor: tuple[bool, ...], switches: int) -> CodeType:
    values = [f"value{place}" for place in range(len(is_tensor))]
    tensors = [value for value, tensor in zip(values, is_tensor, strict=True) if tensor]
    source = _SERVER.format(
        flat="flattened(spelling, args, kwargs)" if opens_lists else "args, kwargs",
        positional=positional,
        named=len(values) - positional,
        args=", ".join(values[:positional]),
        take_kwargs="; ".join(f"{value} = flat_kwargs.get(name_of_{value}, absent)" for value in values[positional:]),
        same_types=" and ".join(f"type({value}) is type_of_{value}" for value in values),
        blend=" + 3 * ".join(f"numel({value})" for value in tensors[:2]),
        tensors="".join(f"{value}, " for value in tensors),
        scalars="".join(f"{value}, " for value in values if value not in tensors),
        switches="".join(f"switch{place}(), " for place in range(switches)),
        any_misaligned=" or ".join(f"data_ptr({value}) % {ALIGNMENT}" for value in tensors),
    )
    return compile(source, "<amdtune lookup>", "exec")


class Pattern:
    """The calls of one spelling that have the same types of arguments, the same keywords and the same switches."""

    def __init__(
        self,
        spelling: Spelling,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        switches: Sequence[Callable[[], Any]],
        otherwise: Server,
        resolve: Server,
    ) -> None:
        """A call that has no route here goes to `otherwise`, and one whose route has expired to `resolve`."""
        self.routes: dict[int, tuple[Any, ...]] = {}  # by `blend_of` their tensors
        values = (*args, *kwargs.values())
        names: dict[str, Any] = {"routes": self.routes, "otherwise": otherwise, "resolve": resolve, **_HELPERS}
        names |= {f"type_of_value{place}": type(value) for place, value in enumerate(values)}
        names |= {f"name_of_value{place}": name for place, name in enumerate(kwargs, len(args))}
        names |= {f"switch{place}": read for place, read in enumerate(switches)}
        is_tensor = tuple(isinstance(value, Tensor) for value in values)
        exec(_server_code(spelling.takes_tensor_lists, len(args), is_tensor, len(switches)), names)
        names["serve"].__code__ = names["serve"].__code__.replace()  # a copy, which Python specialises for these names
        self.serve: Server = names["serve"]


_HELPERS = {
    "absent": object(),
    "data_ptr": Tensor.data_ptr,
    "flattened": flattened,
    "forward_ad_level": _private.forward_ad_level,
    "misalignment": misalignment,
    "numel": Tensor.numel,
}
