"""Results, in memory and on disk."""

from amdtune.cache.records import FORMAT, STOCK, Check, Line, Machine, Trial, Verdict, machine_of
from amdtune.cache.table import Entry, Table, cache_folder, default_path, table_at

__all__ = [
    "FORMAT",
    "STOCK",
    "Check",
    "Entry",
    "Line",
    "Machine",
    "Table",
    "Trial",
    "Verdict",
    "cache_folder",
    "default_path",
    "machine_of",
    "table_at",
]
