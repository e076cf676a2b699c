"""What happens in a rank during one phase, gathered into its report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import pytest

from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import Observations, Report, Survived
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time


class PhaseLog:
    """The errors, subtests and warnings of the phase that a rank is in.

    The rank's hooks fill it while the phase runs. At the end of the phase, the rank turns it into
    a message with `to_report` and begins a new log. A provisional report reads it before that.
    """

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        """Those that fail or xfail the phase or a subtest."""
        self.last_raised: BaseException | None = None
        self.subtests: list[pytest.TestReport] = []
        self.warnings: list[WarningMessage] = []
        self.observations: Observations | None = None
        self._first_error_at: float | None = None
        self._ranks_gone: tuple[int, ...] = ()
        """The ranks that were dead at the time of the first error."""

    def note(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Keep the error, if any, of a phase or a subtest for which pytest has made a report."""
        if call.excinfo is None:
            return
        self.last_raised = call.excinfo.value
        if report.failed or hasattr(report, "wasxfail"):
            self.errors.append(call.excinfo.value)

    def date_trouble(self, pids: Mapping[int, int]) -> None:
        """Note the time of the phase's first error, and which ranks were dead by then.

        Call this at once: the parent learns of a death too late to tell which came first.
        """
        if self._first_error_at is None:
            self._ranks_gone = tuple(rank for rank, pid in pids.items() if processes.is_gone(pid))
            self._first_error_at = time.monotonic()

    def survive(self, error: BaseException, test_file: Path) -> Survived:
        """Describe an example's error, and forget it, so that the phase can go on."""
        survived = Survived(
            convert.describe([error], test_file), self._time_of_report(), self._ranks_gone
        )
        self._first_error_at, self._ranks_gone = None, ()
        return survived

    def to_report(
        self,
        report: pytest.TestReport,
        serialize: Callable[[pytest.TestReport], dict[str, Any]],
        test_file: Path,
        *,
        xfail: str | None = None,
        spent: bool = False,
    ) -> Report:
        """The message for the parent. `report` is changed to a failure if a subtest has failed."""
        failed_subtests = [subtest for subtest in self.subtests if subtest.failed]
        if failed_subtests and not report.failed:
            report.outcome = "failed"
            report.longrepr = f"{counted(len(failed_subtests), 'subtest')} failed"
            vars(report).pop("wasxfail", None)
        return Report(
            data=serialize(report),
            raised=convert.describe(self.errors, test_file),
            subtests=tuple(map(serialize, self.subtests)),
            xfail=xfail,
            warnings=tuple(map(convert.of_warning, self.warnings)),
            observations=self.observations,
            spent=spent,
            at=self._time_of_report(),
            gone=self._ranks_gone,
        )

    def _time_of_report(self) -> float:
        if self._first_error_at is None:
            return time.monotonic()
        return self._first_error_at
