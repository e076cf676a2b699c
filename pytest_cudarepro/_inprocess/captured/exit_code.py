"""Recording the code with which a process really exits.

Python tells no hook of an uncaught `SystemExit`, and has gone by the time the code is final. But
glibc calls each `on_exit` handler with the code and a pointer, which are just the arguments of
`fputc`. The byte stays in the stream's buffer until all other handlers have run. So the file stays
empty after `os._exit`, a signal, or a crash in a destructor.
"""

from __future__ import annotations

from pathlib import Path

from pytest_cudarepro._util.processes import moved_up
from pytest_cudarepro._util.unpatched import ctypes, os


class ExitCodeFile:
    """A file that gets one byte when this process exits. A fork calls `leave_to_parent`."""

    def __init__(self, path: Path) -> None:
        self._libc = ctypes.CDLL(None)
        self._stream = ctypes.c_void_p()
        if not hasattr(self._libc, "on_exit"):  # as with musl
            return
        descriptor = moved_up(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        self._libc.fdopen.restype = ctypes.c_void_p
        self._stream.value = self._libc.fdopen(descriptor, b"w")
        if self._stream:
            self._libc.on_exit(self._libc.fputc, self._stream)

    def leave_to_parent(self) -> None:
        """A handler cannot be taken back, but it writes nothing to a stream that is for reading."""
        if self._stream:
            self._libc.freopen(os.fsencode(os.devnull), b"re", self._stream)
