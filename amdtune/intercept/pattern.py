"""Finding a call's route. Loops over the arguments would add a third to a hit, so the code is written out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from amdtune.ops.spec import ALIGNMENT

if TYPE_CHECKING:
    from amdtune.intercept.routes import Route

Finder: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], "tuple[Route, tuple[Tensor, ...]] | None"]

# Types and two sizes narrow the routes down, and guards in C++ find the exact one. Types are exact: a subclass's
# memory may mean anything, and it never gets a pattern. Only names of our own are filled in.
_FINDER = """
def find(args, kwargs):
    if len(args) != {positional} or len(kwargs) != {named}:
        return None
    [{args}] = args
    {take_kwargs}
    if {same_types}:
        for route in routes.get({first}.numel() + 3 * {second}.numel(), ()):
            if route.matches({tensors}) and ({scalars}) == route.scalars and route.same_state():
                if (({addresses}) & {low_bits} and misalignment(({tensors}))) == route.misalignment:
                    for read, expected in route.switches:
                        if read() != expected:
                            break
                    else:
                        return route, ({tensors})
    return None
"""


def misalignment(tensors: Sequence[Tensor]) -> Any:
    offsets = tuple(tensor.data_ptr() % ALIGNMENT for tensor in tensors)
    return offsets if any(offsets) else 0


@functools.lru_cache(maxsize=256)
def _finder_code(positional: int, is_tensor: tuple[bool, ...]) -> CodeType:
    values = [f"value{place}" for place in range(len(is_tensor))]
    tensors = [value for value, tensor in zip(values, is_tensor, strict=True) if tensor]
    source = _FINDER.format(
        positional=positional,
        named=len(values) - positional,
        args=", ".join(values[:positional]),
        take_kwargs="; ".join(f"{value} = kwargs.get(name_of_{value}, absent)" for value in values[positional:]),
        same_types=" and ".join(f"type({value}) is type_of_{value}" for value in values),
        first=tensors[0],
        second=tensors[:2][-1],
        tensors="".join(f"{value}, " for value in tensors),
        scalars="".join(f"{value}, " for value in values if value not in tensors),
        addresses=" | ".join(f"{value}.data_ptr()" for value in tensors),
        low_bits=ALIGNMENT - 1,
    )
    return compile(source, "<amdtune route finder>", "exec")


class Pattern:
    """The calls of one spelling that have the same types of arguments and the same keywords."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.routes: dict[int, tuple[Route, ...]] = {}  # by `blend_of` their tensors
        values = (*args, *kwargs.values())
        names: dict[str, Any] = {"routes": self.routes, "misalignment": misalignment, "absent": object()}
        names |= {f"type_of_value{place}": type(value) for place, value in enumerate(values)}
        names |= {f"name_of_value{place}": name for place, name in enumerate(kwargs, len(args))}
        exec(_finder_code(len(args), tuple(isinstance(value, Tensor) for value in values)), names)
        self.find: Finder = names["find"]


def blend_of(tensors: Sequence[Tensor]) -> int:
    return tensors[0].numel() + 3 * tensors[:2][-1].numel()
