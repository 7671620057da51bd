"""Reading and appending the JSON Lines of a results file."""

import codecs
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import FileLock

from amdtune.cache.records import FORMAT, Line

MAX_LINE_BYTES = 2**20
LOCK_TIMEOUT = 30  # seconds
_OUR_MARK = b'{"format"'  # by which a line that is torn, or of a later format, is known for ours
_TAIL_BYTES = 256


class _Versioned(msgspec.Struct):
    format: int


_decode_line = msgspec.json.Decoder(Line).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode


@dataclass(frozen=True)
class BadLine:
    path: Path
    number: int
    cause: str
    worth_keeping: bytes | None = None  # the line itself, if a later amdtune may read it

    def __str__(self) -> str:
        return f"{self.path}:{self.number}: {self.cause}"


class UnknownFormat(ValueError):
    pass


def encode(line: Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def decode(text: bytes) -> Line:
    """Raises ValueError with the cause."""
    try:
        try:
            line = _decode_line(text)
            version = line.format
        except msgspec.ValidationError:
            if (version := _decode_version(text).format) == FORMAT:
                raise
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if version != FORMAT:
        raise UnknownFormat(f"format {version} is not known to this amdtune, which reads format {FORMAT}")
    return line


class ResultsFile:
    """A results file, read as it grows. Readers take no lock, so a read-only folder will do."""

    def __init__(self, path: Path) -> None:
        self.path, self._name = path, str(path)  # every entry into a scope looks at it, and a Path is slow
        self.rewind()

    def rewind(self) -> None:
        self._stamp: tuple[int, int, int] | None = None
        self._offset = self._lines_read = self.line_number = 0
        self._tail = self.text = b""  # `text` and `line_number` are those of the line last read
        self._has_text = self._has_our_line = False

    @property
    def is_foreign(self) -> bool:
        """Whether what was read is somebody else's file, which must never be written to."""
        return self._has_text and not self._has_our_line

    def _current_stamp(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._name)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        return self._current_stamp() != self._stamp

    def was_rewritten(self) -> bool:
        """Whether a changed file was deleted, replaced or edited, and not just appended to."""
        before, now = self._stamp, self._current_stamp()
        if before is None:
            return False
        if now is None or now[0] != before[0] or now[1] <= before[1]:
            return True
        with self.path.open("rb") as stream:
            stream.seek(self._offset - len(self._tail))
            return stream.read(len(self._tail)) != self._tail

    def read(self) -> Iterator[Line | BadLine]:
        """The lines since the last read. A last line with no end may be half written, and is read again."""
        self._stamp = self._current_stamp()
        with self.path.open("rb") as stream:
            stream.seek(self._offset)
            while raw := stream.readline(MAX_LINE_BYTES + 1):
                self.line_number = self._lines_read + 1
                too_long = len(raw) > MAX_LINE_BYTES
                ending = _skip_to_line_end(stream, raw)
                item = self._parse(raw, too_long)
                if ending.endswith(b"\n") or isinstance(item, Line):
                    self._offset, self._tail = stream.tell(), ending[-_TAIL_BYTES:]
                    self._lines_read += ending.endswith(b"\n")
                if item is not None:
                    yield item

    def _parse(self, raw: bytes, too_long: bool) -> Line | BadLine | None:
        self.text = text = raw.removeprefix(codecs.BOM_UTF8).strip()
        if not text:
            return None
        self._has_text = True
        self._has_our_line |= text.startswith(_OUR_MARK)
        try:
            if too_long:
                raise ValueError(f"the line is longer than {MAX_LINE_BYTES} bytes")
            line = decode(text)
        except ValueError as error:
            return BadLine(
                self.path, self.line_number, str(error), text + b"\n" if isinstance(error, UnknownFormat) else None
            )
        self._has_our_line = True
        return line

    def lock(self, timeout: float = LOCK_TIMEOUT) -> FileLock:
        """Held by whoever writes. The system releases it if the holder dies."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self.path}.lock", timeout=timeout)

    def append(self, lines: Sequence[Line]) -> None:
        """Write whole lines or nothing. The caller holds the lock, and has read the file to its end."""
        data = b"".join(map(encode, lines))
        with self.path.open("a+b", buffering=0) as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - 1))
            if stream.read(1) not in (b"", b"\n"):  # a writer was killed, or an editor left no line end
                data = b"\n" + data
            try:
                if stream.write(data) != len(data):
                    raise OSError("the disk is full")
                if any(line.trials for line in lines):
                    os.fsync(stream.fileno())
            except OSError:
                stream.truncate(size)
                raise
        self._stamp, self._offset, self._tail = self._current_stamp(), size + len(data), data[-_TAIL_BYTES:]
        self._lines_read += data.count(b"\n")
        self._has_text = self._has_our_line = True


def _skip_to_line_end(stream: BinaryIO, piece: bytes) -> bytes:
    """Returns the line's last piece."""
    while not piece.endswith(b"\n") and (more := stream.readline(MAX_LINE_BYTES)):
        piece = more
    return piece
