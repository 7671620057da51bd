"""Saying why a call gets no graph. The reasons that are named here lie in the circumstances, and not in the call."""

from typing import Any

from amdtune.backends.failures import explain, is_out_of_memory
from amdtune.forms.form import Outcome, Refusal

TOO_LARGE = "it would hold too much memory"
TOO_MANY = "the process holds as many graphs as it may"
SHARED_GENERATOR = "random numbers are drawn on the GPU while other threads run"


def why_ruined(error: BaseException) -> str:
    return TOO_LARGE if is_out_of_memory(error) else f"capture failed ({explain(error)})"


def no_replay(result: Any, reason: str | None = None, of: str = "graph") -> Outcome:
    is_circumstantial = reason in (TOO_LARGE, TOO_MANY, SHARED_GENERATOR)
    return Outcome(result, prepared=True, refusal=Refusal(of, reason, is_circumstantial) if reason else None)
