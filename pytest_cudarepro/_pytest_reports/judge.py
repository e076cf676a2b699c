"""Applying a verdict to a test's reports, and what the closing table and records need to know."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from warnings import WarningMessage

import pytest

from pytest_cudarepro._diagnosis import verdicts
from pytest_cudarepro._diagnosis.rates import Rate
from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._explain.text import describe_boundary
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._plan.markers import VERSION_KEYS
from pytest_cudarepro._plan.names import PREFIX, REPORT_ATTRIBUTE
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._pytest_reports.merge import add_explanation
from pytest_cudarepro._util.text import one_line

_PROPERTIES = ("kind", "rank", "verdict", "boundary", "example", "rate")


class ReportJudge:
    """Sees the reports of one run of one test, in order."""

    def __init__(self, item: pytest.Item, plan: Plan, machine: Machine) -> None:
        self._item = item
        self._bug = plan.bug
        self._verdict: Verdict | None = None
        self._fixed = plan.bug is not None and verdicts.is_fixed_here(plan.bug, machine.version)
        self._is_too_old = plan.bug is not None and verdicts.is_too_old(plan.bug, machine.version)
        self._plan, self._machine = plan, machine
        self._seconds = 0.0
        self.log_folder: Path | None = None
        self.facts = ReportFacts(
            plan.bug.url if plan.bug else None, plan.control, bool(plan.bug and plan.bug.rebuilt)
        )

    def apply(self, report: pytest.TestReport, failure: Failure | None) -> None:
        self._seconds += report.duration
        if failure and self.facts.kind is None:
            boundary = describe_boundary(failure.boundary) if failure.boundary else None
            self.facts = replace(
                self.facts,
                kind=failure.kind.value,
                rank=failure.rank,
                boundary=boundary,
                symptom=failure.symptom,
            )
        if (
            report.when == "call"
            and (self._bug or self._plan.versions)
            and not self.facts.libraries
        ):
            self._note_libraries()
        if report.failed and self.facts.rate and not (self._bug or self.facts.failed):
            add_explanation(report, Rate.parse(self.facts.rate).in_words)
        if report.failed:
            self.facts = replace(self.facts, failed=True)
        verdict = self._bug and verdicts.judge(
            self._bug, report.when, report.outcome, failure, self._fixed
        )
        if not verdict:
            return
        reason = self._reason(verdict, report, failure)
        if self.facts.rate and verdict is not Verdict.NOT_RUN:
            reason = f"{Rate.parse(self.facts.rate).in_words}; {reason}"
        # In the parent's process, each subtest has a report of its own before the test's.
        if verdicts.outweighs(verdict, self._verdict):
            self._verdict = verdict
            self.facts = replace(self.facts, verdict=verdict.value, reason=reason)
        if verdict is self._verdict or report.failed:
            self._show(verdict, reason, report)

    def stamp(self, report: pytest.TestReport) -> None:
        facts = self.facts.to_dict()
        ours = [(PREFIX + name, facts[name]) for name in _PROPERTIES if name in facts]
        if self.facts.adoption == "adopted":
            ours.append((PREFIX + "adopted", True))
        names = {PREFIX + name for name in (*_PROPERTIES, "adopted")}
        for properties in (report.user_properties, self._item.user_properties):
            properties[:] = [each for each in properties if each[0] not in names] + ours
        if report.when == "teardown" and facts:
            folder = str(self.log_folder) if self.log_folder else None
            whole = replace(self.facts, duration=self._seconds, log_folder=folder)
            setattr(report, REPORT_ATTRIBUTE, whole.to_dict())

    def _note_libraries(self) -> None:
        found = {name: self._machine.version(name) for name in self._plan.libraries}
        installed = {name: version for name, version in found.items() if version}
        self.facts = replace(self.facts, libraries=installed or None)
        for name in sorted(found.keys() - installed.keys()):
            text = f"fixed_in or introduced_in names {name}, which is not installed, and is ignored"
            where = str(self._item.path), (self._item.location[1] or 0) + 1
            self._item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": WarningMessage(
                        pytest.PytestWarning(text), pytest.PytestWarning, *where
                    ),
                    "when": "runtest",
                    "nodeid": self._item.nodeid,
                    "location": None,
                }
            )

    def _reason(self, verdict: Verdict, report: pytest.TestReport, failure: Failure | None) -> str:
        assert self._bug is not None
        if verdict is Verdict.NOT_RUN:
            skip = (
                report.longrepr[2]
                if isinstance(report.longrepr, tuple)
                else f"xfail: {report.wasxfail}"
            )
            return skip.removeprefix("Skipped: ")
        fixed_in = self._bug.fixed_in
        fix = "this tree" if isinstance(fixed_in, bool) else self._in_words(fixed_in)
        if verdict is Verdict.FIXED:
            return f"passes; fixed in {fix}"
        start = self._in_words(self._bug.introduced_in)
        if verdict is Verdict.NOT_REPRODUCED and self._is_too_old:
            return f"passes here, as the bug was introduced only in a later version: {start}"
        if verdict is Verdict.NOT_REPRODUCED and fixed_in and fix:
            return f"passes here, though the known fix is only in a later version: {fix}"
        if verdict is Verdict.NOT_REPRODUCED and self._bug.rebuilt:
            return "passes here, though the test makes the mistake itself"
        if verdict is Verdict.NOT_REPRODUCED:
            return "passes here, though no fix is known"
        seen = failure.headline if failure else one_line(report.longreprtext)
        if verdict is Verdict.DIFFERENT_FAILURE:
            phase = "" if report.when == "call" else f" in {report.when}"
            if failure:
                seen = verdicts.describe_difference(self._bug, failure, report.when)
            return f"expected {verdicts.describe_expectation(self._bug)}; got{phase} {seen}"
        early = f"it is older than introduced_in says ({start})" * self._is_too_old
        return "; ".join(filter(None, [seen, self.facts.boundary, early]))

    def _in_words(self, releases: Iterable[tuple[str, str]]) -> str:
        """A library that is not installed has no part in the verdict, and so none in its reason."""
        return " or ".join(
            f"{name} {first}"
            for name, first in releases
            if name in VERSION_KEYS or self._machine.version(name)
        )

    def _show(self, verdict: Verdict, reason: str, report: pytest.TestReport) -> None:
        text = f"{verdict.value}: {reason}"
        as_xfail = not self._item.config.getoption("runxfail", False)
        if as_xfail and verdict in (*verdicts.EXPECTED_FAILURES, Verdict.NOT_REPRODUCED):
            report.wasxfail = text
            if verdict in verdicts.EXPECTED_FAILURES:
                report.outcome = "skipped"
        elif report.failed:
            add_explanation(report, f"{text}\n{self.facts.url}")
