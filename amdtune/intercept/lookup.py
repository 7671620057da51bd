"""The lookup that both modes share. Every recognised call runs this, so each line here has been timed."""

from typing import Any

from amdtune.intercept.frame import Frame
from amdtune.intercept.resolve import fall_back, misalignment, resolve
from amdtune.intercept.routes import Route
from amdtune.ops import Spelling
from amdtune.ops.spec import ALIGNMENT

_LOW_BITS = ALIGNMENT - 1


def route_call(frame: Frame, spelling: Spelling, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call by its route. Types and two sizes narrow the routes down, and guards in C++ find the exact one."""
    values = (*args, *kwargs.values()) if kwargs else args
    if spelling.takes_tensor_lists:
        values = tuple([item for value in values for item in (value if type(value) is list else [value])])
    # Types are exact: a subclass's memory may mean anything, and it never gets a pattern.
    pattern_key = (spelling, *map(type, values), *kwargs)
    pattern = frame.routes.patterns.get(pattern_key)
    route: Route | None = None
    if pattern is not None:
        tensors = pattern.tensors_of(values)
        for route in pattern.routes.get(tensors[0].numel() + 3 * tensors[pattern.second].numel(), ()):
            if route.matches(*tensors) and pattern.scalars_of(values) == route.scalars and route.same_state():
                addresses = 0
                for tensor in tensors:
                    addresses |= tensor.data_ptr()
                if (addresses & _LOW_BITS and misalignment(tensors)) == route.misalignment:
                    for read, expected in route.switches:
                        if read() != expected:
                            break
                    else:
                        break
        else:
            route = None
    if route is None or (route.is_stale_in is not None and route.is_stale_in(frame)):
        return resolve(frame, spelling, func, args, kwargs, values, pattern_key, route)

    frame.counts[route.decision] += 1
    run = route.run
    if run is None:
        return func(*args, **kwargs) if kwargs else func(*args)
    try:
        return run(tensors, args, kwargs)
    except (Exception, SystemExit) as error:
        recover = fall_back(route, error)
    return recover(func, args, kwargs)
