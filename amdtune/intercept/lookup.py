"""The lookup that both modes share. Every recognised call runs this, so each line here has been timed."""

from typing import Any

import torch
from torch import Tensor

from amdtune.intercept.frame import Frame
from amdtune.intercept.resolve import fall_back, misalignment, resolve
from amdtune.ops import Spelling
from amdtune.ops.spec import ALIGNMENT

_Parameter = torch.nn.Parameter
_LOW_BITS = ALIGNMENT - 1


def route_call(frame: Frame, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call by its route. A cheap fingerprint narrows the routes down, and guards in C++ find the exact one."""
    parts: list[Any] = [spelling, *kwargs]
    values = [*args, *kwargs.values()] if kwargs else [*args]
    tensors = []
    try:
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is _Parameter:  # exactly: a subclass's memory may mean anything
                tensors.append(value)
                parts.append(value.numel())
            elif kind is list:
                parts.append(len(value))
                values += value
            else:
                parts.append(value)
        fingerprint = tuple(parts)
        routes = frame.routes.by_fingerprint.get(fingerprint, ())
    except (TypeError, RuntimeError):  # an unhashable argument, such as a symbolic size
        routes = None
    if routes is None:
        return func(*args, **kwargs)

    for route in routes:
        if route.matches(*tensors) and route.same_state():
            addresses = 0
            for tensor in tensors:
                addresses |= tensor.data_ptr()
            if (addresses & _LOW_BITS and misalignment(tensors)) != route.misalignment:
                continue
            for read, expected in route.switches:
                if read() != expected:
                    break
            else:
                break
    else:
        return resolve(frame, spelling, func, args, kwargs, values, fingerprint, None)

    if route.is_stale_in is not None and route.is_stale_in(frame):
        return resolve(frame, spelling, func, args, kwargs, values, fingerprint, route)
    frame.counts[route.decision] += 1
    run = route.run
    if run is None:
        return func(*args, **kwargs)
    try:
        return run(tensors, args, kwargs)
    except (Exception, SystemExit) as error:
        recover = fall_back(route, error)
    return recover(func, args, kwargs)
