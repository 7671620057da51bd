"""The layouts of images around sites.

The model's own code always sees stock's layout. Inductor folds each change of layout into a neighbouring kernel. Where
one site feeds another it has no such kernel, so those two changes are left out. Its own convolutions fold nothing
either, and are treated as sites are.
"""

from typing import Any

import torch
from torch import Tensor, fx

from amdtune import _private
from amdtune._private import aten, emit, value_of
from amdtune.inductor.nodes import is_identity, is_tensor, trace_back, users_of, verb_of
from amdtune.ops import TensorSpec

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, outermost first; empty if it is contiguous."""
    return () if tensor.is_contiguous() else tuple(TensorSpec.of(tensor).order)


def _order_of_node(node: fx.Node) -> tuple[int, ...]:
    return order_of(_private.with_example_sizes(value_of(node)))


class Layouts:
    def __init__(self) -> None:
        self._turns: list[fx.Node] = []
        self._served: dict[fx.Node, fx.Node] = {}  # a result in stock's layout, and the site's own
        self._written: set[fx.Node] = set()  # those results that the model changes

    def turned(self, before: fx.Node, image: fx.Node) -> fx.Node:
        """The image in channels-last."""
        if verb_of(image) == "cat" and len(users_of(image)) <= 1:  # or Inductor may join the parts, and then copy all
            parts: Any = image.args[0] if image.args else None
            if isinstance(parts, (list, tuple)) and all(is_tensor(p) and _ndim(p) == _ndim(image) for p in parts):
                parts = [self.turned(image, part) for part in parts]
                image = emit(image, image.target, parts, *image.args[1:], **image.kwargs)
        self._turns.append(emit(before, aten.clone.default, image, memory_format=CHANNELS_LAST[_ndim(image)]))
        return self._turns[-1]

    def restored(self, node: fx.Node, served: fx.Node, is_written: bool) -> fx.Node:
        """A site's result, in the layout of the node that it replaces."""
        if (order := _order_of_node(node)) == _order_of_node(served):
            result = served
        else:
            result = emit(node, aten.permute.default, served, order) if order else served
            result = emit(node, aten.clone.default, result, memory_format=torch.contiguous_format)
            if order:
                result = emit(node, aten.permute.default, result, sorted(range(len(order)), key=order.__getitem__))
        self._served[result] = served
        if is_written:
            self._written.add(result)
        return result

    def flow_through(self, conv: fx.Node, image: fx.Node) -> None:
        conv.replace_input_with(image, self.turned(conv, image))
        self._turn_at_source(conv)

    def link(self) -> None:
        for turn in self._turns:  # it grows
            path = trace_back(turn.args[0], lambda node: node not in self._served and is_identity(node))  # type: ignore[arg-type]
            if any(map(self._may_change, path)):
                continue
            source = path[-1]
            if source not in self._served and _is_new(source) and any(len(users_of(n)) > 1 for n in path):
                source = self._turn_at_source(source)  # or Inductor would write it twice, once in each layout
            if (served := self._served.get(source)) and _order_of_node(served) == _order_of_node(turn):
                turn.replace_all_uses_with(served)

    def _turn_at_source(self, node: fx.Node) -> fx.Node:
        """All its users then read it from channels-last. Returns what takes its place."""
        with node.graph.inserting_before(node):
            twin = node.graph.node_copy(node)
        result = self.restored(node, self.turned(node, twin), bool(_private.writes_to(value_of(node))))
        node.replace_all_uses_with(result)
        node.graph.erase_node(node)
        return result

    def _may_change(self, node: fx.Node) -> bool:
        """Before the next site reads it."""
        is_written = node in self._written if node in self._served else _private.writes_to(value_of(node))
        return bool(is_written) and len(users_of(node)) > 1


def _is_new(node: fx.Node) -> bool:
    """Whether one of torch's ops makes it, in memory of its own."""
    if verb_of(node) in ("", "getitem"):
        return False
    inputs = filter(is_tensor, node.all_input_nodes)
    return _private.memory_of(value_of(node)) not in (_private.memory_of(value_of(each)) for each in inputs)


def _ndim(node: fx.Node) -> int:
    return int(value_of(node).ndim)
