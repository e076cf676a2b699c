"""Following the reports in a log, which several processes may print at once."""

from __future__ import annotations

from pytest_cudarepro._logs.labels import RankLabel
from pytest_cudarepro._logs.lines import LogMessage
from pytest_cudarepro._logs.reports import analyser, ras, stacks
from pytest_cudarepro._logs.reports.report import Report

KEYWORDS = (*analyser.KEYWORDS, *ras.KEYWORDS, *stacks.KEYWORDS)
LINES_WITHIN_A_REPORT = 10
"""So many may lie between two of its lines: headings, empty lines, and those of others."""
_MOST_REPORTS = 20_000


class Reports:
    """Each process of the log has at most one open."""

    def __init__(self) -> None:
        self._open: dict[tuple[RankLabel | None, str], tuple[Report, int]] = {}
        self._begun = 0
        self._has_crashed = False
        self._latest_of_ras: ras.RasReport | None = None

    def continues(self, number: int, message: LogMessage) -> bool:
        """Whether the line is a further one of a report."""
        process = message.label, message.pid
        report, latest_line = self._open.get(process, (None, 0))
        if report is None:
            return False
        is_over = "Traceback (most" in message.body or message.body.startswith("Fatal Python error")
        if is_over or number - latest_line > LINES_WITHIN_A_REPORT:
            del self._open[process]
            return False
        if not report.take(message.body, message.whole):
            return False
        self._open[process] = report, number
        return True

    def begun_by(self, number: int, message: LogMessage, line_before: str) -> Report | None:
        body = message.body
        self._has_crashed |= "Fatal Python error" in body
        report: Report | None = (
            stacks.SpiedStacks.begun_by(body, line_before)
            or analyser.Analysis.begun_by(body)
            or ras.RasReport.begun_by(body)
        )
        if report is None and not self._has_crashed:
            report = stacks.FaulthandlerStacks.begun_by(body, message.pid)
        if report is None or self._begun >= _MOST_REPORTS:
            return None
        self._begun += 1
        if isinstance(report, ras.RasReport):
            report.supersede(self._latest_of_ras)
            self._latest_of_ras = report
        report.take(body, message.whole)
        self._open[message.label, message.pid] = report, number
        return report
