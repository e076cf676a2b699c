"""One stream of a rank's output: whole on disk, head and tail in memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from pytest_cudarepro._util.text import join_ends, printable

_KEPT_BYTES = 128 * 1024
"""How much of each end of the output stays in memory, for the diagnosis."""
_SHOWN_BYTES = 8 * 1024
"""How much of each end a report shows."""


class Output:
    """What a rank has written to one of its streams during one test.

    `add` takes the bytes as they arrive. All go to a file, which is made when the first come, and
    whole lines also go to `stream`, if that is given. Memory holds only the two ends, so a rank
    that prints without end cannot exhaust it. If the file cannot be written, the excerpt says so,
    and nothing else changes.
    """

    def __init__(self, folder: Path, name: str, stream: Callable[[str], None] | None) -> None:
        self._folder = folder
        self._name = name
        self._stream = stream
        self._file: FileIO | None = None
        self._write_error: str | None = None
        self._head = bytearray()
        self._tail = bytearray()
        """The last of the bytes for which the head had no room."""
        self._unfinished_line = b""
        self.size = 0

    @property
    def _path(self) -> Path:
        return self._folder / self._name

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_KEPT_BYTES]
        self._store(data)
        if self._stream:
            for line in self._finished_lines(data):
                self._stream(_decode(line))

    def restart(self) -> None:
        """Forget what is in memory. The file keeps it."""
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def text(self) -> str:
        """All that is in memory."""
        if self.size > 2 * _KEPT_BYTES:
            return _decode(self._head + b"\n" + self._tail)
        return _decode(self._head + self._tail)

    def excerpt(self) -> str:
        """The start and the end, for a report."""
        cut_bytes = self.size - 2 * _SHOWN_BYTES
        if cut_bytes <= 0:
            return self.text()
        whole = f"the whole is in {self._path}"
        if self._write_error:
            whole = f"{self._path} is incomplete: {self._write_error}"
        in_memory = self._head + self._tail
        return join_ends(
            head=_decode(in_memory[:_SHOWN_BYTES]),
            left_out=f"{cut_bytes:,} bytes cut; {whole}",
            tail=_decode(in_memory[-_SHOWN_BYTES:]),
        )

    def close(self) -> None:
        """Show the last line and close the file. If a reused rank writes more, it opens again."""
        if self._stream and self._unfinished_line:
            self._stream(_decode(self._unfinished_line))
            self._unfinished_line = b""
        if self._file:
            with suppress(OSError):
                self._file.close()
            self._file = None

    def _finished_lines(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes. One that has grown too long counts as complete."""
        lines = (self._unfinished_line + data).split(b"\n")
        if len(lines[-1]) > _SHOWN_BYTES:
            self._unfinished_line = b""
        else:
            self._unfinished_line = lines.pop()
        return lines

    def _store(self, data: bytes) -> None:
        if self._write_error is not None:
            return
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = FileIO(self._path, "a")
            while data:
                written = self._file.write(data)
                data = data[written:]
        except OSError as error:  # a full disk must not change the outcome of a test
            self._write_error = "write failed"
            if error.strerror:
                self._write_error = error.strerror


def tail(path: Path) -> str:
    """The end of a log, or nothing if it cannot be read."""
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(path.stat().st_size - _SHOWN_BYTES, 0))
        return _decode(log.read())
    return ""


def _decode(data: bytes | bytearray) -> str:
    return printable(data.decode(errors="replace"))
