"""Whether a log ends in an exception. A program may also print one that it has handled."""

from __future__ import annotations

import re
from typing import NamedTuple

from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.runs import JobRun
from pytest_cudarepro._logs.tracebacks import Traceback

_LINES_AFTER_A_TRACEBACK = 20
_LINES_AFTER_A_BARE_EXCEPTION = 3
_STEPS_OF_OTHERS = 20
"""Other processes may print these after one has died."""
_A_MESSAGE = re.compile(r"\w(?:Error|Exception): .*[A-Za-z]{2}")
"""As against a figure, such as `MeanAbsoluteError: 0.03`."""


class LatestException(NamedTuple):
    event: Event
    line: int
    """That of its latest repeat."""
    traceback: Traceback | None
    run: JobRun
    steps_before: int

    @classmethod
    def at(
        cls, line: int, event: Event, traceback: Traceback | None, run: JobRun
    ) -> LatestException:
        return cls(event, line, traceback, run, run.survival.steps)

    def ends_a_log_of(self, lines: int, last_run: JobRun) -> bool:
        if self.run is not last_run or self.event.is_survived:
            return False
        steps_after = self.run.survival.steps - self.steps_before
        if self.traceback and self.traceback.begins_at_the_top:
            return steps_after <= _STEPS_OF_OTHERS
        if self.traceback is None and not _A_MESSAGE.search(self.event.text):
            return False
        most_lines = _LINES_AFTER_A_TRACEBACK if self.traceback else _LINES_AFTER_A_BARE_EXCEPTION
        return steps_after == 0 and lines - self.line <= most_lines
