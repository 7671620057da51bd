"""What a self-test writes as it goes, so that a crash names its culprit and the next child goes on from there."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

State: TypeAlias = Literal["started", "passed", "failed", "crashed", "unusable", "finished"]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """One family of candidates on one case. With no family, it speaks of the whole backend."""

    state: State
    op: str = ""
    family: str = ""
    dtype: str = ""
    case: str = ""
    right: int = 0  # candidates. A family passes if one is right: the race checks each for itself
    wrong: int = 0
    detail: str = ""


def append(path: Path, record: Record) -> None:
    with path.open("ab") as file:
        file.write(b"\n" + msgspec.json.encode(record))  # the newline comes first, and ends any torn line


def read(path: Path) -> list[Record]:
    records = []
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                records.append(msgspec.json.decode(line, type=Record))
    return records


def is_complete(records: Sequence[Record]) -> bool:
    return any(record.state == "finished" or _sinks_the_backend(record) for record in records)


def _sinks_the_backend(record: Record) -> bool:
    return record.state in ("crashed", "unusable") and not record.family


class Verdict:
    """What a complete journal says."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.losses = [record for record in records if record.state in ("failed", "crashed", "unusable")]
        self.passed = {(record.op, record.family, record.dtype) for record in records if record.state == "passed"}
        self.failure = next((f"its self-test failed: {r.detail}" for r in self.losses if _sinks_the_backend(r)), None)

    @property
    def lost(self) -> str:
        return ", ".join(dict.fromkeys(f"{loss.family} for {loss.op}" for loss in self.losses))

    @property
    def crashes(self) -> str:
        crashed = (loss for loss in self.losses if loss.state == "crashed")
        return "; ".join(f"{loss.family} crashed in its self-test of {loss.op}: {loss.detail}" for loss in crashed)

    def why_barred(self, op: str, family: str, dtype: str) -> str | None:
        for loss in self.losses:
            if (loss.op, loss.family) == (op, family) and (loss.state == "crashed" or loss.dtype == dtype):
                return f"it {loss.state} in its self-test: {loss.detail}"
        return None if (op, family, dtype) in self.passed else f"its self-test did not run it in {dtype}"
