"""Facts about Python objects, and the ways to find those objects again without keeping them alive."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Step(NamedTuple):
    """`read(source, *args)`"""

    source: "Node"
    read: Callable[..., Any]
    args: tuple[Any, ...] = ()


@dataclass(eq=False, slots=True)
class Node:
    """How to find an object again: it is held, weakly referred to, or a step away."""

    name: str  # for the report
    held: Any = None
    reference: Callable[[], Any] | None = None
    step: Step | None = None
    depth: int = 0  # in steps


ROOTS = Node("an argument")  # the list of the function and its arguments


class Fact(NamedTuple):
    step: Step
    expected: Any  # a Node, which the step must lead to, or an immutable value
    name: str
    versioned: bool = False  # it holds for as long as its source, a dict, keeps its version


def same_value(a: Any, b: Any) -> bool:
    """Stricter than `==`: 1 is not 1.0, and 0.0 is not -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))
    return repr(a) == repr(b) if isinstance(a, (float, complex)) else bool(a == b)


def first_broken(facts: Iterable[Fact], roots: list[Any]) -> Fact | None:
    find = functools.partial(find_again, found={ROOTS: roots})
    return next((fact for fact in facts if not holds(fact, find)), None)


def find_again(node: Node, found: dict[Node, Any]) -> Any:
    if node not in found:
        if step := node.step:
            found[node] = step.read(find_again(step.source, found), *step.args)
        else:
            found[node] = node.reference() if node.reference else node.held
    return found[node]


def holds(fact: Fact, find: Callable[[Node], Any]) -> bool:
    (source, read, args), expected = fact.step, fact.expected
    try:
        value = read(find(source), *args)
        return value is find(expected) if type(expected) is Node else same_value(value, expected)
    except Exception:  # the way there is gone
        return False
