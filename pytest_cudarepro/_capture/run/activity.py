"""The signs of life of a running job, and whether it has stalled."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from pytest_cudarepro._capture.analysis import QUIET_SECONDS, family_of
from pytest_cudarepro._capture.family import Family
from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.records import Termination
from pytest_cudarepro._capture.run.census import Census
from pytest_cudarepro._capture.run.output import Stream
from pytest_cudarepro._capture.run.printing import Printing
from pytest_cudarepro._capture.states import Printed
from pytest_cudarepro._diagnosis import wait_text
from pytest_cudarepro._diagnosis.diagnose import is_deadlocked
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.unpatched import time

RECENT_LOOKS = 3
_SUSPENDED_SECONDS = 2.0
"""After a longer gap between two looks, Ctrl-Z has probably stopped the job too."""
_PRINTING_SECONDS = 0.3
_READING_SECONDS = 1.0
_SHARE_OF_TIME_FOR_READING = 0.05


class Activity:
    """The signs of life of one host's job, which each `look` brings up to date.

    A rank shows life by a call, an op or its output, and so does what it has started by its own
    output. Other output shows life only while no rank waits in a call. The job counts as quiet only
    from its first rank on, and only while the calls of all its ranks are being recorded.

    Who waits for whom is read from the capture, which takes long, and so only once it can matter.
    """

    def __init__(
        self,
        census: Census,
        streams: Sequence[Stream],
        read: Callable[[], Capture],
        stall: float | None,
    ) -> None:
        """The ranks that `census` already has are of another job."""
        self.quiet_before_a_death: float | None = None
        """How quiet the job was when a rank died, if no rank has made a call since."""
        self.family: Family | None = None
        """The job's processes, as they were last read while a rank was silent."""
        self.is_deadlocked = False
        """Whether some ranks have waited for each other for as long as a stall takes."""
        self._census = census
        self._streams = streams
        self._read = read
        self._stall = stall
        self._of_other_jobs = set(census.alive)
        self._sorted_ranks: set[str] = set()
        self._printing = Printing()
        self._modified: dict[str, tuple[int | None, int | None]] = {}
        self._called_at: dict[str, float] = {}
        self._ranks_active_at: float | None = None
        self._looked_at = self._looked_for_printing_at = time.monotonic()
        self._next_reading = -math.inf
        self._recent_quiet = deque([0.0], maxlen=RECENT_LOOKS)

    @property
    def live_ranks(self) -> set[str]:
        return self._census.live_ranks - self._of_other_jobs

    @property
    def quiet(self) -> float:
        """The seconds since the last sign of life."""
        if self._ranks_active_at is None:
            return 0
        signs = [self._ranks_active_at]
        if not self._does_a_rank_wait:
            signs += [stream.active_at for stream in self._streams]
        return max(time.monotonic() - max(signs), 0)

    @property
    def quiet_lately(self) -> float:
        """The most at the last few looks. The job answers a signal before we hear of that."""
        return max(self._recent_quiet)

    @property
    def longest_silence(self) -> float:
        now = time.monotonic()
        return max((now - self._called_at.get(name, now) for name in self.live_ranks), default=0)

    @property
    def has_been_quiet_for_too_long(self) -> bool:
        return self._stall is not None and self.quiet >= self._stall and bool(self.live_ranks)

    def termination(self, next_output: int) -> Termination:
        """The note of a stall that has just been found."""
        if self.is_deadlocked and not self.has_been_quiet_for_too_long:
            seconds = self._stall or 0
            return Termination(at=time.time(), quiet=seconds, output=next_output, is_a_cycle=True)
        return Termination(at=time.time(), quiet=self.quiet, output=next_output)

    def look(self, *, is_being_ended: bool = False) -> bool:
        """Read the folder again, and tell whether a rank has made a call since the last time."""
        now = time.monotonic()
        was_suspended = now - self._looked_at > _SUSPENDED_SECONDS
        is_blocked = any(stream.is_blocked for stream in self._streams)
        if self._ranks_active_at is not None and (was_suspended or is_blocked):
            self._ranks_active_at = now
            self._called_at = dict.fromkeys(self._called_at, now)
        self._recent_quiet.append(self.quiet)

        dead = self._census.look(is_being_ended=is_being_ended)
        self._set_other_jobs_apart()
        has_called = self._note_calls(now)
        if has_called:
            self._ranks_active_at = now
            self.quiet_before_a_death = None
        if dead & self._census.ranks and self.quiet_before_a_death is None:
            self.quiet_before_a_death = self.quiet_lately
        # The calls of a rank whose recording is off are unseen, so it cannot be said to stall.
        if any(calls is None for calls, _ in self._modified.values()):
            self._ranks_active_at = None
        elif self._ranks_active_at is not None:
            self._note_printing(now)
            self._read_if_it_matters(now)
        self._looked_at = time.monotonic()
        return has_called

    @property
    def _does_a_rank_wait(self) -> bool:
        circles = self.family.circles if self.family else []
        waiting = [number for circle in circles for number in circle.situation.waits]
        recordings = self.family.recordings if self.family else {}
        # The ranks of other hosts that share the folder count too.
        return any(
            recordings[number].name not in self._of_other_jobs and not recordings[number].ended_at
            for number in waiting
        )

    def _set_other_jobs_apart(self) -> None:
        """A server that a test has started before this job may make its ranks only now."""
        new = self._census.ranks - self._of_other_jobs - self._sorted_ranks
        if not (new and self._of_other_jobs):
            return
        self._sorted_ranks |= new
        family = family_of(self._read(), Printed())
        for number, recording in family.recordings.items():
            if not family.is_of_job(number, recording.host.state.first):
                self._of_other_jobs.add(recording.name)

    def _note_calls(self, now: float) -> bool:
        files, modified = self._census.modified, {}
        for name in (self._census.alive & self._census.ranks) - self._of_other_jobs:
            modified[name] = files.get(name + names.CALLS), files.get(name + names.OPS)
        calling = {name for name, times in modified.items() if times != self._modified.get(name)}
        self._modified = modified
        self._called_at = {name: self._called_at.get(name, now) for name in modified}
        self._called_at.update(dict.fromkeys(calling, now))
        return bool(calling)

    def _note_printing(self, now: float) -> None:
        assert self._ranks_active_at is not None
        since = self._looked_for_printing_at
        if now - max(since, self._ranks_active_at) < _PRINTING_SECONDS:
            return
        self._looked_for_printing_at = now
        output = any(stream.active_at > since for stream in self._streams)
        census = self._census
        if self._printing.has_printed(self.live_ranks, census.alive, census.modified, output):
            self._ranks_active_at = now

    def _read_if_it_matters(self, now: float) -> None:
        assert self._ranks_active_at is not None
        stall = self._stall or math.inf
        are_all_quiet = now - self._ranks_active_at >= min(stall, QUIET_SECONDS) / 2
        if not (are_all_quiet or self.longest_silence >= stall):
            self.family, self.is_deadlocked = None, False
            return
        if now < self._next_reading:
            return
        with suppress(OSError, BadInput):
            self.family = family_of(self._read(), Printed())
            silent = self._silent_ranks(self.family, stall)
            circles = self.family.current_circles
            is_stuck = any(is_deadlocked(circle.situation, silent) for circle in circles)
            self.is_deadlocked = is_stuck and self.longest_silence >= stall
        took = time.monotonic() - now
        self._next_reading = now + max(_READING_SECONDS, took / _SHARE_OF_TIME_FOR_READING)

    def _silent_ranks(self, family: Family, seconds: float) -> Collection[int]:
        """Those of other hosts can be dated only by their own clocks."""
        silent = set()
        for number, recording in family.recordings.items():
            if recording.name in self._called_at:
                silence = time.monotonic() - self._called_at[recording.name]
            elif recording.calls and recording.name not in self._of_other_jobs:
                silence = time.time() - recording.calls[-1].at
            else:
                continue
            if silence >= seconds and family.states[number].is_at_work:
                silent.add(number)
        return silent


def describe_long_waits(family: Family, seconds: float) -> list[str]:
    lines = []
    for circle in family.current_circles:
        waits = {}
        for number, wait in circle.situation.waits.items():
            if wait.call and time.time() - wait.call.at >= seconds:
                waits[number] = wait
        lines += wait_text.who_waits_for_whom(waits, family.roster)
    return lines
