"""`torch.compile(model, backend="amdtune")`. Torch finds `backend` through the package's entry point."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from amdtune import _private
from amdtune.inductor import rewrite
from amdtune.inductor.sites import serving, stay_of
from amdtune.inductor.worth import Judge
from amdtune.policy import Policy
from amdtune.scope.policy import Settings, parse_policy
from amdtune.scope.scope import Scope


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Settings | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Inductor, with each tunable op going to its winner where that is faster. `options` are policy keywords."""
    settings = _private.inductor_settings(mode)
    scope = _scope_for(parse_policy(options or {}), is_replayed=bool(settings.get("triton.cudagraphs")))
    if scope.policy.keep_strides is False:
        settings["force_layout_optimization"] = True
    add_sites = functools.partial(_add_sites, scope)
    has_sites, trains = add_sites(graph), _private.needs_gradients(graph)
    # A site has no derivative. So calls that need one get their sites once the backward pass has been traced.
    compiled = _private.compile_with_inductor(graph, inputs, settings, add_sites if trains else None)

    def run(*args: Any) -> Any:
        with serving(stay_of(scope)):
            return compiled(*args)

    return run if has_sites or trains else compiled


@functools.cache
def _scope_for(policy: Policy, is_replayed: bool) -> Scope:
    """All the graphs of a model share one budget. Where Inductor replays them, only the device's time counts."""
    if policy.graph or policy.compile:
        raise ValueError("`graph` and `compile` are for decorators: leave them out of torch.compile's `options`")
    return Scope(policy._replace(graph=True) if is_replayed else policy)


def _add_sites(scope: Scope, graph: fx.GraphModule) -> bool:
    with serving(stay_of(scope)) as stay:
        judge = Judge(stay.routes.policy, stay.budget)
        sites = rewrite.add_sites(graph, judge, scope)
        stay.seconds_tuning += judge.seconds
    return sites > 0
