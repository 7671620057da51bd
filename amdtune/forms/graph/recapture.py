"""A graph of compiled code. Such code hides what it reads, so the call is first captured eagerly, as a *draft*.

The draft shows that the call can be captured, and notes the state. While that state holds, compiled code that has been
checked launches the same work, and its recording may take the draft's place.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from amdtune import _private
from amdtune.forms.arguments import Arguments
from amdtune.forms.form import Invocation, Outcome
from amdtune.forms.graph.capture import Capture
from amdtune.forms.graph.gpu import Ruined
from amdtune.forms.graph.reasons import TOO_LARGE, no_replay
from amdtune.forms.graph.replay import Replay

_DOES_NOT_FIT = "its compiled code does not fit the path that it takes under capture"
_OTHER_RESULT = "it returns other objects when it is compiled"


class Code(Protocol):
    stem: str  # of the form's name

    def run(self, call: Invocation, graph: bool) -> Outcome: ...


def warm_up(call: Invocation, draft: Replay, code: Code) -> Outcome:
    """Compile and check the code on the very tensors that it will be captured with."""
    outcome = _on_the_drafts_inputs(call, draft, partial(code.run, graph=True))
    with _private.without_function_modes():
        if not draft.take_outputs(outcome.result):
            return no_replay(outcome.result, _OTHER_RESULT, f"{code.stem}+graph")
        result = draft.result(call.arguments, copy=False)
    draft.erase()
    return outcome._replace(result=result)


def recapture(call: Invocation, draft: Replay, code: Code, capture: Capture) -> Outcome:
    """Unless there is a refusal, the draft can be replayed afterwards."""
    of = f"{code.stem}+graph"
    try:
        outcome = _on_the_drafts_inputs(call, draft, lambda call: capture.run(partial(code.run, call, graph=True)))
    except Ruined as failure:
        return no_replay(code.run(call, graph=False).result, str(failure), of)
    reason = capture.reason or (TOO_LARGE if capture.size > capture.allowance else None)
    reason = reason or (_DOES_NOT_FIT if outcome.prepared else None)
    with _private.without_function_modes(), draft.gpu.lock:
        if not draft.take_outputs(outcome.result):
            return no_replay(outcome.result, _OTHER_RESULT, of)
        draft.recording = capture.recording
        draft.gpu.follow_last_replay()
        return no_replay(draft.result(call.arguments, copy=not reason), reason, of)


def _on_the_drafts_inputs(call: Invocation, draft: Replay, run: Callable[[Invocation], Outcome]) -> Outcome:
    inputs, tensors = draft.inputs, call.arguments.tensors
    with _private.without_function_modes():
        inputs.fill(tensors)
        on_copies = call._replace(arguments=Arguments(*inputs.disguised(call.arguments)))
    try:
        return run(on_copies)
    finally:  # also the work before the call's own exception
        with _private.without_function_modes():
            inputs.write_back(tensors)
