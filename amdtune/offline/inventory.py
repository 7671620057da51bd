"""All that one or more results files hold, for the commands that work on whole files."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from amdtune.cache import FORMAT, Entry, Line, Place
from amdtune.cache.file import BadLine, ResultsFile, encode
from amdtune.ops import OPS, Call, key_of, obstacle_to
from amdtune.ops.spec import DTYPES


class NotOurs(Exception):
    """A file with text in it, and no line of a results file."""


class Inventory:
    def __init__(self) -> None:
        self.entries: dict[Place, Entry] = {}
        self.counts: Counter[Call] = Counter()  # as recorded
        self.records: dict[Call, Line] = {}
        self.verdicts: dict[Place, Line] = {}
        self.unknown: dict[bytes, None] = {}  # lines that a later amdtune wrote

    def read(self, path: Path, complain: Callable[[BadLine], None]) -> "Inventory":
        """Raises OSError or NotOurs. Each line that cannot be used goes to `complain`."""
        file, held_back = ResultsFile(path), []
        for item in file.read():
            if isinstance(item, Line) and item.call and (cause := why_invalid(item.call)):
                item = BadLine(path, file.line_number, cause, encode(item) if item.call.op not in OPS else None)
            if isinstance(item, Line):
                self.add(item)
                continue
            if item.worth_keeping:
                self.unknown[item.worth_keeping] = None
            held_back.append(item)
        if file.is_foreign:
            raise NotOurs(f"{path} is not a results file: no line of it is one that amdtune writes")
        for item in held_back:
            complain(item)
        return self

    def add(self, line: Line) -> None:
        place = line.machine, line.key
        if line.verdict:
            self.verdicts[place] = line
        if line.call and line.trials:
            self.entries[place] = (self.entries.get(place) or Entry(line.call)).updated(line)
        if line.call and line.count:
            self.counts[line.call] += line.count
            self.records.setdefault(line.call, line)

    def calls(self) -> Counter[Call]:
        """Every exact call, with how often it came. One that was tuned and never recorded came at least once."""
        return Counter(dict.fromkeys((entry.call for entry in self.entries.values()), 1) | self.counts)

    def lines(self) -> Iterator[Line]:
        """The same content, without the lines that later ones have superseded."""
        for call, count in self.counts.items():
            yield Line(FORMAT, self.records[call].key, self.records[call].machine, call, count=count)
        for (machine, key), entry in self.entries.items():
            yield Line(FORMAT, key, machine, entry.call, entry.result, tuple(entry.trials.values()))
        yield from self.verdicts.values()


def why_invalid(call: Call) -> str | None:
    """Why no such call can be rebuilt. A well-formed line may hold any nonsense."""
    if call.op not in OPS:
        return f"the op {call.op!r} is not known to this amdtune"
    if unknown := [spec.dtype for spec in call.tensors if spec.dtype not in DTYPES]:
        return f"the dtype {unknown[0]!r} is not known to this torch"
    try:
        if call.args[0] is not call.tensors[0]:
            return f"the first argument of {call.op} is not a tensor"
        if obstacle := obstacle_to(call):
            return f"the call cannot be tuned: {obstacle}"
        key_of(call)
        if min(OPS[call.op].result_shape(*call.args), default=1) < 1 or OPS[call.op].work(*call.args) < 1:
            return f"the sizes give {call.op} no result"
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return f"these are not arguments of {call.op}"
    return None
