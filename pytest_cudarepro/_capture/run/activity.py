"""What the files of a running job show of it: which processes live, and when a rank last called."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._capture.run.output import Stream
from pytest_cudarepro._inprocess import names

RECENT_LOOKS = 3
_SUSPENDED_SECONDS = 2.0
"""After a longer gap between two looks, Ctrl-Z has probably stopped the job too."""


class Activity:
    """The signs of life of one host's job, which each `look` at its folder brings up to date.

    A process is alive from when its notes appear until it is found dead, and is then gone for good.
    It is a rank once it has a file of calls. The job counts as quiet only from its first rank on,
    and only while the calls of all its ranks are being recorded.
    """

    def __init__(self, folder: Path, streams: Sequence[Stream], first_pid: int) -> None:
        self.gone: dict[str, float] = {}
        """When each process died."""
        self.quiet_before_a_death: float | None = None
        """How quiet the job was when a rank died, if no rank has made a call since."""
        self._folder = folder
        self._streams = streams
        self._first_pid = first_pid
        self._alive: set[str] = set()
        self._ranks: set[str] = set()
        self._modified: dict[str, int] = {}
        """The time of the last change of each rank's files of calls and ops."""
        self._called_at: float | None = None
        self._looked_at = time.monotonic()
        self._recent_quiet = deque([0.0], maxlen=RECENT_LOOKS)

    @property
    def live_ranks(self) -> set[str]:
        return self._alive & self._ranks

    @property
    def quiet(self) -> float:
        """The seconds since the last call or output."""
        if self._called_at is None:
            return 0
        printed_at = [stream.active_at for stream in self._streams]
        active_at = max([self._called_at, *printed_at])
        return max(time.monotonic() - active_at, 0)

    @property
    def quiet_lately(self) -> float:
        """The most at the last few looks. The job answers a signal before we hear of that."""
        return max(self._recent_quiet)

    def look(self) -> bool:
        """Read the folder again, and tell whether a rank has made a call since the last time."""
        now = time.monotonic()
        if self._called_at is not None and now - self._looked_at > _SUSPENDED_SECONDS:
            self._called_at = now
        self._looked_at = now
        self._recent_quiet.append(self.quiet)

        modified = self._scan_folder()
        has_called = modified != self._modified
        if has_called:
            self._modified = modified
            self._called_at = time.monotonic()
            self.quiet_before_a_death = None
        # The calls of a rank whose recording is off are unseen, so it cannot be said to stall.
        if not all(name + names.CALLS in modified for name in self._ranks):
            self._called_at = None
        return has_called

    def note_deaths(self, *, is_being_ended: bool) -> None:
        for name in [name for name in self._alive if names.has_died(name)]:
            self._alive.remove(name)
            with suppress(OSError):  # a helper that has ended well may have removed its files
                if self._was_a_helper_that_ended_well(name):
                    names.remove_helper(self._folder / (name + names.NOTES))
                else:
                    self.gone[name] = self._time_of_death(name, is_being_ended)
            if name in self._ranks and self.quiet_before_a_death is None:
                self.quiet_before_a_death = self.quiet_lately

    def _scan_folder(self) -> dict[str, int]:
        modified = {}
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                name, ending = os.path.splitext(entry.name)
                if ending == names.NOTES and name not in self.gone:
                    self._alive.add(name)
                if ending == names.CALLS:
                    self._ranks.add(name)
                if ending in (names.CALLS, names.OPS) and name in self._ranks:
                    modified[entry.name] = entry.stat().st_mtime_ns
        return modified

    def _was_a_helper_that_ended_well(self, name: str) -> bool:
        """A process that ends with a `SystemExit` does not know its code, and keeps its files."""
        if names.local_pid(name) == self._first_pid:
            return False
        if any((self._folder / (name + end)).exists() for end in (names.CALLS, names.STOPPED)):
            return False
        exit_file = self._folder / (name + names.EXIT)
        return exit_file.exists() and exit_file.read_bytes() == bytes([0])

    def _time_of_death(self, name: str, is_being_ended: bool) -> float:
        """A crash has written its stacks, which dates it better than our looks do."""
        stacks = (self._folder / (name + names.STACKS)).stat()
        if stacks.st_size and not is_being_ended:
            return min(stacks.st_mtime, time.time())
        return time.time()
