"""The file of `amdtune selftest --report`: all that we would ask of a card's owner, with no private path."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from amdtune.cli import common, doctor
from amdtune.offline.benchmark import Benchmark
from amdtune.offline.privacy import without_paths
from amdtune.scope.report import TRIAL_HEADERS, printable, table_of, trial_cells

_UNFINISHED = "It did not finish."


def write_report(
    path: Path,
    device: torch.device,
    table: str = _UNFINISHED,
    faults: Sequence[str] = (),
    timed: Benchmark | None = None,
) -> None:
    """It is written before each stage too, as a stage may freeze the machine."""
    failures = [*faults, *(_failures(timed) if timed else ())]
    sections = {
        "Machine": doctor.describe_machine(device),
        "Backends": doctor.describe_backends(device, without_paths),
        "Advice": doctor.describe_advice(device),
        "Self-test": table,
        "Benchmark against stock": _times(timed) if timed else _UNFINISHED,
        "Failures": "\n".join(f"- {printable(without_paths(each))}" for each in failures) or "None was found.",
    }
    with common.using(path, "write"):
        path.write_text("\n".join(f"## {title}\n\n```text\n{text}\n```\n" for title, text in sections.items()), "utf-8")


def _times(benchmark: Benchmark) -> str:
    """The winners, and then each backend's fastest candidate for each call."""
    if not benchmark.races:
        return "No call was raced."
    settings = [race.key.rpartition(")")[2].strip() for race in benchmark.races]
    tables = [table_of([race.row for race in benchmark.races], {"settings": settings})]
    for race in benchmark.races:
        fastest = {trial.backend: trial for trial in reversed(race.row.trials) if trial.time and not trial.reason}
        cells = [trial_cells(trial)[:-1] for trial in race.row.trials if trial in fastest.values()]
        tables.append(f"{printable(race.key)}\n{tabulate(cells, TRIAL_HEADERS[:-1], disable_numparse=True)}")
    return "\n\n".join(tables)


def _failures(benchmark: Benchmark) -> Iterator[str]:
    yield from (f"benchmark {mishap}" for mishap in benchmark.mishaps)
    for race in benchmark.races:
        failed = (trial for trial in race.row.trials if trial.reason and not trial.refused)
        yield from (f"benchmark {race.key}: {trial.backend} {trial.name}: {trial.reason}" for trial in failed)
