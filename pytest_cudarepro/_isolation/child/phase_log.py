"""What happens in a rank during one phase, gathered into its report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import pytest

from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import Observations, Report
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time


class PhaseLog:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        """Those that fail or xfail the phase or a subtest."""
        self.last_raised: BaseException | None = None
        self.subtests: list[pytest.TestReport] = []
        self.warnings: list[WarningMessage] = []
        self.observations: Observations | None = None
        self._first_trouble: tuple[float, tuple[int, ...]] | None = None

    def note(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        if call.excinfo:
            self.last_raised = call.excinfo.value
            if report.failed or hasattr(report, "wasxfail"):
                self.errors.append(call.excinfo.value)

    def date_trouble(self, pids: Mapping[int, int]) -> None:
        """Call this at once: the parent learns of a death too late to tell which came first."""
        if self._first_trouble is None:
            gone = tuple(rank for rank, pid in pids.items() if processes.is_gone(pid))
            self._first_trouble = time.monotonic(), gone

    def to_report(
        self,
        report: pytest.TestReport,
        serialize: Callable[[pytest.TestReport], dict[str, Any]],
        test_file: Path,
        *,
        xfail: str | None = None,
        spent: bool = False,
    ) -> Report:
        failed_subtests = sum(subtest.failed for subtest in self.subtests)
        if failed_subtests and not report.failed:
            report.outcome = "failed"
            report.longrepr = f"{counted(failed_subtests, 'subtest')} failed"
            vars(report).pop("wasxfail", None)
        return Report(
            serialize(report),
            convert.describe(self.errors, test_file),
            tuple(map(serialize, self.subtests)),
            xfail,
            tuple(map(convert.of_warning, self.warnings)),
            self.observations,
            spent,
            *(self._first_trouble or (time.monotonic(), ())),
        )
