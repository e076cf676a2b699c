"""The files of one watched process."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._inprocess import names, ring, stack_dumps
from pytest_cudarepro._inprocess.captured.exit_code import ExitCodeFile
from pytest_cudarepro._util.processes import ignoring_os_errors, moved_up
from pytest_cudarepro._util.unpatched import faulthandler, os, time

_PRINTING_SECONDS = 0.05


class Journal:
    """The files in which one process leaves its notes, stacks, calls, ops and exit code.

    It has no files until `open`, and notes that come earlier are dropped. The files then belong to
    this process until it removes them. A fork calls `leave_to_parent`, and makes a new journal.
    """

    def __init__(self, folder: Path) -> None:
        self.takes_crashes = False
        self._folder = folder
        self._path = folder / "unopened"
        self._descriptors: dict[str, int] = {}
        """By the ending of the file."""
        self._files: dict[str, os.stat_result] = {}
        self._notes: ring.Ring | None = None
        self._pinned: dict[str, bytes] = {}
        self._printed_at = -math.inf
        self._exit_code: ExitCodeFile | None = None
        self._takes_dumps = False

    @property
    def is_open(self) -> bool:
        return self._notes is not None

    def open(self, *, with_stacks: bool, with_crashes: bool) -> None:
        """A test's rank has its stacks and its exit code taken by its parent."""
        self._path = self._folder / f"{names.name_of_process(os.getpid())}{names.NOTES}"
        if with_stacks:
            self._open_stacks(with_crashes)
            self._exit_code = ExitCodeFile(self._path.with_suffix(names.EXIT))
        self._notes = ring.Ring(
            self.create_ring(names.NOTES),
            names.RING_BYTES[names.NOTES],
            lambda: list(self._pinned.values()),
        )

    def create_ring(self, ending: str) -> int:
        """Make one of the files of `names.RING_BYTES`, and give its descriptor."""
        path, size = self._path.with_suffix(ending), names.RING_BYTES[ending]
        # Every process has notes, and most write only a few.
        descriptor = moved_up(ring.create(path, size, is_sparse=ending == names.NOTES))
        self._keep(ending, descriptor)
        return descriptor

    def note(self, record: ring.Record, key: str | None = None) -> None:
        """The last note of each `key`, which by default is its sort, is never overwritten."""
        notes = self._notes
        if notes is not None and self._still_has(names.NOTES):
            text = ring.encode(record).encode()
            self._pinned[key or record["is"]] = text
            notes.write_json(text, ring.DONE)

    def unpin(self, key: str) -> None:
        self._pinned.pop(key, None)

    def note_printing(self) -> None:
        now = time.monotonic()
        if self._notes is not None and now - self._printed_at > _PRINTING_SECONDS:
            self._printed_at = now
            path = self._path.with_suffix(names.PRINTED)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

    def note_exit_code(self, code: int) -> None:
        """For an end in which the C library takes no part."""
        with ignoring_os_errors():
            file = os.open(self._path.with_suffix(names.EXIT), os.O_WRONLY)
            os.write(file, bytes([code]))
            os.close(file)

    def keep_crashes_through(self, replace_handlers: Callable[[], object]) -> None:
        """Let the job install handlers of fatal signals, and then put ours over them."""
        if not self.takes_crashes:
            replace_handlers()
            return
        faulthandler.disable()
        replace_handlers()
        faulthandler.enable(self._descriptors[names.STACKS])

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
        names.remove_files(self._path)

    def leave_to_parent(self) -> None:
        if self._exit_code is not None:
            self._exit_code.leave_to_parent()
        if self._takes_dumps:
            stack_dumps.withdraw(with_crashes=self.takes_crashes)
        self._notes = None
        self._takes_dumps = self.takes_crashes = False
        for ending in filter(self._still_has, self._descriptors):
            os.close(self._descriptors[ending])
        self._descriptors = {}

    def _keep(self, ending: str, descriptor: int) -> None:
        self._descriptors[ending] = descriptor
        self._files[ending] = os.fstat(descriptor)

    def _still_has(self, ending: str) -> bool:
        """A daemon closes all descriptors, and its own files may then get their numbers."""
        with ignoring_os_errors():
            return os.path.samestat(os.fstat(self._descriptors[ending]), self._files[ending])
        return False

    def _open_stacks(self, with_crashes: bool) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = moved_up(os.open(self._path.with_suffix(names.STACKS), flags, 0o600))
        self._keep(names.STACKS, descriptor)
        self._takes_dumps, self.takes_crashes = True, with_crashes
        stack_dumps.send_to(descriptor, with_crashes=with_crashes)

    def _warn(self, error: Exception) -> None:
        names.warn_that_recording_is_off(self._folder, f"{type(error).__name__}: {error}")
