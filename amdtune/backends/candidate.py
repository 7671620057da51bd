"""A candidate: one way to run an op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from amdtune.backends.failures import explain

Kernel: TypeAlias = Callable[..., Tensor]
Supports: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Candidate:
    backend: str
    name: str  # stable: results files refer to it
    version: str
    # `build(result, *args)` returns the function for calls with exactly these sizes, strides and scalars. It launches
    # nothing and keeps no tensor. A function that does not write the layout of the `result` spec pays for a copy.
    build: Callable[..., Kernel]
    supports: Supports | None = None  # True; or False or a reason
    compiles: bool = False  # `build` is slow, and may run on another thread
    one_of_many: bool = False  # a library's solution: only the fastest few of them are checked, raced and stored
    raced: bool = True  # if not, it can run the call but is offered only to serve a trial stored or borrowed for it
    rough_rtol: float = 0.0  # the error that it has by design, if any. It races only under a tolerance of the user's

    @classmethod
    def of(cls, fn: Kernel, backend: str, name: str, version: str, supports: Supports | None = None) -> "Candidate":
        return cls(backend, name, version, lambda *_: fn, supports)

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.backend, self.name, self.version

    def refusal(self, args: tuple[Any, ...]) -> str | None:
        """Why it cannot take this call. Dispatch, reports and the tests' skips all ask here."""
        try:
            answer = self.supports is None or self.supports(*args)
            if not answer:
                return "it does not support this call"
            return answer if isinstance(answer, str) else None
        except (Exception, SystemExit) as error:
            return f"its support check raised {explain(error)}"
