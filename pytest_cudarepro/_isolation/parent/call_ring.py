"""The ring in which a rank logs its calls. The parent owns it, so it outlives the rank."""

from __future__ import annotations

import tempfile
from contextlib import suppress

from pytest_cudarepro._diagnosis import journal
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.unpatched import ctypes, os

_BYTES = names.RING_BYTES[names.CALLS]
_MFD_CLOEXEC = 1
# glibc has `memfd_create` from 2.27 on. A Python that was built against an older one, as conda's
# is, lacks `os.memfd_create` wherever it runs.
_LIBC = ctypes.CDLL(None, use_errno=True)


class CallRing:
    """A file in memory, which takes room only as the rank writes to it."""

    def __init__(self) -> None:
        self.descriptor = _new_file()
        # Under a small `ulimit -f` the file stays short, which reads as a recording that is off.
        with suppress(OSError):
            os.ftruncate(self.descriptor, _BYTES)

    def read(self) -> journal.CallRecords:
        """They are not whole if its recording has turned off, or it is writing one just now."""
        return journal.read_calls(os.pread(self.descriptor, _BYTES, 0))

    def close(self) -> None:
        os.close(self.descriptor)


def _new_file() -> int:
    if not hasattr(_LIBC, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _LIBC.memfd_create(b"cudarepro-calls", _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
