"""A library's solutions for one call, as candidates."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from amdtune.backends.blas.problem import Problem
from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.native import declining
from amdtune.backends.own_kernels import specs_of
from amdtune.ops import OPS, Args, TensorSpec, tokens


class Solver(NamedTuple):
    backend: str
    version: str
    problem: Callable[[Args], Problem | str]  # of a call's specs; or why it has none
    solutions: Callable[[Problem], Mapping[str, Any]]  # by name
    solves: Callable[[Problem, Any], bool]  # the library's own word
    kernel: Callable[[Problem, Any, TensorSpec], Kernel]


def candidates_of(solver: Solver, op: str, args: Args) -> Iterator[Candidate]:
    def supports(solution: Any, *args: Any) -> bool | str:
        exact = solver.problem(specs_of(args))
        return exact if isinstance(exact, str) else solver.solves(exact, solution) or "it cannot solve this exact size"

    def build(solution: Any, result: TensorSpec, *args: Any) -> Kernel:
        exact = solver.problem(specs_of(args))
        if isinstance(exact, str) or not solver.solves(exact, solution):  # a library would launch it all the same
            raise ValueError("the solution cannot solve this call")
        return solver.kernel(exact, solution, result)

    problem = _problem_to_list(solver, op, specs_of(args))
    solutions = {} if isinstance(problem, str) else solver.solutions(problem)
    if not solutions:
        reason = problem if isinstance(problem, str) else "the library has no solution for this call"
        yield declining(solver.backend, "solution", solver.version, reason)
    for name, solution in solutions.items():
        identity = solver.backend, f"solution:{name}", solver.version
        yield Candidate(*identity, partial(build, solution), partial(supports, solution), one_of_many=True)


def _problem_to_list(solver: Solver, op: str, specs: Args) -> Problem | str:
    """A library's list is slow to get, and changes with each size. All sizes in a bucket take that of the largest."""
    exact, largest = solver.problem(specs), solver.problem(OPS[op].resize(tokens.bucket, *specs))
    if isinstance(exact, str) or isinstance(largest, str) or largest.pitches != exact.pitches:
        return exact
    return largest
