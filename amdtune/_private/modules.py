"""The kinds of module whose class or `forward` torch itself replaces."""

from torch import fx, nn
from torch.nn.utils import parametrize

__all__ = ["forward_is_generated", "has_class_of_its_own", "is_compiled"]


def is_compiled(kind: type) -> bool:
    """Whether torch.compile made it. By name, as importing Dynamo takes seconds."""
    return any(each.__name__ == "OptimizedModule" and each.__module__.startswith("torch.") for each in kind.__mro__)


def forward_is_generated(kind: type) -> bool:
    return issubclass(kind, fx.GraphModule) or is_compiled(kind)


def has_class_of_its_own(module: nn.Module) -> bool:
    """Torch keeps such a module's code or properties in `type(module)`, and expects its first base to be the model."""
    return type(module).__qualname__.endswith("GraphModuleImpl") or parametrize.is_parametrized(module)
