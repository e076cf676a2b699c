"""The files of one process of a captured job."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._inprocess import names, ring, stack_dumps
from pytest_cudarepro._inprocess.captured.exit_code import ExitCodeFile
from pytest_cudarepro._util.unpatched import faulthandler, os


class Journal:
    """The files in which one process leaves its notes, stacks, calls, ops and exit code.

    It has no files until `open`, and notes that come earlier are dropped. The files then belong to
    this process until it removes them. A fork calls `leave_to_parent`, and makes a new journal.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "unopened"
        self._descriptors: dict[str, int] = {}
        """By the ending of the file."""
        self._notes: ring.Ring | None = None
        self._last_notes: dict[str, bytes] = {}
        self._exit_code: ExitCodeFile | None = None
        self._takes_dumps = False
        self._takes_crashes = False

    @property
    def is_open(self) -> bool:
        return self._notes is not None

    def open(self) -> None:
        self._path = self._folder / f"{names.name_of_process(os.getpid())}{names.NOTES}"
        self._open_stacks()
        self._exit_code = ExitCodeFile(self._path.with_suffix(names.EXIT))
        self._notes = ring.Ring(
            self.create_ring(names.NOTES),
            names.RING_BYTES[names.NOTES],
            lambda: list(self._last_notes.values()),
        )

    def create_ring(self, ending: str) -> int:
        """Make one of the files of `names.RING_BYTES`, and give its descriptor."""
        descriptor = ring.create(self._path.with_suffix(ending), names.RING_BYTES[ending])
        self._descriptors[ending] = descriptor
        return descriptor

    def note(self, record: ring.Record) -> None:
        """The last note of each sort is never overwritten."""
        notes = self._notes
        if notes is not None:
            text = ring.encode(record).encode()
            self._last_notes[record["is"]] = text
            notes.write_json(text, ring.DONE)

    def give_up_calls(self, error: Exception) -> None:
        """The new name tells the reader that later calls are missing."""
        with suppress(OSError):
            self._path.with_suffix(names.CALLS).rename(self._path.with_suffix(names.STOPPED))
        self._warn(error)

    def give_up_ops(self, error: Exception) -> None:
        """The ops so far would be taken for the last ones."""
        with suppress(OSError):
            os.ftruncate(self._descriptors[names.OPS], 0)
        self._warn(error)

    def remove(self) -> None:
        self._notes = None
        names.remove_helper(self._path)

    def leave_to_parent(self) -> None:
        if self._exit_code is not None:
            self._exit_code.leave_to_parent()
        if self._takes_dumps:
            stack_dumps.withdraw(with_crashes=self._takes_crashes)
        self._notes = None
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def _open_stacks(self) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = os.open(self._path.with_suffix(names.STACKS), flags, 0o600)
        self._descriptors[names.STACKS] = descriptor
        if stack_dumps.have_a_destination():  # the job is pytest, and this is one of its ranks
            return
        self._takes_dumps = True
        # There is one destination for crashes, and a job that has chosen it keeps it.
        self._takes_crashes = not faulthandler.is_enabled()
        stack_dumps.send_to(descriptor, with_crashes=self._takes_crashes)

    def _warn(self, error: Exception) -> None:
        names.warn_that_recording_is_off(self._folder, f"{type(error).__name__}: {error}")
