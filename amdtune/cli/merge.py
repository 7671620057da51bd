"""Join results files, and drop the lines that later ones have superseded.

Counts of recorded calls add up. What OUT holds already is kept.
"""

import argparse
import os
import shutil
from pathlib import Path

from amdtune.cache.file import ResultsFile, encode
from amdtune.cli import common
from amdtune.offline.inventory import Inventory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT")


def run(arguments: argparse.Namespace) -> int:
    out: Path = arguments.output.resolve()
    sources = {path.resolve(): path for path in arguments.files}
    others = {resolved: common.read_inventory(path) for resolved, path in sources.items() if resolved != out}
    if out in sources or out.exists():
        with common.using(out):
            Inventory().read(out, lambda _: None)  # before a lock file appears beside a file that is not ours
    with common.using(out, "write"), ResultsFile(out).lock():
        own = common.read_inventory(out) if out.exists() else Inventory()
        merged = _joined([own, *others.values()])
        if out not in sources:  # it may be an earlier merge of the same files
            merged.counts = (merged.counts - own.counts) | own.counts
        lines = [*map(encode, merged.lines()), *merged.unknown]
        _replace(out, b"".join(lines))
    print(f"{len(lines)} lines are in {arguments.output}")
    return 0


def _joined(inventories: list[Inventory]) -> Inventory:
    merged = Inventory()
    for inventory in inventories:
        merged.unknown |= inventory.unknown
        for line in inventory.lines():
            merged.add(line)
    return merged


def _replace(path: Path, content: bytes) -> None:
    """All at once: readers take no lock."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
