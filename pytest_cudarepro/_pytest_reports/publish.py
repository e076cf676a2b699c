"""Handing the reports and warnings of a test that ran in ranks to pytest's own hooks."""

from __future__ import annotations

from collections import Counter

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import Warned
from pytest_cudarepro._pytest_reports import artifacts, merge, subtests
from pytest_cudarepro._pytest_reports.judge import ReportJudge
from pytest_cudarepro._pytest_reports.warning import record_warning, warn

EXAMPLE: pytest.StashKey[dict[str, object] | None] = pytest.StashKey()
"""A sweep's failing example, else the last that passed."""


def reports(item: pytest.Item, result: RunResult, judge: ReportJudge) -> list[pytest.TestReport]:
    """The judged reports of a test, in the order in which pytest would have made them."""
    made: list[pytest.TestReport] = []
    phases: list[Phase] = ["setup", "call", "teardown"]
    for when in phases:
        phase = result.phases.get(when)
        if phase is None and when == "call":
            continue
        report = merge.merge(item, result, when)
        artifacts.note_ranks(item.config, report, [result])
        if phase is None:
            judge.apply(report, None)
        else:
            judge.apply(report, phase.failure)
            if not hasattr(report, "wasxfail"):
                made += subtests.merged(item, phase.step, name_the_ranks=result.ranks > 1)
        made.append(report)
    if result.statistics:
        from pytest_cudarepro._compat.hypothesis_api import STATISTICS_ATTRIBUTE

        setattr(made[-1], STATISTICS_ATTRIBUTE, result.statistics)
    return made


def relay_warnings(item: pytest.Item, result: RunResult) -> None:
    """Give pytest each warning as often as the rank that gave it most often."""
    warnings: Counter[Warned] = Counter()
    for report in [*result.reports, *result.last_reports]:
        if report.warnings:
            warnings |= Counter(report.warnings)
    for warned in warnings.elements():
        record_warning(item, convert.to_warning(warned))
    warn(item, result.warnings)


def log(
    item: pytest.Item,
    made: list[pytest.TestReport],
    judge: ReportJudge | None,
    nextitem: pytest.Item | None,
) -> None:
    """Log the reports, and leave the scopes that this process entered for earlier tests.

    Reports that another host has made need no judge.
    """
    if call := pytest_api.leave_scopes(item, nextitem):
        failed = pytest.TestReport.from_item_and_call(item, call)
        if made[-1].failed:
            merge.add_explanation(made[-1], failed.longreprtext)
        else:
            made[-1].outcome = "failed"
            made[-1].longrepr = failed.longrepr
    reporter = item.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and item.config.getoption("setupshow", False):
        reporter.ensure_newline()  # or the outcome would follow the name of a fixture
    hooks = item.ihook
    for report in made:
        if judge:
            judge.stamp(report)
        hooks.pytest_runtest_logreport(report=report)
