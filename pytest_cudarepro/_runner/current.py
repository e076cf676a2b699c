"""What the runner knows about the one test that pytest is at."""

from __future__ import annotations

from dataclasses import replace

import pytest

from pytest_cudarepro._adopt.repeats import AdoptedRepeats
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._items.admission import NO_PLAN, Admitted, NotRunnable
from pytest_cudarepro._pytest_reports import merge
from pytest_cudarepro._pytest_reports.judge import ReportJudge


class CurrentTest:
    """A test between its admission and its last report.

    A judge sees the reports of one run. So each run in ranks begins with `renew_judge`, and only
    the facts from before the first run are carried over.
    """

    def __init__(self, item: pytest.Item, admitted: Admitted, machine: Machine) -> None:
        self.item = item
        self.admitted = admitted
        self.plan = admitted.plan
        self.judge = ReportJudge(item, self.plan, machine)
        self.first_facts = self.judge.facts
        """What was known before the test ran, and so holds for each of its reruns."""
        self.repeats: AdoptedRepeats | None = None
        """Set while an adopted test is being repeated."""
        self._machine = machine

    @property
    def uses_plugin(self) -> bool:
        return self.plan != NO_PLAN

    def renew_judge(self) -> None:
        self.judge = ReportJudge(self.item, self.plan, self._machine)
        self.judge.facts = self.first_facts

    def add_notices(self, notices: list[str]) -> None:
        """Add lines for the summary at the end of the session."""
        if notices:
            facts = self.judge.facts
            self.judge.facts = replace(facts, notices=(*facts.notices, *notices))

    def reports_of_obstacle(self, obstacle: NotRunnable) -> list[pytest.TestReport]:
        """Make the reports of a test that does not run."""
        item, judge = self.item, self.judge
        if shortfall := obstacle.missing_hardware:
            judge.facts = replace(
                judge.facts, missing_hardware=shortfall.needs, found_hardware=shortfall.found
            )
        judge.facts = replace(judge.facts, to_install=obstacle.to_install)
        if obstacle.outcome == "error":
            setup = merge.synthetic(item, "setup", "failed", obstacle.reason)
        else:
            setup = merge.synthetic(item, "setup", "skipped", obstacle.reason)
        # The judge sees a skip even for a test that is to fail, as a repro has then not run.
        judge.apply(setup, None)
        teardown = merge.synthetic(item, "teardown")
        if obstacle.outcome == "failed":
            call = merge.synthetic(item, "call", "failed", obstacle.reason)
            return [merge.synthetic(item, "setup"), call, teardown]
        return [setup, teardown]
