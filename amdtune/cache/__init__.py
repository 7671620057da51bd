"""Results, in memory and on disk."""

from amdtune.cache.machine import Machine, machine_of
from amdtune.cache.records import (
    FORMAT,
    STOCK,
    Check,
    Line,
    Place,
    Trial,
    Verdict,
    line_at,
    place_of,
)
from amdtune.cache.results import Entry, Results, default_path, results_at

__all__ = [
    "FORMAT",
    "STOCK",
    "Check",
    "Entry",
    "Line",
    "Machine",
    "Place",
    "Results",
    "Trial",
    "Verdict",
    "default_path",
    "line_at",
    "machine_of",
    "place_of",
    "results_at",
]
