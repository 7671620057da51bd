"""Linear layers that read one input, such as attention's projections, as one product.

Their weights are joined anew in each call, so nothing is kept. Each result is then a slice of the product's.
"""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import fx

from amdtune import _private
from amdtune._private import aten, emit, value_of
from amdtune.inductor.nodes import bound_of, is_identity, is_pointwise, is_tensor, users_of, verb_of
from amdtune.inductor.worth import GENERATED
from amdtune.ops.attention import ATTENTION
from amdtune.ops.gemm import LINEAR
from amdtune.ops.spec import ALIGNMENT, Call, TensorSpec


class Layer(NamedTuple):
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None

    @property
    def width(self) -> int:
        return int(value_of(self.weight).shape[0])


def siblings_in(graph: fx.Graph) -> Iterator[list[Layer]]:
    """With no other product between them. A result that came early would only take up memory."""
    calls = [(node, bound) for node in graph.nodes if (bound := bound_of(node)) and bound.op.name not in GENERATED]
    layers = [Layer(node, *bound.args) if bound.op is LINEAR else None for node, bound in calls]
    for kind, run in itertools.groupby(layers, lambda layer: layer and _kind_of(layer)):
        if kind and len(siblings := list(filter(None, run))) > 1:
            yield siblings


def _kind_of(layer: Layer) -> Hashable:
    """The same for layers that can be joined. None if this one cannot."""
    node, x, weight, bias = layer
    if not all(is_tensor(each) and each.op == "placeholder" for each in layer[2:] if each is not None):
        return None
    result, *operands = (value_of(each) for each in layer if each)
    if any(each.dtype != result.dtype or _private.writes_to(each) for each in operands) or result.requires_grad:
        return None
    shape = value_of(weight).shape
    if list(map(type, shape)) != [int, int] or shape[0] * result.itemsize % ALIGNMENT:
        return None
    if (bias and value_of(bias).shape != shape[:1]) or not _can_be_a_slice(node):
        return None
    return x, *(each.requires_grad for each in operands)


def _can_be_a_slice(node: fx.Node) -> bool:
    """Whether its reader needs no dense copy. Inductor folds the copy into a pointwise one."""
    last = _as_heads(node)[-1]
    return bool(_attention_of(last)) or any(is_pointwise(user) and not is_identity(user) for user in users_of(last))


def _as_heads(node: fx.Node) -> list[fx.Node]:
    """The node, and the views that follow it and that a slice allows too."""
    path = [node]
    while len(users := users_of(path[-1])) == 1 and users[0].args[:1] == (path[-1],) and is_tensor(view := users[0]):
        if not (verb_of(view) in ("transpose", "permute") or (len(path) == 1 and _splits_rows(view, node))):
            break
        path.append(view)
    return path


def _splits_rows(view: fx.Node, node: fx.Node) -> bool:
    old, new = value_of(node), value_of(view)
    is_a_split = verb_of(view) in ("view", "reshape", "unflatten") and new.ndim == old.ndim + 1
    return is_a_split and all(_private.is_always(m == n) for m, n in zip(old.shape[:-1], new.shape[:-2], strict=True))


def _attention_of(node: fx.Node) -> fx.Node | None:
    """Its only reader, if that takes it as query, key or value."""
    users = users_of(node)
    bound = bound_of(users[0]) if len(users) == 1 else None
    return users[0] if bound and bound.op is ATTENTION and node in bound.args[:3] else None


def attention_after(siblings: list[Layer]) -> list[fx.Node]:
    return list(dict.fromkeys(filter(None, (_attention_of(_as_heads(each.node)[-1]) for each in siblings))))


def with_slices(call: Call, attention: fx.Node, siblings: list[Layer]) -> Call:
    """The call that this attention makes once the layers are joined."""
    widths = {_as_heads(each.node)[-1]: each.width for each in siblings}
    rows, specs, bound = sum(widths.values()), list(call.args), bound_of(attention)
    for place, node in enumerate(bound.args[:3] if bound else ()):
        if (width := widths.get(node)) and isinstance(spec := specs[place], TensorSpec):
            strides = tuple(step if step < width else step // width * rows for step in spec.strides)
            specs[place] = replace(spec, strides=strides)
    return replace(call, args=tuple(specs))


def join(siblings: list[Layer]) -> None:
    first, x, weight, has_bias = siblings[0]
    widths = [each.width for each in siblings]
    rows, depth = sum(widths), value_of(weight).shape[1]
    # In one buffer, as Inductor then copies them all in one kernel.
    parts: list[Any] = [emit(first, aten.reshape.default, each.weight, [-1]) for each in siblings]
    flat = emit(first, aten.cat.default, parts + [each.bias for each in siblings if has_bias])
    weights = emit(first, aten.view.default, emit(first, aten.narrow.default, flat, 0, 0, rows * depth), [rows, depth])
    biases = has_bias and emit(first, aten.narrow.default, flat, 0, rows * depth, rows)
    with _private.without_autocast():  # the operands have the result's dtype already
        product = emit(first, F.linear, x, weights, biases)
    for (node, *_), width, end in zip(siblings, widths, itertools.accumulate(widths), strict=True):
        path, part = _as_heads(node), emit(node, aten.narrow.default, product, -1, end - width, width)
        stays_a_slice = bool(_attention_of(path[-1]))
        if not stays_a_slice:
            part = emit(node, aten.clone.default, part, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(part)
        node.graph.erase_node(node)
        for view in path[1:] if stays_a_slice else ():
            _private.update_example(view)
