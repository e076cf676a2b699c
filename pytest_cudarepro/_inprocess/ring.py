"""A file of fixed size in which each new record overwrites the oldest ones.

A record is a line: a mark, a checksum, its position among all bytes ever written, and JSON. It is
written with `pwrite`, which survives SIGKILL. A mapped file would too, but would turn a full disk
into a SIGBUS in the job.
"""

from __future__ import annotations

import errno
import json
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

OPEN, DONE, RAISED = b">", b".", b"!"
_HEAD = re.compile(rb"([>.!])([0-9a-f]{8}) (\d{1,18}) ")
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class Ring:
    def __init__(
        self, path: Path, size: int, pinned_records: Callable[[], Iterable[object]]
    ) -> None:
        """`pinned_records` are written again twice in each lap, so that they are never lost."""
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.posix_fallocate(self._file, 0, size)
        self._size, self._pinned_records = size, pinned_records
        self._written, self._refresh_at = 0, size // 2
        self._lock = threading.RLock()

    def write(self, record: object, mark: bytes = DONE) -> int | None:
        """Its position, or None if it would take more than a quarter of the ring."""
        return self.write_json(encode(record).encode(), mark)

    def write_json(self, text: bytes, mark: bytes) -> int | None:
        if len(text) > self._size // 4:
            return None
        with self._lock:
            position = self._put(text, mark)
            if self._written >= self._refresh_at:
                self._refresh_at = self._written + self._size // 2
                room = self._size // 4
                for pinned in self._pinned_records():
                    text = encode(pinned).encode()
                    if (room := room - len(text)) > 0:
                        self._put(text, DONE)
        return position

    def mark(self, position: int, mark: bytes) -> None:
        with self._lock:
            if self._written - position <= self._size:
                self._store(mark, position)

    def close(self) -> None:
        os.close(self._file)

    def _put(self, text: bytes, mark: bytes) -> int:
        position = self._written
        if (room := self._size - position % self._size) < len(text) + 32:
            self._store(bytes(room), position)
            position += room
        body = b"%d %s" % (position, text)
        line = b"%s%08x %s\n" % (mark, zlib.crc32(body), body)
        self._written = position + len(line)
        self._store(line, position)
        return position

    def _store(self, data: bytes, position: int) -> None:
        if os.pwrite(self._file, data, position % self._size) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Entry(NamedTuple):
    position: int
    end: int
    mark: bytes
    text: bytes


def read(content: bytes, size: int) -> tuple[list[Entry], bool]:
    """The intact records, oldest first, and whether they are all that the ring should have."""
    entries, broken = [], 0
    for line in filter(None, (each.lstrip(b"\0") for each in content.split(b"\n"))):
        head = _HEAD.match(line)
        if head and zlib.crc32(line[head.start(3) :]) == int(head[2], 16):
            position = int(head[3])
            entries.append(Entry(position, position + len(line) + 1, head[1], line[head.end() :]))
        else:
            broken += 1
    entries.sort()
    has_wrapped = bool(entries) and entries[-1].position >= size
    has_gaps = any(b.position != a.end and b.position % size for a, b in pairwise(entries))
    # The newest record has overwritten the start of an old one, and left its end.
    return entries, len(content) == size and broken <= has_wrapped and not has_gaps
