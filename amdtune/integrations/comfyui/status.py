"""The report, for someone who has nodes and no code."""

import amdtune
from amdtune.intercept import switch
from amdtune.scope.report import table_of

_ROWS_SHOWN, _WHOLE_CALLS_SHOWN = 15, 12


def calls_left() -> int:
    return amdtune.tune_pending(budget=0)


def report_text() -> str:
    if switch.is_off():
        return "amdtune is switched off by AMDTUNE_DISABLE, or by amdtune.disable()."
    report = amdtune.report()
    if not report.rows:
        return (
            "No tuned model has run yet.\n"
            "Put a Tune node after a loader, or turn on Settings > amdtune > Tune every workflow.\n"
            "ComfyUI runs no model for a prompt that has not changed: try a new seed."
        )
    if left := calls_left():
        state = f"Calls left to tune: {left}. They are tuned while the queue is empty, if there is memory for it."
    else:
        state = "Nothing is left to tune. A winner shows here once a prompt has used it."
    lines = [f"Faster kernels have saved about {report.time_saved:.2f} s since ComfyUI started.", state, ""]
    lines += [*map(str, report.whole_calls[-_WHOLE_CALLS_SHOWN:]), "", table_of(report.rows[:_ROWS_SHOWN])]
    if hidden := report.rows[_ROWS_SHOWN:]:
        lines.append(f"... and {len(hidden)} more")
    return "\n".join(lines)
