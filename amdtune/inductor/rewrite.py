"""Finding the tunable calls in a graph, and putting sites in the place of those that are worth one."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amdtune import _private
from amdtune._private import aten, emit, value_of
from amdtune.inductor.sites import SERVE, Site, name_of
from amdtune.inductor.worth import ELEMENTWISE, GENERATED, Judge
from amdtune.intercept import switch
from amdtune.intercept.recognise import bind
from amdtune.intercept.stay import Owner
from amdtune.ops import SPELLINGS, Args, Bound, Call, Op, TensorSpec, obstacle_to
from amdtune.ops.attention import ATTENTION
from amdtune.ops.base import switched, switches_of
from amdtune.ops.conv import CONVS
from amdtune.ops.conv_backward import INPUT_GRADIENT, WEIGHT_GRADIENT
from amdtune.ops.spec import describe_arg

# After one of these, a node's example does not tell all about its call.
_MISLEADING = {"as_strided_", "enter_dual_level", "resize_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
_IN_ATEN = {"iadd": "add", "imul": "mul", "isub": "sub", "itruediv": "div", "truediv": "div"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def add_sites(graph: fx.GraphModule, judge: Judge, owner: Owner | None = None) -> int:
    """To a graph of Dynamo's or of aten's operators. Returns how many."""
    if judge.policy.kind is None or switch.is_off():
        return 0
    with _private.outside_the_compiler():
        return _Rewrite(graph, judge, owner).run()


class _Rewrite:
    def __init__(self, graph: fx.GraphModule, judge: Judge, owner: Owner | None) -> None:
        self._graph, self._judge, self._owner = graph, judge, owner
        self._names = _private.names_in(graph)
        self._restored: dict[fx.Node, fx.Node] = {}  # a result in stock's layout, and the site's own
        self._sites = 0

    def run(self) -> int:
        for node in [] if self._names & _MISLEADING else list(self._graph.graph.nodes):
            if node.target is aten.convolution_backward.default:
                self._conv_backward(node)
            elif (func := _function_of(node)) and (site := self._site_for(node, func, node.args, node.kwargs)):
                self._replace(node, site)
        for restored in self._restored:
            if not restored.users:
                self._graph.graph.erase_node(restored)
        self._graph.recompile()
        return self._sites

    def _replace(self, node: fx.Node, by: fx.Node) -> None:
        node.replace_all_uses_with(by)
        self._graph.graph.erase_node(node)
        self._sites += 1

    def _conv_backward(self, node: fx.Node) -> None:
        """Each gradient is an op of its own. What gets no site stays with the node."""
        given: Any = node.args
        grad, x, weight, _, stride, padding, dilation, transposed, _, groups, wanted = given
        wanted = list(wanted)
        for user in [] if transposed else list(node.users):
            if (which := user.args[1]) in (0, 1):
                op = WEIGHT_GRADIENT if which else INPUT_GRADIENT
                if site := self._site_for(user, op.stock, (grad, x, weight, stride, padding, dilation, groups), {}):
                    self._replace(user, site)
                    wanted[1 if which else 0] = False
        if not any(wanted[:2]) and wanted != list(given[-1]):
            for user in list(node.users):  # the bias's
                user.replace_all_uses_with(emit(user, aten.sum.dim_IntList, grad, [0, *range(2, value_of(grad).ndim)]))
                self._graph.graph.erase_node(user)
            self._graph.graph.erase_node(node)
        elif wanted != list(given[-1]):
            node.update_arg(len(given) - 1, wanted)
            node.meta["val"] = tuple(each if kept else None for each, kept in zip(value_of(node), wanted, strict=True))

    def _site_for(self, node: fx.Node, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> fx.Node | None:
        """A node that gives this one's result through a site, if that is possible and worth it."""
        inputs: list[fx.Node] = []
        fx.node.map_arg((tuple(args), kwargs), inputs.append)
        values = [value_of(each) for each in (node, *inputs)]
        if inputs != [each for each in (*args, *kwargs.values()) if isinstance(each, fx.Node)]:
            return None  # there is one inside a list
        if not all(map(_private.is_plain_example, values)) or values[0].requires_grad:
            return None
        if any(value.device != values[0].device for value in values):
            return None
        device, (result, *tensors) = values[0].device, map(_private.with_example_sizes, values)
        site = Site(func, tuple(map(_blanked, args)), {name: _blanked(each) for name, each in kwargs.items()})
        if (bound := self._bind(site, tensors)) is None:
            return None

        op, may_flow = bound.op, self._judge.policy.keep_strides is False
        layout = self._layout_for(bound, tensors[0], result) if may_flow else None
        cast = [_is_cast(bound, tensor, result) for tensor in tensors]
        tensors = [each.to(result.dtype) if is_cast else each for each, is_cast in zip(tensors, cast, strict=True)]
        if layout:
            tensors[0], result = (each.contiguous(memory_format=layout) for each in (tensors[0], result))
        call = _describe(op, bind(SPELLINGS[func], *site.arguments(tensors)).args, device, may_flow)
        if obstacle_to(call) or not self._judge.wants_a_site(call, device, _broken_fusions(node, inputs[0], call)):
            return None

        if layout:
            is_ours = inputs[0] in self._restored and len(inputs[0].users) == 1  # another user may write to it
            turned = self._restored[inputs[0]] if is_ours else None
            inputs[0] = turned or emit(node, aten.clone.default, inputs[0], memory_format=layout)
        for place in (place for place, is_cast in enumerate(cast) if is_cast):
            inputs[place] = emit(node, aten.to.dtype, inputs[place], result.dtype)
        name = name_of(site._replace(order=_order_of(result)), op.name, self._owner)
        served = emit(node, SERVE, inputs, name)
        if layout is None:
            return served
        restored = emit(node, aten.clone.default, served, memory_format=torch.contiguous_format)
        self._restored[restored] = served
        return restored

    def _bind(self, site: Site, tensors: list[Tensor]) -> Bound | None:
        try:
            bound = bind(SPELLINGS[site.func], *site.arguments(tensors))
        except (AttributeError, TypeError, ValueError):
            return None
        is_restricted = bound.op is ATTENTION and "sdpa_kernel" in self._names  # which compiled code does not call
        return None if bound.obstacle or is_restricted or not self._judge.policy.covers(bound.op.name) else bound

    def _layout_for(self, bound: Bound, first: Tensor, result: Tensor) -> torch.memory_format | None:
        """Channels-last for a convolution, and for another op on images in a graph that has one.

        The code around the site sees stock's layout. Inductor folds both changes into the neighbouring kernels.
        """
        layout = _CHANNELS_LAST.get(first.ndim)
        if not (layout and bound.args[0] is first and first.ndim == result.ndim and result.is_contiguous()):
            return None
        has_images = any(name.startswith("conv") for name in self._names)
        flows = bound.op.flows_channels_last(first.contiguous(memory_format=layout), *bound.args[1:])
        return layout if has_images and flows else None


def _function_of(node: fx.Node) -> Any:
    """The spelling that a node calls, if it has just one result."""
    func: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    func = torch.matmul if func is operator.matmul else func
    spelling = SPELLINGS.get(func) if node.op.startswith("call_") else None
    return func if spelling and spelling.inside is None else None


def _blanked(arg: Any) -> Any:
    return ... if isinstance(arg, fx.Node) else tuple(arg) if isinstance(arg, list) else arg


def _is_cast(bound: Bound, tensor: Tensor, result: Tensor) -> bool:
    """By autocast, which shows in Dynamo's graph only as a result of another dtype."""
    if not tensor.is_floating_point() or tensor.dtype == result.dtype:
        return False
    if bound.op.autocast == "lower":  # attention's mask, its fourth, may have another dtype in any case
        return any(isinstance(arg, Tensor) and arg.dtype != result.dtype for arg in bound.args[:3])
    return bound.op.autocast is not None and result.dtype == torch.float32


def _describe(op: Op, args: Args, device: torch.device, may_flow: bool) -> Call:
    switches = switched(switches_of(op, device.type, args[0].dtype))
    return Call(
        op.name, device.type, tuple(map(describe_arg, args)), switches, may_flow and op.flows_channels_last(*args)
    )


def _order_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_contiguous() else tuple(TensorSpec.of(tensor).order)


def _broken_fusions(node: fx.Node, input: fx.Node, call: Call) -> int:
    """How many pointwise neighbours Inductor would have run in one kernel with a part of this call."""
    after = len(node.users) == 1 and _is_pointwise(next(iter(node.users)))
    if call.op in GENERATED:
        return after + (len(input.users) == 1 and _is_pointwise(input))
    return int(after and call.op in (op.name for op in CONVS.values()) and call.args[2] is not None)  # its bias


def _is_pointwise(node: fx.Node) -> bool:
    if not node.op.startswith("call_"):
        return False
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].rstrip("_")
    packet = getattr(aten, _IN_ATEN.get(name, name), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return name in ELEMENTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads)
