"""Which of the watched processes live, and when each has last made a call or printed."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._capture.recording import content_of, records_in
from pytest_cudarepro._capture.records import Ending, Note
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.unpatched import os, time

_MOST_DEAD_HELPERS, _MOST_DEAD_RANKS = 64, 256
_REMOTE_SILENCE_SECONDS = 30.0
"""A rank that makes no call notes its stack twice a second, unless it holds the GIL."""


class Census:
    """The processes that record in one folder. Each `look` brings it up to date.

    A process is alive from when its notes appear until it is found dead, and is then gone for good.
    It is a rank once it has a file of calls. The census also bounds the folder. It removes the
    files of a helper that has ended well, and those of the oldest dead processes beyond a limit.
    """

    def __init__(self, folder: Path, *, removes_files: bool = True) -> None:
        """Only the census of the folder's owner `removes_files`."""
        self._removes_files = removes_files
        self.gone: dict[str, float] = {}
        """When each process died."""
        self.alive: set[str] = set()
        self.ranks: set[str] = set()
        self.modified: dict[str, int] = {}
        """The time of the last change of each file that shows life, by the file's name."""
        self._folder = folder
        self._dead_helpers: deque[str] = deque()
        self._dead_ranks: deque[str] = deque()

    @property
    def live_ranks(self) -> set[str]:
        return {name for name in self.alive & self.ranks if not self._may_have_died_elsewhere(name)}

    def look(self, *, is_being_ended: bool = False) -> set[str]:
        """Read the folder again, and give the names of the processes that have died since."""
        self._scan_folder()
        dead = {name for name in self.alive if names.has_died(name)}
        self.alive -= dead
        for name in dead:
            with suppress(OSError):  # a helper that has ended well may have removed its files
                self.gone[name] = self._time_of_death(name, is_being_ended)
                if self._removes_files:
                    self._bound_the_folder(name)
        return dead

    def _scan_folder(self) -> None:
        modified = {}
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                name, ending = os.path.splitext(entry.name)
                if name in self.gone:
                    continue
                if ending == names.NOTES:
                    self.alive.add(name)
                if ending in (names.CALLS, names.STOPPED):
                    self.ranks.add(name)
                if ending in (names.CALLS, names.OPS, names.PRINTED):
                    with suppress(FileNotFoundError):
                        modified[entry.name] = entry.stat().st_mtime_ns
        self.modified = modified

    def _path(self, name: str, ending: str) -> Path:
        return self._folder / (name + ending)

    def _time_of_death(self, name: str, is_being_ended: bool) -> float:
        """A crash has written its stacks, which dates it better than our looks do."""
        stacks = self._path(name, names.STACKS).stat()
        if stacks.st_size and not is_being_ended:
            return min(stacks.st_mtime, time.time())
        return time.time()

    def _bound_the_folder(self, name: str) -> None:
        dead, most = self._dead_helpers, _MOST_DEAD_HELPERS
        if any(self._path(name, end).exists() for end in (names.CALLS, names.STOPPED)):
            dead, most = self._dead_ranks, _MOST_DEAD_RANKS
        elif self._has_nothing_to_tell(name):
            self._remove(name)
            return
        dead.append(name)
        if len(dead) > most:
            self._remove(dead.popleft())

    def _has_nothing_to_tell(self, name: str) -> bool:
        """A process that ends with a `SystemExit` does not know its code, and keeps its files."""
        if content_of(self._path(name, names.EXIT)) != bytes([0]):
            return False
        notes, _ = records_in(self._path(name, names.NOTES), Note)
        return not any(isinstance(note, Ending) and note.has_more_to_tell for _, note in notes)

    def _remove(self, name: str) -> None:
        names.remove_files(self._path(name, names.NOTES))
        del self.gone[name]
        self.ranks.discard(name)

    def _may_have_died_elsewhere(self, name: str) -> bool:
        """A process on another node of a Ray cluster has only its files to show that it lives."""
        if names.local_pid(name) is not None:
            return False
        with suppress(OSError):
            times = [self._path(name, end).stat().st_mtime for end in (names.NOTES, names.CALLS)]
            has_exited = self._path(name, names.EXIT).stat().st_size > 0
            return has_exited or time.time() - max(times) > _REMOTE_SILENCE_SECONDS
        return False
