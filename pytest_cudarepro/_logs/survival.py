"""Whether a job has gone on with its work after an error.

Lines alone do not show that, since one failure can fill thousands. Steps of training, and requests
that a server has answered, do.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util.text import without_colour

_PROGRESS = re.compile(
    r"(?:\b|_)(?:[Ss]tep|[Ii]ter(?:ation)?)[ :='\"\[]{1,9}(?P<step>\d{1,12})[^\r\n]*"
    r"|(?:[Ll]oss[ :='\"]{1,9}\d|\d ?(?:it/s|s/it)\b|POST /\S{1,80} HTTP/1\.1\" [24]00"
    r"|Decode batch)[^\r\n]*"
)
_STEPS_AFTER_AN_ERROR = 200
_STEPS_AFTER_AN_END = 1000
"""No process survives such an error, so these steps are those of a run that has no other mark."""
_STEPS_AFTER_A_REPEAT = 5
"""The job has survived this error before."""
_MOST_CHARACTERS = 16 << 20
"""So much is searched after the latest error. It keeps a log without steps quick to read."""


class Survival:
    """Counts the steps of one run while it has errors, and marks those that it leaves behind."""

    def __init__(self) -> None:
        self.steps = 0
        self._due: dict[Event, int] = {}
        """For each recent error, the count at which the job has survived it."""
        self._next_due = 0
        self._last_step = ""
        self._characters_left = 0

    @property
    def is_counting(self) -> bool:
        return bool(self._due) and self._characters_left > 0

    def watch(self, event: Event, *, is_a_repeat: bool) -> None:
        needed = _STEPS_AFTER_AN_ERROR
        if event.is_fatal:
            needed = _STEPS_AFTER_AN_END
        elif is_a_repeat:
            needed = _STEPS_AFTER_A_REPEAT
        self._due[event] = self.steps + needed
        self._next_due = min(self._next_due, self._due[event])
        self._characters_left = _MOST_CHARACTERS

    def count_in(self, text: str) -> None:
        self._characters_left -= len(text)
        for step in _PROGRESS.findall(without_colour(text)):
            # A thousand ranks may each print the same step.
            if not step or step != self._last_step:
                self.steps += 1
            self._last_step = step or self._last_step
        if self.steps >= self._next_due:
            self.leave_behind(lambda event: self._due[event] <= self.steps)

    def leave_behind(self, is_survived: Callable[[Event], bool]) -> None:
        for event in list(filter(is_survived, self._due)):
            event.is_survived = True
            del self._due[event]
        self._next_due = min(self._due.values(), default=self.steps)
