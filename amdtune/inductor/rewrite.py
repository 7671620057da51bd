"""Finding the tunable calls in a graph, and putting sites in the place of those that are worth one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amdtune import _private
from amdtune._private import aten, emit, value_of
from amdtune.inductor.fusions import Fusion, fusions_in
from amdtune.inductor.layouts import CHANNELS_LAST, Layouts, order_of
from amdtune.inductor.nodes import (
    Examples,
    bound_of,
    function_of,
    is_identity,
    is_in_place,
    is_pointwise,
    is_tensor,
    users_of,
    verb_of,
)
from amdtune.inductor.siblings import Layer, attention_after, join, siblings_in, with_slices
from amdtune.inductor.sites import SERVE, Site, name_of
from amdtune.inductor.worth import ELEMENTWISE, GENERATED, Judge
from amdtune.intercept import switch
from amdtune.intercept.recognise import bind
from amdtune.intercept.stay import Owner
from amdtune.ops import SPELLINGS, Args, Bound, Call, Op, TensorSpec, obstacle_to
from amdtune.ops.attention import ATTENTION
from amdtune.ops.base import switched, switches_of
from amdtune.ops.conv import CONVS, Conv
from amdtune.ops.conv_backward import INPUT_GRADIENT, WEIGHT_GRADIENT
from amdtune.ops.conv_batch_norm import CONV_BATCH_NORM
from amdtune.ops.fused_conv import FUSED_CONV
from amdtune.ops.gemm import LINEAR
from amdtune.ops.norm import LAYER_NORM, RMS_NORM
from amdtune.ops.spec import describe_arg

# After one of these, a node's example does not tell all about its call.
_MISLEADING = {"as_strided_", "enter_dual_level", "resize_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
_WITH_RESIDUAL = FUSED_CONV, CONV_BATCH_NORM  # as their last argument


def add_sites(graph: fx.GraphModule, judge: Judge, owner: Owner | None = None) -> int:
    """To a graph of Dynamo's or of aten's operators. Returns how many."""
    if judge.policy.kind is None or switch.is_off():
        return 0
    with _private.outside_the_compiler():
        return _Rewrite(graph, judge, owner).run()


class _Plan(NamedTuple):
    """A site that could give a node's result."""

    site: Site
    call: Call
    device: torch.device
    inputs: list[fx.Node]
    turned: list[bool]  # which of them it takes in channels-last
    cast: list[bool]  # and which in the result's dtype


class _Rewrite:
    def __init__(self, graph: fx.GraphModule, judge: Judge, owner: Owner | None) -> None:
        self._graph, self._judge, self._owner = graph, judge, owner
        self._names = _private.names_in(graph)
        self._has_images = any(name.startswith("conv") for name in self._names)
        self._layouts = Layouts()
        self._replaced: dict[fx.Node, fx.Node | None] = {}
        self._sites = 0

    def run(self) -> int:
        if self._names & _MISLEADING:
            return 0
        for siblings in reversed(list(siblings_in(self._graph.graph))):  # a join replaces what later ones read
            self._join(siblings)
        fusions = list(fusions_in(self._graph.graph))
        self._judge.tune_largest_first(
            [(plans[0].call, plans[0].device) for plans in map(self._plans, fusions) if plans]
        )
        for fusion in fusions:
            self._fuse(fusion)
        for node in list(self._graph.graph.nodes):
            if node.target is aten.convolution_backward.default:
                self._conv_backward(node)
            elif (func := function_of(node)) and (site := self._site_for(node, func, node.args, node.kwargs)):
                self._replace(node, site)
        if self._sites:
            for node in list(self._graph.graph.nodes):
                self._keep_the_flow(node)
        self._layouts.link()
        self._graph.recompile()
        return self._sites

    def _keep_the_flow(self, node: fx.Node) -> None:
        """Through a 2D convolution that stays with Inductor, which runs it in channels-last in any case."""
        is_conv = (bound := bound_of(node)) and bound.op is CONVS[2]
        if is_conv and (plan := self._plan(node, function_of(node), node.args, node.kwargs)) and plan.turned[0]:
            self._layouts.flow_through(node, plan.inputs[0])

    def _join(self, siblings: list[Layer]) -> None:
        plans = [self._plan(each.node, LINEAR.stock, each[1:], {}) for each in siblings]
        calls, device = [plan.call for plan in plans if plan], value_of(siblings[0].x).device
        readers = [
            (plan.call, with_slices(plan.call, node, siblings))
            for node in attention_after(siblings)
            if (plan := self._plan(node, function_of(node), node.args, node.kwargs))
        ]
        if len(calls) == len(siblings) and self._judge.wants_one_product(calls, readers, device):
            join(siblings)

    def _plans(self, fusion: Fusion) -> tuple[_Plan, _Plan] | None:
        """For the fused op, and for its convolution or norm alone."""
        op, args, anchor, nodes, _ = fusion
        apart = self._plan(anchor, function_of(anchor), anchor.args, anchor.kwargs)
        if not (apart and (fused := self._plan(nodes[-1], op.stock, args, {}, like=anchor))):
            return None
        skips_stock = self._judge.policy.skips_stock  # the fused op's race would run the other's stock
        return None if skips_stock(apart.call.op) and not skips_stock(op.name) else (fused, apart)

    def _fuse(self, fusion: Fusion) -> None:
        _, args, _, nodes, spared = fusion
        args = tuple(self._replaced.get(arg, arg) if isinstance(arg, fx.Node) else arg for arg in args)
        if any(node in self._replaced for node in nodes) or not (plans := self._plans(fusion._replace(args=args))):
            return
        plan, apart = plans
        traffic = sum(_private.with_example_sizes(value_of(node)).nbytes for node in spared)
        if fusion.op in _WITH_RESIDUAL and isinstance(residual := plan.call.args[-1], TensorSpec):
            traffic += residual.nbytes // 2  # apart, it would be read too
        broken = _broken_fusions(nodes[-1], args[0], plan.call)
        if not self._judge.wants_a_fusion(plan.call, apart.call, plan.device, broken, traffic):
            return
        site = self._emit(nodes[-1], plan, sum(map(is_in_place, nodes)))
        self._replace(nodes[-1], site)
        for node in reversed(nodes[:-1]):
            if not node.users:  # else it is asked for a size, and Inductor drops it
                self._graph.graph.erase_node(node)
        self._replaced |= dict.fromkeys(nodes) | {nodes[-1]: site}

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
        plan = self._plan(node, func, args, kwargs)
        if plan and self._judge.wants_a_site(plan.call, plan.device, _broken_fusions(node, plan.inputs[0], plan.call)):
            return self._emit(node, plan)
        return None

    def _plan(
        self, node: fx.Node, func: Any, args: Sequence[Any], kwargs: dict[str, Any], like: fx.Node | None = None
    ) -> _Plan | None:
        """Stock gives the call's result the layout of `like`, by default the node's."""
        if not (is_tensor(node) and (examples := Examples.of(func, args, kwargs))) or value_of(node).requires_grad:
            return None
        (site, inputs, tensors), device = examples, value_of(node).device
        if any(value_of(each).device != device for each in inputs) or (bound := self._bind(site, tensors)) is None:
            return None

        op, may_flow = bound.op, self._judge.policy.keep_strides is False
        result = _private.with_example_sizes(value_of(like or node)).to(value_of(node).dtype)
        layout = self._layout_for(bound, tensors[0], result) if may_flow else None
        if may_flow and self._has_images and op in (LAYER_NORM, RMS_NORM) and not tensors[0].is_contiguous():
            return None  # its tokens are an image's pixels, and in channels-last Inductor has them as rows
        is_given = isinstance(op, Conv) and inputs[0].op == "placeholder" and len(users_of(inputs[0])) == 1
        images = [] if is_given else [tensors[0]]  # no kernel could turn that one on the way
        images += [bound.args[-1]] if op in _WITH_RESIDUAL else []
        turned = [bool(layout) and any(t is image for image in images) and t.ndim == result.ndim for t in tensors]
        cast = [_is_cast(bound, tensor, result) for tensor in tensors]
        tensors = [each.to(result.dtype) if is_cast else each for each, is_cast in zip(tensors, cast, strict=True)]
        if layout:
            result = result.contiguous(memory_format=layout)
            tensors = [
                t.contiguous(memory_format=layout) if turn else t for t, turn in zip(tensors, turned, strict=True)
            ]
        call = _describe(op, bind(SPELLINGS[func], *site.arguments(tensors)).args, device, may_flow)
        plan = _Plan(site._replace(order=order_of(result)), call, device, inputs, turned, cast)
        return None if obstacle_to(call) else plan

    def _emit(self, node: fx.Node, plan: _Plan, own_writes: int = 0) -> fx.Node:
        """`own_writes` counts the in-place ops among those that the site replaces."""
        inputs = []
        for each, is_turned, is_cast in zip(plan.inputs, plan.turned, plan.cast, strict=True):
            each = self._layouts.turned(node, each) if is_turned else each
            inputs.append(emit(node, aten.to.dtype, each, value_of(node).dtype) if is_cast else each)
        served = emit(node, SERVE, inputs, name_of(plan.site, plan.call.op, self._owner))
        return self._layouts.restored(node, served, _private.writes_to(value_of(node)) > own_writes)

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
        layout = CHANNELS_LAST.get(first.ndim)
        if not (layout and bound.args[0] is first and first.ndim == result.ndim and TensorSpec.of(result).is_dense):
            return None
        flows = bound.op.flows_channels_last(first.contiguous(memory_format=layout), *bound.args[1:])
        return layout if self._has_images and flows else None


def _is_cast(bound: Bound, tensor: Tensor, result: Tensor) -> bool:
    """By autocast, which shows in Dynamo's graph only as a result of another dtype."""
    if not tensor.is_floating_point() or tensor.dtype == result.dtype:
        return False
    if bound.op is CONV_BATCH_NORM:
        return any(tensor is arg for arg in bound.args[:3])
    if bound.op.autocast == "lower":  # attention's mask, its fourth, may have another dtype in any case
        return any(isinstance(arg, Tensor) and arg.dtype != result.dtype for arg in bound.args[:3])
    return bound.op.autocast is not None and result.dtype == torch.float32


def _describe(op: Op, args: Args, device: torch.device, may_flow: bool) -> Call:
    switches = switched(switches_of(op, device.type, args[0].dtype))
    return Call(
        op.name, device.type, tuple(map(describe_arg, args)), switches, may_flow and op.flows_channels_last(*args)
    )


def _broken_fusions(node: fx.Node, input: fx.Node, call: Call) -> int:
    """How many pointwise neighbours Inductor would have run in one kernel with a part of this call."""
    after = len(node.users) == 1 and _is_pointwise(next(iter(node.users)))
    if call.op in GENERATED:
        return after + (len(input.users) == 1 and _is_pointwise(input))
    return int(after and call.op in (op.name for op in CONVS.values()) and call.args[2] is not None)  # its bias


def _is_pointwise(node: fx.Node) -> bool:
    return not is_identity(node) and (verb_of(node) in ELEMENTWISE or is_pointwise(node))
