"""The failures in a family, and which of them some process has already got over."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pytest_cudarepro._capture.family import Family
from pytest_cudarepro._diagnosis import echoes
from pytest_cudarepro._diagnosis.diagnose import diagnose
from pytest_cudarepro._diagnosis.echoes import Echo
from pytest_cudarepro._facts.failure import Failure


@dataclass(frozen=True, eq=False)
class Lead:
    """The failure of one circle, or of one process that is in none."""

    failure: Failure
    numbers: Collection[int]


class Leads:
    def __init__(self, family: Family, *, top: Collection[int] = ()) -> None:
        """What the parents of the `top` processes have done about their failures does not count."""
        self._family = family
        self._top = top
        self._handled: dict[Lead, bool] = {}

    def __iter__(self) -> Iterator[Lead]:
        return iter(self._all)

    def is_handled(self, lead: Lead) -> bool:
        """Whether some process has learned of the failure, and has gone on."""
        if lead not in self._handled:
            is_over = not any(map(self._family.is_running, lead.numbers))
            self._handled[lead] = is_over and all(map(self._is_handled, self._failed(lead)))
        return self._handled[lead]

    def is_passed_over(self, lead: Lead) -> bool:
        """Whether a shell has started another process after it, as with `probe || true`."""
        recordings = self._family.recordings
        if any(recordings[number].ended_at is None for number in lead.numbers):
            return False
        number = self._failed(lead)[0]
        for link in (number, *self._family.above(number)):
            own = recordings[link]
            if own.as_child or link in self._top or not own.process.ancestors:
                continue
            if own.is_of_ray:  # Ray starts workers all the time
                return False
            if (own.ended_at or math.inf) < self._last_starts.get(own.process.ancestors[0], 0):
                return True
        return False

    def may_have_given(self, numbers: Collection[int], status: int | None) -> bool:
        """A shell that exits with another code than a helper has not passed that one's on."""
        [number, *others] = numbers
        code = self._family.recordings[number].exit_code
        is_a_helper = not others and self._family.circle_of(number) is None
        return not (is_a_helper and code and status and status > 0 and code != status)

    @cached_property
    def _all(self) -> list[Lead]:
        """All failures, but for those of worlds that were restarted."""
        family, leads = self._family, []
        for circle in family.current_circles:
            if failure := diagnose(circle.situation):
                leads.append(Lead(failure, circle.numbers))
        for number in family.loners:
            state = family.states[number]
            if (state.errors or state.death) and (failure := self._family.failure_of(state)):
                leads.append(Lead(failure, [number]))
        return leads

    def _failed(self, lead: Lead) -> list[int]:
        states = self._family.states
        failed = [
            number for number in lead.numbers if states[number].errors or states[number].death
        ]
        return failed or list(lead.numbers)

    def _is_handled(self, number: int) -> bool:
        family = self._family
        chain = [number, *family.above(number)]
        for child, parent in pairwise(chain):
            # Ray's own processes end well, whatever has become of a worker.
            if child in self._top or family.recordings[child].is_of_ray:
                return False
            if self._has_gone_on(parent, after=child):
                return True
        return False

    def _has_gone_on(self, parent: int, *, after: int) -> bool:
        recording, note = self._family.recordings[parent], self._family.recordings[after].as_child
        if not recording.is_watched:  # as a shell is
            return not self.may_have_given([after], recording.exit_code)
        if note is None or not note.is_reaped:
            return False
        if recording.has_finished or note.status == 0 or recording.last_start > note.at:
            return True
        if any(call.at > note.at for call in recording.calls[-1:]):
            return True
        # A server joins a worker that has died, and only then begins to fail.
        has_seen_it = note.was_seen and (note.is_a_subprocess or recording.is_a_test)
        return has_seen_it and not self._suffers_from_a_child(parent)

    def _suffers_from_a_child(self, number: int) -> bool:
        """Whether it reports a status, or still needs what a child was to put in a queue."""
        state = self._family.states[number]
        failure = self._family.situation_of({number: state}).failures.get(number)
        if failure is None:
            files = [frame.file for thread in state.stacks.threads[:1] for frame in thread[:2]]
            is_reading = any(file.endswith("multiprocessing/connection.py") for file in files)
            return is_reading or self._family.recordings[number].is_a_launcher
        if failure.message.startswith("EOFError"):
            return True
        return echoes.is_a_bare_exit(failure) or echoes.echo_in(failure) is Echo.STATUS

    @cached_property
    def _last_starts(self) -> dict[str, float]:
        """When each parent last started a process that is known."""
        starts: dict[str, float] = {}
        for recording in self._family.recordings.values():
            for parent in recording.process.ancestors[:1]:
                starts[parent] = max(starts.get(parent, 0), recording.process.began)
        return starts
