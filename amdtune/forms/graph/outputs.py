"""Making results that are the caller's to keep, laid out as the captured ones: with their strides and shared memory."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.graph.natives import is_value
from amdtune.forms.graph.state import State
from amdtune.forms.graph.tensors import as_dtype, bytes_of, is_plain, storage_of

_Maker: TypeAlias = Callable[[Arguments], Any]


class Outputs:
    def __init__(
        self,
        result: Any,
        device: torch.device,
        arguments: Arguments,
        seen: Sequence[Tensor],
        state: State,
        outside: Mapping[int, Tensor],
    ) -> None:
        """`seen` are the tensor arguments as the captured call saw them. `outside` are the others, by storage."""
        self.obstacle: str | None = None
        self.has_argument = False  # or a view of one
        leaves, self._structure = _private.tree_flatten(result, lambda each: each in state and type(each) is not tuple)
        self._own: list[tuple[dict[int, Tensor], Callable[[], list[Tensor]]]] = []
        self._makers: dict[int, _Maker] = {}  # by the id of a leaf that is not in the graph's own memory
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                self._makers[id(leaf)] = self._object(leaf, arguments, state)
            elif not is_plain(leaf) or leaf.device != device or leaf.is_conj():
                self._makers[id(leaf)] = self._refuse(leaf, "a tensor that is not a plain one on the GPU")
            elif maker := self._known_tensor(leaf, seen, state, outside):
                self._makers[id(leaf)] = maker
            elif leaf.requires_grad or vars(leaf):
                self._makers[id(leaf)] = self._refuse(leaf, "a tensor that needs gradients or has attributes")
        self._order = list(map(id, leaves))
        self._take(leaves)

    def let_go(self) -> None:
        self._own = []

    def take_from(self, result: Any) -> bool:
        """From now on, the graph's own tensors are those in this result, if it has the same structure."""
        try:
            leaves = self._structure.flatten_up_to(result)
        except ValueError:
            return False
        self._take(leaves)
        return True

    def _take(self, leaves: Sequence[Any]) -> None:
        own: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # by storage
        for key, leaf in zip(self._order, leaves, strict=True):
            if key not in self._makers:
                own[storage_of(leaf) or key][key] = leaf
        self._own = [(group, _copier(group)) for group in own.values()]

    def make(self, arguments: Arguments, copy: bool = True) -> Any:
        """Without `copy`, the caller gets the graph's own memory, and the graph must never run again."""
        made = {key: maker(arguments) for key, maker in self._makers.items()}
        for group, copier in self._own:
            made.update(zip(group, copier(), strict=True) if copy else group)
        leaves = [made[key] for key in self._order]
        return leaves[0] if self._structure.is_leaf() else _private.tree_unflatten(leaves, self._structure)

    def _refuse(self, leaf: Any, what: str) -> _Maker:
        self.obstacle = f"it returns {what}"
        return lambda _: leaf

    def _object(self, leaf: Any, arguments: Arguments, state: State) -> _Maker:
        for place, each in enumerate(arguments.objects):
            if leaf is each:
                return lambda arguments: arguments.objects[place]
        if is_value(leaf):
            return lambda _: leaf
        if leaf in state:
            with contextlib.suppress(TypeError):
                return _itself(leaf)
        return self._refuse(leaf, f"a {type(leaf).__name__}, which cannot be made again")

    def _known_tensor(
        self, leaf: Tensor, seen: Sequence[Tensor], state: State, outside: Mapping[int, Tensor]
    ) -> _Maker | None:
        """An argument, a tensor of the state, or a view of one."""
        self.has_argument |= any(storage_of(leaf) == storage_of(tensor) for tensor in seen)
        for place, tensor in enumerate(seen):
            if leaf is tensor:
                return _argument(place)
        if leaf in state:
            return _itself(leaf)
        if not (storage := storage_of(leaf)):
            return None
        for place, tensor in enumerate(seen):
            if storage == storage_of(tensor):
                return _view(leaf, tensor, _argument(place))
        return _view(leaf, outside[storage], _itself(outside[storage])) if storage in outside else None


def _argument(place: int) -> _Maker:
    return lambda arguments: arguments.tensors[place]


def _itself(value: Any) -> _Maker:
    """The graph is dropped when the value dies."""
    reference = weakref.ref(value)
    return lambda _: reference()


def _view(leaf: Tensor, base: Tensor, find_base: _Maker) -> _Maker:
    dtype, shape, strides, skip = leaf.dtype, leaf.shape, leaf.stride(), _first_byte(leaf) - _first_byte(base)
    attached = leaf.requires_grad or not base.requires_grad

    def make(arguments: Arguments) -> Tensor:
        base = find_base(arguments) if attached else find_base(arguments).detach()
        offset = (_first_byte(base) + skip) // dtype.itemsize
        return (base if base.dtype == dtype else as_dtype(bytes_of(base), dtype)).as_strided(shape, strides, offset)

    return make


def _first_byte(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _copier(group: Mapping[int, Tensor]) -> Callable[[], list[Tensor]]:
    """For results that share one storage."""
    leaves = list(group.values())
    first = leaves[0]
    fills_storage = first.nbytes == first.untyped_storage().nbytes()
    if len(leaves) == 1 and fills_storage and torch.empty_like(first, device="meta").stride() == first.stride():
        return lambda: [first.clone()]
    memory = bytes_of(first)

    def copy() -> list[Tensor]:
        fresh = memory.clone()
        return [as_dtype(fresh, t.dtype).as_strided(t.shape, t.stride(), t.storage_offset()) for t in leaves]

    return copy
