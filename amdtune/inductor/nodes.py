"""What a node of a graph does, however the model spells it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amdtune import _private
from amdtune._private import aten, value_of
from amdtune.inductor.sites import Site
from amdtune.intercept.recognise import bind_any
from amdtune.ops import SPELLINGS, Bound
from amdtune.ops.resample import PAD

_IN_ATEN = {"iadd": "add", "imul": "mul", "isub": "sub", "itruediv": "div", "truediv": "div"}
_AS_WRITTEN = {operator.matmul: torch.matmul, _private.traced_pad: PAD.stock}
_CASTS = {"to", "float", "type_as", "type", "half", "bfloat16"}
_NEUTRAL = {"add": 0, "mul": 1, "div": 1}


class Examples(NamedTuple):
    """A call of nodes, apart from its graph."""

    site: Site
    inputs: list[fx.Node]
    tensors: list[Tensor]  # meta tensors, in the sizes that are being compiled

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Examples | None":
        """None unless each node among the arguments is a plain tensor, and none is inside a list."""
        inputs: list[fx.Node] = []
        fx.node.map_arg((tuple(args), kwargs), inputs.append)
        if inputs != [each for each in (*args, *kwargs.values()) if isinstance(each, fx.Node)]:
            return None
        if not all(map(is_tensor, inputs)):
            return None
        site = Site(func, tuple(map(_blanked, args)), {name: _blanked(each) for name, each in kwargs.items()})
        return cls(site, inputs, [_private.with_example_sizes(value_of(each)) for each in inputs])


def _blanked(arg: Any) -> Any:
    return ... if isinstance(arg, fx.Node) else tuple(arg) if isinstance(arg, list) else arg


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and _private.is_plain_example(value_of(arg))


def function_of(node: fx.Node) -> Any:
    """The spelling that a node calls, if it has just one result."""
    func: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    func = _AS_WRITTEN.get(func, func)
    spelling = SPELLINGS.get(func) if node.op.startswith("call_") else None
    return func if spelling and spelling.inside is None else None


def bound_of(node: fx.Node) -> Bound | None:
    """The node as a call of an op, with nodes for its tensors."""
    if not ((func := function_of(node)) and (call := Examples.of(func, node.args, node.kwargs))):
        return None
    try:
        op, args, obstacle = bind_any(SPELLINGS[func], *call.site.arguments(call.tensors))
    except (AttributeError, TypeError, ValueError):
        return None
    nodes = dict(zip(map(id, call.tensors), call.inputs, strict=True))
    return None if obstacle else Bound(op, tuple(nodes.get(id(arg), arg) for arg in args))


def verb_of(node: fx.Node) -> str:
    """Aten's name for it, whether it is a function, a method or an operator, in place or not."""
    if not node.op.startswith("call_"):
        return ""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].rstrip("_")
    module = getattr(node.target, "__module__", None) or "torch"
    is_torchs = module.startswith(("torch", "_operator")) and getattr(node.target, "namespace", "aten") == "aten"
    return _IN_ATEN.get(name, name) if is_torchs else ""


def is_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    asked = node.kwargs.get("inplace") or (name in ("relu", "silu") and node.args[1:] == (True,))
    return bool(asked) or name.endswith("_") or name in ("iadd", "imul", "isub", "itruediv")


def is_pointwise(node: fx.Node) -> bool:
    packet = getattr(aten, verb_of(node), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def other_operand(node: fx.Node, verb: str, known: fx.Node) -> Any:
    """If the node is `known + other`, say, in either order."""
    if verb_of(node) != verb or len(node.args) != 2 or node.kwargs or node.args.count(known) != 1:
        return None
    return node.args[1] if node.args[0] is known else None if verb == "div" else node.args[0]


def is_cast(node: fx.Node) -> bool:
    """Of its first argument, and on the same device."""
    if verb_of(node) not in _CASTS or not (node.args and is_tensor(node) and is_tensor(source := node.args[0])):
        return False
    return bool(value_of(node).device == value_of(source).device)  # type: ignore[arg-type]


def is_identity(node: fx.Node) -> bool:
    """Whether it has the values of its first argument, as `x / 1.0` and dropout in inference do."""
    source: Any = node.args[0] if node.args else None
    if not (is_tensor(node) and is_tensor(source)) or value_of(node).dtype != value_of(source).dtype:
        return False
    verb = verb_of(node)
    if verb in _NEUTRAL:
        return _private.constant_of(other_operand(node, verb, source)) == _NEUTRAL[verb]
    if verb.startswith("dropout"):
        return (node.args[2:3] or [node.kwargs.get("training")])[0] is False
    if verb == "pad":
        return (bound := bound_of(node)) is not None and bound.op is PAD and not any(bound.args[1])
    return verb in ("contiguous", "clone") or is_cast(node)


def users_of(node: fx.Node) -> list[fx.Node]:
    """Those that read its elements. Dynamo also leaves nodes that ask for its sizes."""
    return [user for user in node.users if verb_of(user) not in ("size", "sym_size")]


def trace_back(node: fx.Node, passes: Callable[[fx.Node], bool] = is_identity) -> list[fx.Node]:
    """The node, and each first argument from which it comes through such nodes."""
    return [node, *trace_back(node.args[0], passes)] if passes(node) else [node]  # type: ignore[arg-type]
