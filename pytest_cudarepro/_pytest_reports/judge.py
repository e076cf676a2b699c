"""Applying a verdict to a test's reports, and what the closing table and records need to know."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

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
from pytest_cudarepro._pytest_reports.facts import ReportFacts, reason_for_skip
from pytest_cudarepro._pytest_reports.location import point_at_blamed_line
from pytest_cudarepro._pytest_reports.merge import add_explanation
from pytest_cudarepro._pytest_reports.warning import warn
from pytest_cudarepro._util.text import one_line

_FACTS_AS_PROPERTIES = (
    "kind",
    "rank",
    "process",
    "verdict",
    "boundary",
    "example",
    "failures",
    "rate",
)
_OUR_PROPERTIES = {PREFIX + name for name in (*_FACTS_AS_PROPERTIES, "adopted")}


class ReportJudge:
    """The judge of one run of one test. It gathers the facts, and gives a repro its verdict.

    Each report goes first through `apply`, in the order of the phases, and then through `stamp`
    before it is logged. The facts describe the test's first failure. A verdict may be replaced by
    a later one, but no later report takes a failure back. A rerun gets a new judge.
    """

    def __init__(self, item: pytest.Item, plan: Plan, machine: Machine) -> None:
        self._item = item
        self._plan = plan
        self._machine = machine
        self._bug = plan.bug
        self._verdict: Verdict | None = None
        self._is_fixed = False
        self._is_too_old = False
        self.facts = ReportFacts(control=plan.control)
        if plan.bug:
            self._is_fixed = verdicts.is_fixed_here(plan.bug, machine.version)
            self._is_too_old = verdicts.is_too_old(plan.bug, machine.version)
            self.facts = replace(self.facts, url=plan.bug.url, rebuilt=plan.bug.rebuilt)

    def apply(self, report: pytest.TestReport, failure: Failure | None) -> None:
        """Note what the report tells, and change a repro's report to show its verdict."""
        if failure and self.facts.kind is None:
            self._note_failure(failure)
        rests_on_libraries = self._bug or self._plan.versions
        if report.when == "call" and rests_on_libraries and not self.facts.libraries:
            self._note_libraries()
        if report.failed:
            # A repro's rate is part of the reason for its verdict.
            if self.facts.rate and not self._bug and not self.facts.failed:
                add_explanation(report, Rate.parse(self.facts.rate).in_words)
            self.facts = replace(self.facts, failed=True)
        if self._bug:
            self._judge(report, failure)
        if failure and report.failed:
            point_at_blamed_line(self._item, report, failure)

    def stamp(self, report: pytest.TestReport) -> None:
        """Put the facts on the report: some as user properties, and all on that of the teardown."""
        facts = self.facts.to_dict()
        ours = [(PREFIX + name, facts[name]) for name in _FACTS_AS_PROPERTIES if name in facts]
        if self.facts.adoption == "adopted":
            ours.append((PREFIX + "adopted", True))
        for properties in (report.user_properties, self._item.user_properties):
            of_others = [pair for pair in properties if pair[0] not in _OUR_PROPERTIES]
            properties[:] = of_others + ours
        if report.when == "teardown" and facts:
            setattr(report, REPORT_ATTRIBUTE, facts)

    def _note_failure(self, failure: Failure) -> None:
        self.facts = self.facts.with_failure(failure)
        if failure.boundary:
            self.facts = replace(self.facts, boundary=describe_boundary(failure.boundary))

    def _note_libraries(self) -> None:
        found = {name: self._machine.version(name) for name in self._plan.libraries}
        installed = {name: version for name, version in found.items() if version}
        if installed:
            self.facts = replace(self.facts, libraries=installed)
        for name in sorted(found.keys() - installed.keys()):
            text = f"fixed_in or introduced_in names {name}, which is not installed, and is ignored"
            warn(self._item, [text])

    def _judge(self, report: pytest.TestReport, failure: Failure | None) -> None:
        assert self._bug is not None
        verdict = verdicts.judge(self._bug, report.when, report.outcome, failure, self._is_fixed)
        if verdict is None:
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

    def _reason(self, verdict: Verdict, report: pytest.TestReport, failure: Failure | None) -> str:
        if verdict is Verdict.NOT_RUN:
            return reason_for_skip(report)
        if verdict is Verdict.FIXED:
            return f"passes; fixed in {self._fix_in_words()}"
        if verdict is Verdict.NOT_REPRODUCED:
            return self._why_not_reproduced()
        if verdict is Verdict.DIFFERENT_FAILURE:
            return self._how_it_differs(report, failure)
        # Only a failure that was diagnosed can be the expected one.
        assert self._bug is not None and failure is not None
        parts = [failure.headline]
        if self.facts.boundary:
            parts.append(self.facts.boundary)
        if self._is_too_old:
            start = self._in_words(self._bug.introduced_in)
            parts.append(f"it is older than introduced_in says ({start})")
        return "; ".join(parts)

    def _why_not_reproduced(self) -> str:
        assert self._bug is not None
        if self._is_too_old:
            start = self._in_words(self._bug.introduced_in)
            return f"passes here, as the bug was introduced only in a later version: {start}"
        fix = self._fix_in_words()
        if self._bug.fixed_in and fix:
            return f"passes here, though the known fix is only in a later version: {fix}"
        if self._bug.rebuilt:
            return "passes here, though the test makes the mistake itself"
        return "passes here, though no fix is known"

    def _how_it_differs(self, report: pytest.TestReport, failure: Failure | None) -> str:
        assert self._bug is not None
        expected = verdicts.describe_expectation(self._bug)
        if failure:
            seen = verdicts.describe_difference(self._bug, failure, report.when)
        else:
            seen = one_line(report.longreprtext)
        if report.when == "call":
            return f"expected {expected}; got {seen}"
        return f"expected {expected}; got in {report.when} {seen}"

    def _fix_in_words(self) -> str:
        assert self._bug is not None
        if isinstance(self._bug.fixed_in, bool):
            return "this tree"
        return self._in_words(self._bug.fixed_in)

    def _in_words(self, releases: Iterable[tuple[str, str]]) -> str:
        """The releases as text, without those of libraries that are not installed.

        Such a library has no part in the verdict, and so none in its reason.
        """
        relevant = []
        for name, version in releases:
            if name in VERSION_KEYS or self._machine.version(name):
                relevant.append(f"{name} {version}")
        return " or ".join(relevant)

    def _show(self, verdict: Verdict, reason: str, report: pytest.TestReport) -> None:
        text = f"{verdict.value}: {reason}"
        uses_xfail = not self._item.config.getoption("runxfail", False)
        if uses_xfail and verdict in verdicts.EXPECTED_FAILURES:
            report.wasxfail = text
            report.outcome = "skipped"
        elif uses_xfail and verdict is Verdict.NOT_REPRODUCED:
            report.wasxfail = text
        elif report.failed:
            add_explanation(report, f"{text}\n{self.facts.url}")
