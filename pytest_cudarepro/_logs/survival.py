"""Whether a job has gone on with its work after an error.

Lines alone do not show that, since one failure can fill thousands. Steps of training, and requests
that a server has answered, do.
"""

from __future__ import annotations

import re

from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util.text import without_colour

_PROGRESS = re.compile(
    r"(?:\b|_)(?:[Ss]tep|[Ii]ter(?:ation)?)[ :='\"\[]{1,9}\d|[Ll]oss[ :='\"]{1,9}\d"
    r"|\d ?(?:it/s|s/it)\b|POST /\S{1,80} HTTP/1\.1\" [24]00|Decode batch"
    r"|[Tt]raining (?:has )?(?:complete|finished)"
)
_STEP = re.compile(r"(?:[Ss]tep|[Ii]ter(?:ation)?)[ :='\"\[]{1,9}(\d{1,12})")
_PROCESS = re.compile(r"\[rank ?\d+\]|\bpid=\d+|^ *\d+: ")
_OF_A_SUMMARY = "wandb: "
"""It prints its last figures as a process exits."""
_STEPS_AFTER_AN_ERROR = 200
_STEPS_AFTER_A_TRACEBACK = 1000
"""Its process may be dead while others go on for a while. So many are those of another run."""
_STEPS_AFTER_A_STANDSTILL = 10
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
        self._warnings: list[Event] = []
        """Those of a hang, which their process may take back."""
        self._last_step = ""
        self._process = ""
        """A thousand ranks may each print the same step, so only the first to print one counts."""
        self._characters_left = 0

    @property
    def is_counting(self) -> bool:
        return bool(self._due) and self._characters_left > 0

    def watch(self, event: Event, *, is_a_repeat: bool) -> None:
        is_a_warning = "may be stuck" in event.text
        needed = _STEPS_AFTER_AN_ERROR
        if is_a_warning or event.report:
            needed = _STEPS_AFTER_A_STANDSTILL
        elif is_a_repeat and not event.is_fatal:
            needed = _STEPS_AFTER_A_REPEAT
        elif event.is_fatal or event.place:
            needed = _STEPS_AFTER_A_TRACEBACK
        if is_a_warning:
            self._warnings.append(event)
        self._due[event] = self.steps + needed
        self._next_due = min(self._next_due, self._due[event])
        self._characters_left = _MOST_CHARACTERS
        self._process = ""

    def count_in(self, text: str) -> None:
        self._characters_left -= len(text)
        self.steps += sum(map(self._is_a_new_step, without_colour(text).splitlines()))
        if self.steps >= self._next_due:
            self._leave_behind([event for event, due in self._due.items() if due <= self.steps])
            self._next_due = min(self._due.values(), default=self.steps)

    def take_back_warnings(self) -> None:
        self._leave_behind(self._warnings)
        self._warnings = []

    def _is_a_new_step(self, line: str) -> bool:
        if not _PROGRESS.search(line) or _OF_A_SUMMARY in line:
            return False
        if process := _PROCESS.search(line):
            self._process = self._process or process[0]
            if process[0] != self._process:
                return False
        step = _STEP.search(line)
        if step is None:
            return True
        is_new = step[1] != self._last_step
        self._last_step = step[1]
        return is_new

    def _leave_behind(self, events: list[Event]) -> None:
        for event in events:
            event.is_survived = True
            self._due.pop(event, None)
