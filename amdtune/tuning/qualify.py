"""Cutting a library's hundreds of solutions down to the few that are worth a check and a race."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from amdtune.backends.candidate import Candidate

PLACES = 4  # in the race, for each library
SECONDS = 4.0  # for each library and call


def qualified(candidates: Sequence[Candidate], seconds_of: Callable[[Candidate], float]) -> list[Candidate]:
    """All that are not one of many, and the fastest of each backend's many. `seconds_of` is inf for a failure."""
    entrants = [candidate for candidate in candidates if not candidate.one_of_many]
    fields = defaultdict(list)
    for candidate in candidates:
        if candidate.one_of_many:
            fields[candidate.backend].append(candidate)
    for field in fields.values():
        entrants += field if len(field) <= PLACES else _fastest(field, seconds_of)
    return entrants


def _fastest(field: Sequence[Candidate], seconds_of: Callable[[Candidate], float]) -> list[Candidate]:
    deadline = time.monotonic() + SECONDS
    times: dict[int, float] = {}
    # Neighbours in a library's list are alike. If time runs out, the head and a spread of the rest have been seen.
    spread = sorted(range(PLACES, len(field)), key=lambda place: f"{place:032b}"[::-1])
    for place in [*range(PLACES), *spread]:
        if len(times) >= PLACES and time.monotonic() > deadline:
            break
        if math.isfinite(seconds := seconds_of(field[place])):
            times[place] = seconds
    return [field[place] for place in sorted(times, key=times.__getitem__)[:PLACES]]
