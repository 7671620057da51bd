"""The lookup that both modes share. Every recognised call runs this, so each line here has been timed."""

from typing import Any

from amdtune.intercept.frame import Frame
from amdtune.intercept.resolve import fall_back, resolve
from amdtune.ops import Spelling


def route_call(frame: Frame, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call by its route."""
    flat_args, flat_kwargs = _flattened(args, kwargs) if spelling.takes_tensor_lists else (args, kwargs)
    for find in frame.routes.finders.get(spelling, ()):
        if found := find(flat_args, flat_kwargs):
            break
    else:
        return resolve(frame, spelling, func, args, kwargs, (flat_args, flat_kwargs), None)
    route, tensors = found
    if route.is_stale_in is not None and route.is_stale_in(frame):
        return resolve(frame, spelling, func, args, kwargs, (flat_args, flat_kwargs), route)

    frame.counts[route.decision] += 1
    run = route.run
    if run is None:
        return func(*args, **kwargs) if kwargs else func(*args)
    try:
        return run(tensors, args, kwargs)
    except (Exception, SystemExit) as error:
        recover = fall_back(route, error)
    return recover(func, args, kwargs)


def _flattened(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With lists opened. The keywords' names follow as plain values."""
    items = [item for value in (*args, *kwargs.values()) for item in (value if type(value) is list else [value])]
    return (*items, *kwargs), {}
