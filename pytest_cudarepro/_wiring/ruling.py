"""Applying a verdict to a test's reports, and what the closing table and records need to know."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_cudarepro._catalogue import verdicts
from pytest_cudarepro._catalogue.verdicts import Verdict
from pytest_cudarepro._diagnosis.failure import Failure
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._names import PREFIX, REPORT_ATTRIBUTE
from pytest_cudarepro._plan import Plan
from pytest_cudarepro._text import one_line
from pytest_cudarepro._wiring.merged_reports import add_explanation

_PROPERTIES = ("kind", "rank", "verdict", "boundary", "example")


class Ruling:
    """Sees the reports of one run of one test, in order."""

    def __init__(self, item: pytest.Item, plan: Plan, machine: Machine, **facts: Any) -> None:
        self._item = item
        self._bug = plan.bug
        self._fixed = plan.bug is not None and verdicts.is_fixed_here(plan.bug, machine.version)
        self.facts: dict[str, Any] = {
            "url": plan.bug and plan.bug.url,
            "control": plan.control or None,
            **facts,
        }

    def apply(self, report: pytest.TestReport, failure: Failure | None) -> None:
        if failure and self.facts.get("kind") is None:
            self.facts |= {"kind": failure.kind.value, "rank": failure.rank}
        if report.failed:
            self.facts["failed"] = True
        verdict = self._bug and verdicts.judge(
            self._bug, report.when, report.outcome, failure, self._fixed
        )
        if verdict:
            self.facts |= {
                "verdict": verdict.value,
                "reason": self._reason(verdict, report, failure),
            }
            self._show(verdict, report)

    def stamp(self, report: pytest.TestReport) -> None:
        ours = [
            (PREFIX + name, self.facts[name])
            for name in _PROPERTIES
            if self.facts.get(name) is not None
        ]
        names = {PREFIX + name for name in _PROPERTIES}
        for properties in (report.user_properties, self._item.user_properties):
            properties[:] = [each for each in properties if each[0] not in names] + ours
        facts = {name: value for name, value in self.facts.items() if value is not None}
        if report.when == "teardown" and facts:
            setattr(report, REPORT_ATTRIBUTE, facts)

    def _reason(self, verdict: Verdict, report: pytest.TestReport, failure: Failure | None) -> str:
        assert self._bug is not None
        if verdict is Verdict.NOT_RUN:
            skip = (
                report.longrepr[2]
                if isinstance(report.longrepr, tuple)
                else f"xfail: {report.wasxfail}"
            )
            return skip.removeprefix("Skipped: ")
        if verdict is Verdict.FIXED:
            fixed_in = self._bug.fixed_in
            versions = (
                "this tree" if isinstance(fixed_in, bool) else " or ".join(map(" ".join, fixed_in))
            )
            return f"passes; fixed in {versions}"
        if verdict is Verdict.NOT_REPRODUCED:
            return "passes here, though no fix is known"
        seen = failure.headline if failure else one_line(report.longreprtext)
        if verdict is Verdict.DIFFERENT_FAILURE:
            phase = "" if report.when == "call" else f" in {report.when}"
            return f"expected {verdicts.describe_expectation(self._bug)}; got{phase} {seen}"
        return "; ".join(filter(None, [seen, self.facts.get("boundary")]))

    def _show(self, verdict: Verdict, report: pytest.TestReport) -> None:
        text = f"{verdict.value}: {self.facts['reason']}"
        as_xfail = not self._item.config.getoption("runxfail", False)
        if as_xfail and verdict in (Verdict.REPRODUCED, Verdict.NOT_REPRODUCED):
            report.wasxfail = text
            if verdict is Verdict.REPRODUCED:
                report.outcome = "skipped"
        elif report.failed:
            add_explanation(report, f"{text}\n{self.facts['url']}")
