"""Repeating an adopted test. Its set-up is in the parent, so the whole of it runs again."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_cudarepro._adopt.adoption import Adoption
from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution.progress import Progress
from pytest_cudarepro._execution.repeats import Gravity, Repeats, Sample, Turn, sample
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._pytest_reports import publish
from pytest_cudarepro._pytest_reports.facts import has_code_failed
from pytest_cudarepro._pytest_reports.judge import ReportJudge


class Unjudged(NamedTuple):
    report: pytest.TestReport
    failure: Failure | None


class AdoptedRepeats:
    """All the runs of one adopted test that is repeated.

    `run_and_log` takes the test through pytest's protocol again and again, without logging. Each
    report meanwhile comes to `hold_back`, in place of the judge. Once it is known which run was
    the gravest, only that run's reports are judged and logged.
    """

    def __init__(self, item: pytest.Item, bug: Bug | None, adoption: Adoption) -> None:
        self._item = item
        self._bug = bug
        self._adoption = adoption
        self._made: list[Unjudged] = []
        """The reports of the current run."""

    def hold_back(self, report: pytest.TestReport, failure: Failure | None) -> None:
        self._made.append(Unjudged(report, failure))

    def run_and_log(
        self, repeats: Repeats, judge: ReportJudge, progress: Progress, nextitem: pytest.Item | None
    ) -> None:
        item = self._item
        gravest, rate = sample(
            self._run, repeats, lambda text: progress.say(f"{item.nodeid}: {text}")
        )
        if rate:
            judge.facts = replace(judge.facts, rate=str(rate))
        for report, failure in gravest:
            judge.apply(report, failure)
        publish.log(item, [made.report for made in gravest], judge, nextitem)

    def _run(self, turn: Turn) -> Sample[list[Unjudged]]:
        self._made = []
        with self._adoption.taking(turn):
            reports = pytest_api.run_unlogged(self._item)
        # A subtest of the parent has logged its own report, which counts all the same.
        gravity = max(self._gravity(made) for made in self._made)
        has_failed = any(has_code_failed(made.report) for made in self._made)
        was_called = any(report.when == "call" and not report.skipped for report in reports)
        unlogged = {id(report) for report in reports}
        return Sample(
            result=[made for made in self._made if id(made.report) in unlogged],
            gravity=gravity,
            has_run=was_called or has_failed,
            has_failed=has_failed,
            failed_to_start=self._adoption.failed_to_start,
        )

    def _gravity(self, made: Unjudged) -> Gravity:
        report, failure = made
        if not report.failed:
            if has_code_failed(report):  # under an xfail mark
                return Gravity.EXPECTED
            return Gravity.NONE
        if self._bug and failure and report.when == "call" and is_expected(self._bug, failure):
            return Gravity.EXPECTED
        return Gravity.UNEXPECTED
