"""Finding the runs of nodes that one fused op can replace."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from amdtune import _private
from amdtune._private import value_of
from amdtune.inductor.nodes import (
    bound_of,
    is_cast,
    is_identity,
    is_pointwise,
    is_tensor,
    other_operand,
    users_of,
    verb_of,
)
from amdtune.ops import Args, Op, tokens
from amdtune.ops.activation import GELU, SILU, SILU_IN_PLACE
from amdtune.ops.conv import CONVS
from amdtune.ops.conv_batch_norm import ACTIVATIONS, CONV_BATCH_NORM
from amdtune.ops.fused_conv import FUSED_CONV
from amdtune.ops.fused_norm import CHANNEL_RMS_NORM_SILU, GROUP_NORM_SILU
from amdtune.ops.gemm import LINEAR
from amdtune.ops.linear_activation import LINEAR_ACTIVATION
from amdtune.ops.norm import BATCH_NORM, GROUP_NORM, NORMALIZE
from amdtune.ops.resample import INTERPOLATE, PAD


class Fusion(NamedTuple):
    op: Op
    args: Args  # with nodes for its tensors
    anchor: fx.Node  # the convolution, the product or the norm
    nodes: list[fx.Node]  # all that it replaces, in the graph's order. Only the last has users outside
    spared: list[fx.Node]  # results that would otherwise be written to memory and read back


def fusions_in(graph: fx.Graph) -> Iterator[Fusion]:
    """Two of them may share a node, as the convolutions on both sides of a sum do."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        bound = bound_of(node)
        if bound and is_tensor(node) and bound.op in _MATCHERS and (found := _MATCHERS[bound.op](node, *bound.args)):
            found.nodes.sort(key=places.__getitem__)
            if _is_closed(found) and not _is_disturbed(found):
                yield found


def _is_closed(fusion: Fusion) -> bool:
    return all(set(users_of(node)) <= set(fusion.nodes) for node in fusion.nodes[:-1])


def _is_disturbed(fusion: Fusion) -> bool:
    """The fused op reads its operands where its last node stood. Whether one may have changed by then."""
    operands = [value_of(arg) for arg in fusion.args if isinstance(arg, fx.Node)]
    written = {_private.memory_of(each) for each in operands if _private.writes_to(each)}
    last, node = fusion.nodes[-1], fusion.nodes[0]
    while written and (node := node.next) is not last:
        reads = {_private.memory_of(value_of(each)) for each in node.all_input_nodes if is_tensor(each)}
        if node not in fusion.nodes and reads & written and not _only_reads(node):
            return True
    return False


def _only_reads(node: fx.Node) -> bool:
    return (bound := bound_of(node)) is not None and bound.op in _MATCHERS


class _Walk:
    """From a node along the data, to the neighbours that have no other use. It passes over those that do nothing."""

    def __init__(self, start: fx.Node) -> None:
        self.nodes = [start]

    def back(self, node: fx.Node, passes: Callable[[fx.Node], bool] = is_identity) -> fx.Node:
        while len(users_of(node)) == 1 and passes(node):
            self.nodes.append(node)
            node = node.args[0]  # type: ignore[assignment]
        return node

    def forth(self, node: fx.Node, passes: Callable[[fx.Node], bool] = is_identity) -> tuple[fx.Node, fx.Node | None]:
        """The last node that it passes, and that one's only user."""
        while len(users := users_of(node)) == 1 and users[0].args[:1] == (node,) and passes(users[0]):
            self.nodes.append(node := users[0])
        return node, users[0] if len(users) == 1 and is_tensor(users[0]) else None

    def ends_in_silu(self, user: fx.Node | None) -> bool:
        if user and (bound := bound_of(user)) and bound.op in (SILU, SILU_IN_PLACE):
            self.nodes.append(user)
            return True
        return False


def _group_norm(node: fx.Node, *args: Any) -> Fusion | None:
    walk = _Walk(node)
    return Fusion(GROUP_NORM_SILU, args, node, walk.nodes, []) if walk.ends_in_silu(walk.forth(node)[1]) else None


def _channel_rms_norm(node: fx.Node, x: fx.Node, dim: int, eps: float) -> Fusion | None:
    """`silu(normalize(x) * sqrt(channels) * weight + bias)`, with casts anywhere."""
    walk, shape, scale = _Walk(node), _sizes(node), 1.0
    weight = bias = None
    last, user = walk.forth(node, _is_float_cast_or_identity)
    while not walk.ends_in_silu(user):
        if user is None or bias or dim != 1:
            return None
        factor, term = other_operand(user, "mul", last), other_operand(user, "add", last)
        if (number := _private.constant_of(factor)) is not None:
            scale *= number
        elif not weight and _is_per_channel(factor, shape):
            weight = factor
        elif _is_per_channel(term, shape):
            bias = term
        else:
            return None
        walk.nodes.append(user)
        last, user = walk.forth(user, _is_float_cast_or_identity)
    dtype = value_of(walk.nodes[-1]).dtype
    x = walk.back(x, lambda each: value_of(each).dtype != dtype and is_cast(each))
    if dim != 1 or value_of(x).dtype != dtype or not math.isclose(scale, shape[1] ** 0.5, rel_tol=1e-7):
        return None
    if not _private.is_always(value_of(x).shape[1] == shape[1]) and not (weight or bias):
        return None  # the scale fits only this number of channels
    return Fusion(CHANNEL_RMS_NORM_SILU, (x, weight, bias, eps), node, walk.nodes, [])


def _is_float_cast_or_identity(node: fx.Node) -> bool:
    return is_identity(node) or (is_cast(node) and value_of(node).is_floating_point() and value_of(node).itemsize > 1)


def _is_per_channel(arg: Any, shape: tuple[int, ...]) -> bool:
    wanted = shape[1], *[1] * (len(shape) - 2)
    return is_tensor(arg) and _sizes(arg) in (wanted, (1, *wanted))


def _sizes(node: fx.Node) -> tuple[int, ...]:
    return tuple(_private.with_example_sizes(value_of(node)).shape)


def _linear(node: fx.Node, *args: Any) -> Fusion | None:
    """`activation(linear(x))`. Inductor would join the activation to a gate or a `cat` that follows, at no cost."""
    walk, weight = _Walk(node), args[1]  # which is no node in `x @ weight.T`
    last, user = walk.forth(node)
    if not (is_tensor(weight) and user and user.args[:1] == (last,) and (activation := _activation_of(user))):
        return None
    readers = users_of(_Walk(user).forth(user)[0])
    if any(is_pointwise(each) or verb_of(each) in ("cat", "concat") for each in readers):
        return None
    has_many_rows = math.prod(_sizes(node)[:-1]) > tokens.EXACT_UP_TO  # a few would not repay the race
    return Fusion(LINEAR_ACTIVATION, (*args, activation), node, [*walk.nodes, user], [node]) if has_many_rows else None


def _activation_of(node: fx.Node) -> str | None:
    if (bound := bound_of(node)) and bound.op is GELU:
        return "gelu_tanh" if bound.args[1] == "tanh" else "gelu"
    return verb_of(node) if verb_of(node) in ("relu", "silu") else None


def _conv(node: fx.Node, *args: Any) -> Fusion | None:
    return _conv_batch_norm(node, *args) or _fused_conv(node, *args)


def _conv_batch_norm(node: fx.Node, *args: Any) -> Fusion | None:
    """`activation(batch_norm(conv(x)) + residual)`, of which the sum and the activation may be missing."""
    walk, residual, activation = _Walk(node), None, None
    last, norm = walk.forth(node)
    if not (norm and (vectors := _batch_norm_of(norm)) and vectors[0] is last):
        return None
    nodes, walk = walk.nodes, _Walk(norm)
    last, user = walk.forth(norm)
    if user and (term := _residual_in(user, last)) and not _gives_way(user, term):
        nodes, residual, walk = [*nodes, *walk.nodes], term, _Walk(user)
        last, user = walk.forth(user)
    if user and verb_of(user) in ACTIVATIONS and user.args[:1] == (last,):
        walk.nodes.append(user)
        activation = verb_of(user)
    args = *args, *vectors[1:5], vectors[-1], activation, residual
    return Fusion(CONV_BATCH_NORM, args, node, [*nodes, *walk.nodes], [node])


def _batch_norm_of(node: fx.Node) -> Args | None:
    return bound.args if (bound := bound_of(node)) and bound.op is BATCH_NORM else None


def _gives_way(total: fx.Node, term: fx.Node) -> bool:
    """A sum of two batch norms goes to the left one. The right one can then be fused without it."""
    return total.args[0] is term and len(users_of(term)) == 1 and bool(_batch_norm_of(_Walk(term).back(term)))


def _fused_conv(node: fx.Node, x: fx.Node, *others: Any) -> Fusion | None:
    """`conv(pad(upsample(x))) + residual`, of which any part may be missing."""
    weight, bias, stride, before, dilation, groups = others
    dims, dtype, nodes, spared = len(stride), value_of(node).dtype, [node], []
    after, mode, factors, residual = before, "zeros", (1,) * dims, None

    def is_exact(each: fx.Node) -> bool:
        """Whether the convolution gets the same values without this cast."""
        exact = {dtype, torch.promote_types(dtype, torch.float32)}
        ends = each, *each.all_input_nodes[:1]
        return is_identity(each) or (is_cast(each) and {value_of(end).dtype for end in ends} <= exact)

    walk = _Walk(node)
    if padding := _padding(source := walk.back(x), before):
        x, before, after, mode = padding
        nodes, spared = [*walk.nodes, source], [source]
    walk = _Walk(node)
    source = walk.back(x, is_exact)
    up = (_upsampling(source) or _causal_upsampling(source)) if len(users_of(source)) == 1 else None
    if up and up.dropped <= (before[0] if mode == "replicate" else 0):  # a dropped frame looks like the first
        x, factors, before = walk.back(up.x, is_exact), up.factors, (before[0] - up.dropped, *before[1:])
        nodes, spared = [*nodes, *walk.nodes[1:], *up.nodes], spared or [source]
    walk = _Walk(node)
    last, user = walk.forth(node)
    if user and (term := _residual_in(user, last)):
        residual, nodes, spared = term, [*nodes, *walk.nodes[1:], user], [*spared, node]
    args = x, weight, bias, stride, before, dilation, groups, after, mode, factors, residual
    return Fusion(FUSED_CONV, args, node, nodes, spared) if spared and value_of(x).ndim == dims + 2 else None


def _padding(node: fx.Node, own: tuple[int, ...]) -> tuple[fx.Node, tuple[int, ...], tuple[int, ...], str] | None:
    """The input, the padding before and after, and its mode, together with a convolution's own zeros."""
    if not ((bound := bound_of(node)) and bound.op is PAD and len(users_of(node)) == 1):
        return None
    x, sides, mode, value = bound.args
    if value or (mode == "replicate" and any(own)):
        return None
    sides += (0,) * (2 * len(own) - len(sides))
    before, after = (tuple(map(operator.add, own, sides[start::-2])) for start in (-2, -1))
    return x, before, after, "zeros" if mode == "constant" else mode


def _residual_in(total: fx.Node, result: fx.Node) -> fx.Node | None:
    """The term that is added to the result. `term += result` has none: others may see `term` change."""
    term: fx.Node = other_operand(total, "add", result)
    if not is_tensor(term) or len({value_of(each).dtype for each in (term, result, total)}) > 1:
        return None
    is_in_term = _private.memory_of(value_of(total)) == _private.memory_of(value_of(term))
    return None if is_in_term or _sizes(total) != _sizes(result) else term


class _Upsampling(NamedTuple):
    x: fx.Node
    factors: tuple[int, ...]
    nodes: list[fx.Node]
    dropped: int = 0  # frames, at the front


def _upsampling(node: fx.Node) -> _Upsampling | None:
    if not ((bound := bound_of(node)) and bound.op is INTERPOLATE):
        return None
    x = bound.args[0]
    factors = tuple(map(operator.floordiv, _sizes(node)[2:], _sizes(x)[2:]))
    sides = zip(value_of(node).shape[2:], value_of(x).shape[2:], factors, strict=True)
    return _Upsampling(x, factors, [node]) if all(_private.is_always(m == n * f) for m, n, f in sides) else None


def _causal_upsampling(node: fx.Node) -> _Upsampling | None:
    """Of a video whose first frame is not repeated: `cat([up(x[:, :, 0])[:, :, None], up(x[:, :, 1:])], 2)`."""
    parts: Any = node.args[0] if verb_of(node) in ("cat", "concat") and node.args else ()
    if not (isinstance(parts, (list, tuple)) and len(parts) == 2 and all(map(is_tensor, parts))):
        return None
    if (node.args[1:] or [node.kwargs.get("dim")])[0] != 2 or value_of(node).ndim != 5:
        return None
    walk = _Walk(node)
    first, rest = (_upsampling(walk.back(part, _keeps_frames)) for part in parts)
    if not (first and rest) or first.factors[-2:] != rest.factors[1:] or _sizes(parts[0])[2] != 1:
        return None
    head, tail = walk.back(first.x, _keeps_frames), walk.back(rest.x, _keeps_frames)
    (x, *cut), others = _frames(head, 0), _frames(tail, 1)
    if x is None or others[0] is not x or len({value_of(each).dtype for each in (node, x)}) > 1:
        return None
    nodes = [*walk.nodes, *first.nodes, *rest.nodes, *dict.fromkeys([*cut, *others[1:]])]
    return _Upsampling(x, rest.factors, nodes, rest.factors[0] - 1)


def _keeps_frames(node: fx.Node) -> bool:
    """It does nothing, or only adds or removes the dimension of frames."""
    if verb_of(node) in ("squeeze", "unsqueeze"):
        return (*node.args[1:], *node.kwargs.values()) == (2,) and is_tensor(node.args[0])
    return is_identity(node) or _frame_index(node) is None


def _frame_index(node: fx.Node) -> Any:
    """The `i` of `x[:, :, i]`; else `...`."""
    index = node.args[1] if node.target is operator.getitem else None
    if isinstance(index, tuple) and len(index) > 2 and all(each == slice(None) for each in index[:2] + index[3:]):
        return index[2]
    return ...


def _frames(node: fx.Node, part: int) -> list[Any]:
    """If the node is a video's first frame (part 0) or all its others: the video, and the nodes that cut it."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    if _frame_index(node) in [(0, slice(1), slice(0, 1)), (slice(1, None),)][part]:
        return [source, node]
    if source and node.args[1] == part and verb_of(source) == "split" and len(source.args) > 1:
        sizes, dim = source.args[1], (source.args[2:] or [source.kwargs.get("dim")])[0]
        if dim == 2 and isinstance(sizes, (list, tuple)) and len(sizes) == 2 and sizes[0] == 1:
            return [source.args[0], source, node]
    return [None]


_MATCHERS: dict[Op, Callable[..., Fusion | None]] = {
    GROUP_NORM: _group_norm,
    LINEAR: _linear,
    NORMALIZE: _channel_rms_norm,
    **dict.fromkeys(CONVS.values(), _conv),
}
