"""The one file in which the sanitizers of a process write. `_findings/records.py` reads it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from pathlib import Path

from pytest_cudarepro._facts.sanitizers import COUNTED
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util.processes import moved_up
from pytest_cudarepro._util.unpatched import BUILTINS, os, threading

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_MOST_KEPT_OF_A_SORT = 32
_MOST_JOINS = 72
_COUNTS_BETWEEN_SAVES = 4096


class Ledger:
    """A ring of fixed size, which a judge outside reads while the process runs.

    Fingerprints are overwritten in time. Who the process is, its last groups, its counts and its
    first findings never are. The file is made by the first record, and a fork makes its own.
    """

    def __init__(self, folder: Path, who: Callable[[], Record], on_close: Callable[[], None]):
        """`on_close` is called if nobody looks after the folder any more."""
        self._folder = folder
        self._who = who
        self._on_close = on_close
        self._descriptor: int | None = None
        self.begin_again()

    def begin_again(self) -> None:
        if self._descriptor is not None and self._still_has_its_file():
            os.close(self._descriptor)
        self._descriptor = None
        self._ring: ring.Ring | None = None
        self._opening = threading.RLock()
        self._counts = dict.fromkeys(COUNTED, 0)  # which is faster than a `Counter`
        self._until_save = 1
        self._latest: dict[str, bytes] = {}
        self._joins: deque[bytes] = deque(maxlen=_MOST_JOINS)
        self._kept: dict[str, list[bytes]] = {}

    def count(self, key: str, number: int = 1) -> None:
        """The keys are those of `COUNTED`. A killed process loses only its last few counts."""
        self._counts[key] += number
        self._until_save -= 1
        if self._until_save <= 0:
            self.save()

    def save(self) -> None:
        self._until_save = _COUNTS_BETWEEN_SAVES
        if not names.is_open(self._folder):
            self._on_close()
        elif (counts := {key: n for key, n in self._counts.items() if n}) or self._ring:
            self._write_latest({"is": "process", **self._who()})
            self._write_latest({"is": "tally", "counts": counts})

    def write(self, record: Record) -> bytes:
        text = ring.encode(record).encode()
        if self._open().write_json(text, ring.DONE) is None:
            raise ValueError(f"a record of {len(text):,} bytes does not fit into the ledger")
        return text

    def keep(self, record: Record, sort: str) -> None:
        """Write a record that is never overwritten, if it is among the first of its sort."""
        self.save()  # so that the judge knows whose it is
        text = self.write(record)
        kept = self._kept.setdefault(sort, [])
        if len(kept) < _MOST_KEPT_OF_A_SORT:
            kept.append(text)

    def join(self, record: Record) -> None:
        self._joins.append(self.write(record))
        self.save()

    def take_its_room(self) -> None:
        """A disk that is too small then shows at once, and the file grows no further."""
        self._open()
        assert self._descriptor is not None
        os.posix_fallocate(self._descriptor, 0, asked.LEDGER_BYTES)

    def _write_latest(self, record: Record) -> None:
        self._latest[record["is"]] = self.write(record)

    def _open(self) -> ring.Ring:
        with self._opening:
            if self._ring is None:
                name = f"{names.name_of_process(os.getpid())}{asked.LEDGER}"
                path = self._folder / names.SANITIZERS / name
                self._descriptor = moved_up(ring.create(path, asked.LEDGER_BYTES, is_sparse=True))
                self._file = os.fstat(self._descriptor)
                self._ring = ring.Ring(self._descriptor, asked.LEDGER_BYTES, self._pinned_records)
        if not self._still_has_its_file():
            raise OSError("the job has closed the ledger's descriptor")
        return self._ring

    def _still_has_its_file(self) -> bool:
        """A daemon closes all descriptors, and its own files may then get their numbers."""
        assert self._descriptor is not None
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._file)
        except OSError:
            return False

    def _pinned_records(self) -> list[bytes]:
        pinned = [*self._latest.values(), *self._joins]
        for records in list(self._kept.values()):
            pinned += records
        return pinned
