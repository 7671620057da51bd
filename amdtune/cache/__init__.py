"""Results, in memory and on disk."""

from amdtune.cache.records import FORMAT, STOCK, Check, Line, Machine, Trial, Verdict, machine_of
from amdtune.cache.results import Entry, Results, default_path, results_at

__all__ = [
    "FORMAT",
    "STOCK",
    "Check",
    "Entry",
    "Line",
    "Machine",
    "Results",
    "Trial",
    "Verdict",
    "default_path",
    "machine_of",
    "results_at",
]
