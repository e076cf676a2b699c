"""A file of fixed size in which each new record overwrites the oldest ones.

A record is a line: a mark, a checksum, its position among all bytes ever written, and JSON. It is
written with `pwrite`, which survives SIGKILL. A mapped file would too, but would turn a full disk
into a SIGBUS in the job.
"""

from __future__ import annotations

import errno
import json
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from pytest_cudarepro._util.unpatched import BUILTINS, os, threading

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

Record = dict[str, Any]

# The marks of a record: its op is still running, has returned, or has raised an error.
OPEN, DONE, RAISED = b">", b".", b"!"
_HEAD = re.compile(rb"([>.!])([0-9a-f]{8}) (\d{1,18}) ")
_ROOM_FOR_HEAD = 32
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def create(path: Path, size: int, *, is_sparse: bool = False) -> int:
    """Make the file of a ring, and give its descriptor. Unless sparse, it takes its room now."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    if is_sparse:
        os.ftruncate(descriptor, size)
    else:
        os.posix_fallocate(descriptor, 0, size)
    return descriptor


class Ring:
    """The writing end of a ring, for all threads of one process.

    A position counts all bytes ever written, so the record lies at `position % size`. No record
    wraps round the end of the file, whose rest is filled with zeros instead. The JSON that
    `pinned_records` gives is written again twice in each lap, so that it is never lost.
    """

    def __init__(
        self, file: Path | int, size: int, pinned_records: Callable[[], Iterable[bytes]]
    ) -> None:
        """`file` is a path to create, or the descriptor of a file that has this size."""
        if not isinstance(file, int):
            file = create(file, size)
        self._descriptor = file
        self._size = size
        self._pinned_records = pinned_records
        self._written = 0
        self._refresh_at = size // 2
        self._lock = threading.RLock()  # a signal's handler may write while its thread does

    def write(self, record: object, mark: bytes = DONE) -> int | None:
        """Its position, or None if it would take more than a quarter of the ring."""
        return self.write_json(encode(record).encode(), mark)

    def write_json(self, text: bytes, mark: bytes) -> int | None:
        if len(text) > self._size // 4:
            return None
        with self._lock:
            position = self._put(text, mark)
            if self._written >= self._refresh_at:
                self._refresh_pinned_records()
        return position

    def mark(self, position: int, mark: bytes) -> None:
        """Change the mark of a record, unless it has been overwritten."""
        with self._lock:
            if self._written - position <= self._size:
                self._store(mark, position)

    def close(self) -> None:
        os.close(self._descriptor)

    def _refresh_pinned_records(self) -> None:
        self._refresh_at = self._written + self._size // 2
        room = self._size // 4
        for text in self._pinned_records():
            room -= len(text)
            if room <= 0:
                return
            self._put(text, DONE)

    def _put(self, text: bytes, mark: bytes) -> int:
        position = self._written
        rest_of_lap = self._size - position % self._size
        if rest_of_lap < len(text) + _ROOM_FOR_HEAD:
            self._store(bytes(rest_of_lap), position)
            position += rest_of_lap
        body = b"%d %s" % (position, text)
        line = b"%s%08x %s\n" % (mark, crc32(body), body)
        self._written = position + len(line)
        self._store(line, position)
        return position

    def _store(self, data: bytes, position: int) -> None:
        if os.pwrite(self._descriptor, data, position % self._size) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Entry(NamedTuple):
    position: int
    end: int
    mark: bytes
    text: bytes


def read(content: bytes, size: int) -> tuple[list[Entry], bool]:
    """The intact records, oldest first, and whether they are all that the ring should have."""
    entries = []
    broken_lines = 0
    for padded_line in content.split(b"\n"):
        line = padded_line.lstrip(b"\0")
        if not line:
            continue
        if entry := _entry_of(line):
            entries.append(entry)
        else:
            broken_lines += 1
    entries.sort()

    expected_broken_lines = 0
    if entries and entries[-1].position >= size:
        # The newest record has overwritten the start of an old one, and left its end.
        expected_broken_lines = 1
    is_whole = len(content) == size and broken_lines <= expected_broken_lines
    return entries, is_whole and not _has_gaps(entries, size)


def read_on(descriptor: int, size: int, position: int) -> tuple[list[Entry], int]:
    """The records from this position on, and how many bytes before them were overwritten."""
    entries: list[Entry] = []
    stop = position + size  # a fast writer must not keep its reader here
    while position < stop:
        if news := _entries_at(descriptor, size, position):
            entries += news
            position = news[-1].end
            continue
        lap = _HEAD.match(os.pread(descriptor, _ROOM_FOR_HEAD, 0))
        if lap is None or int(lap[3]) <= position:
            break
        is_filling = os.pread(descriptor, 1, position % size) == b"\0"
        if not (is_filling and int(lap[3]) < position + size):
            news = [
                one
                for one in read(os.pread(descriptor, size, 0), size)[0]
                if one.position >= position
            ]
            return entries + news, news[0].position - position if news else 0
        position = int(lap[3])
    return entries, 0


def _entries_at(descriptor: int, size: int, position: int) -> list[Entry]:
    """Those that follow each other from this position, as far as one read goes."""
    offset = position % size
    head = _HEAD.match(os.pread(descriptor, _ROOM_FOR_HEAD, offset))
    if head is None or int(head[3]) != position:
        return []
    content = os.pread(descriptor, size // 4 + _ROOM_FOR_HEAD, offset)
    entries = []
    start = 0
    while (end := content.find(b"\n", start)) > 0:
        entry = _entry_of(content[start:end])
        if entry is None or entry.position != position + start:
            break
        entries.append(entry)
        start = end + 1
    return entries


def _entry_of(line: bytes) -> Entry | None:
    head = _HEAD.match(line)
    if head is None or crc32(line[head.start(3) :]) != int(head[2], 16):
        return None
    position = int(head[3])
    return Entry(position, position + len(line) + 1, head[1], line[head.end() :])


def _has_gaps(entries: list[Entry], size: int) -> bool:
    for earlier, later in pairwise(entries):
        begins_a_lap = later.position % size == 0
        if later.position != earlier.end and not begins_a_lap:
            return True
    return False
