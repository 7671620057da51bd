"""Opening a large results file."""

import tracemalloc

from msgspec.structs import replace

from amdtune.cache import Results
from amdtune.cache.file import ResultsFile, encode
from tests.fakes import ROOT

CALLS = 13_000


def opened(path):
    table = Results(path)
    table.refresh()
    return len(table.entries)


def bytes_to_open(path):
    tracemalloc.start()
    opened(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_opening(tmp_path, versus, figures):
    lines = [line for line in ResultsFile(ROOT / "tests/fixtures/format-1.jsonl").read() if line.trials]
    small, large = tmp_path / "small.jsonl", tmp_path / "large.jsonl"
    for path, calls in [(small, CALLS), (large, 10 * CALLS)]:
        with path.open("wb") as stream:
            for number in range(calls):
                line = lines[number % len(lines)]
                stream.write(encode(replace(line, key=f"{line.key} {number:06}")))
    assert opened(small) == CALLS
    large_seconds, small_seconds = versus(lambda: opened(large), lambda: opened(small), rounds=5)
    small_bytes, large_bytes = bytes_to_open(small), bytes_to_open(large)
    table = "opening a results file"
    figures(table, f"{CALLS} calls", seconds=small_seconds, file_MB=small.stat().st_size / 1e6, MB=small_bytes / 1e6)
    figures(table, "ten times as many, as a ratio", seconds=large_seconds / small_seconds, MB=large_bytes / small_bytes)
