"""One pytest report for each phase, from the reports of all ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Literal

import pytest

from pytest_cudarepro._diagnosis.failure import Failure
from pytest_cudarepro._isolation import plain_data
from pytest_cudarepro._pytest_api import Phase
from pytest_cudarepro._text import name_ranks
from pytest_cudarepro._wiring.attempt import PhaseResult, Result


def synthetic(
    item: pytest.Item,
    when: Phase,
    outcome: Literal["passed", "failed", "skipped"] = "passed",
    text: str = "",
) -> pytest.TestReport:
    longrepr: str | tuple[str, int, str] | None = text or None
    if outcome == "skipped":
        path, line = item.reportinfo()[:2]
        longrepr = (os.fspath(path), (line or 0) + 1, f"Skipped: {text}")
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, when)


def add_explanation(report: pytest.TestReport, text: str, headline: str | None = None) -> None:
    """Show `text` under the traceback, and `headline` in the short summary."""
    longrepr: Any = report.longrepr
    if hasattr(longrepr, "addsection"):
        longrepr.addsection("cudarepro", text)
        if headline and longrepr.reprcrash:
            longrepr.reprcrash.message = f"{headline}: {longrepr.reprcrash.message}"
    else:
        report.longrepr = f"{report.longreprtext}\n\n{text}".strip()


def merge(item: pytest.Item, result: Result, when: Phase) -> pytest.TestReport:
    phase = result.phases.get(when, PhaseResult())
    if phase.error:
        report = synthetic(item, when, "failed", phase.error)
    elif phase.skip:
        report = synthetic(item, when, "skipped", phase.skip)
    elif phase.failure:
        report = _of_failure(item, result, when, phase.failure)
    else:
        report = _most_telling(item, when, phase)
    report.start, report.stop, report.duration = phase.start, phase.stop, phase.stop - phase.start
    report.sections = list(_sections(result, when))
    properties = [
        each
        for phase in result.phases.values()
        for r in phase.step.reports
        for each in r.data["user_properties"]
    ]
    report.user_properties = []
    for each in [*item.user_properties, *map(tuple, properties)]:
        if each not in report.user_properties:
            report.user_properties.append(each)
    return report


def subtests(item: pytest.Item, result: Result, when: Phase) -> Iterator[pytest.TestReport]:
    """The first rank's subtests, and the failed ones of the others."""
    for position, report in enumerate(result.phases.get(when, PhaseResult()).step.reports):
        for data in report.subtests:
            if position == 0 or data["outcome"] == "failed":
                yield plain_data.to_report(item, data)


def _of_failure(
    item: pytest.Item, result: Result, when: Phase, failure: Failure
) -> pytest.TestReport:
    if failure.report:
        report = plain_data.to_report(item, failure.report.data | {"when": when})
        add_explanation(report, failure.explain(), failure.headline)
        return report
    report = synthetic(item, when, "failed", failure.explain())
    # A rank that has died or hung cannot apply the test's xfail mark itself.
    reasons = [each.xfail for each in result.phases["setup"].step.reports if each.xfail is not None]
    if reasons:
        report.outcome, report.wasxfail = "skipped", reasons[0] or failure.headline
    return report


def _most_telling(item: pytest.Item, when: Phase, phase: PhaseResult) -> pytest.TestReport:
    reports = phase.step.reports
    # What fails with no exception is a strict xfail that passed, perhaps on the other ranks only.
    unusual = sorted(
        (each for each in reports if each.data["outcome"] != "passed"),
        key=lambda each: (not each.xfailed, not each.failed),
    )
    if unusual:
        return plain_data.to_report(item, unusual[0].data)
    if silent := [outcome.rank for outcome in phase.step.ranks if outcome.report is None]:
        return synthetic(item, when, "failed", f"no report of {when} from {name_ranks(silent)}")
    return plain_data.to_report(item, reports[0].data) if reports else synthetic(item, when)


def _sections(result: Result, when: Phase) -> Iterator[tuple[str, str]]:
    latest: dict[int, list[tuple[str, str]]] = {}
    for name, phase in result.phases.items():
        latest |= {
            each.rank: each.report.data["sections"] for each in phase.step.ranks if each.report
        }
        if name == when:
            break
    for rank, sections in latest.items():
        label = f" (rank {rank})" if result.ranks > 1 else ""
        yield from ((title + label, text) for title, text in sections)
    if when != "setup" or "call" not in result.phases:
        yield from result.output
