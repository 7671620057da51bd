"""A line on the terminal while the user waits for tuning."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from amdtune.tuning.budget import Budget

_QUIET_SECONDS = 2  # of tuning, before the line appears


@contextlib.contextmanager
def progress(doing: str, steps: int, budget: Budget) -> Iterator[Callable[[], object]]:
    """Yields what to call for each step."""
    if not (steps and budget.is_waited_for and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    title = f"amdtune: tuning for {budget.spent:.0f} s, now {doing[:60]}"
    delay = max(0, _QUIET_SECONDS - budget.spent)
    with tqdm(desc=title, total=steps, leave=False, delay=delay, bar_format="{desc} {n}/{total}") as bar:
        yield lambda: bar.update(bar.n < steps)
