"""One pytest report for each phase, from the reports of all ranks."""

from __future__ import annotations

import os
from typing import Any, Literal

import pytest

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import PhaseResult, RunResult
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._pytest_reports import sections
from pytest_cudarepro._util.text import name_ranks, ranks_by_value

_FEW_RANKS = 4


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


def merge(item: pytest.Item, result: RunResult, when: Phase) -> pytest.TestReport:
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
    report.sections = sections_of(result, when)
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


def sections_of(result: RunResult, when: Phase) -> list[tuple[str, str]]:
    if not (result.output or any(each.data["sections"] for each in result.reports)):
        return []
    if result.failure and result.ranks > _FEW_RANKS:
        blamed = None if result.failure.on_all_ranks else result.failure.rank
        return sections.brief(result, when, blamed)
    return sections.whole(result, when)


def _of_failure(
    item: pytest.Item, result: RunResult, when: Phase, failure: Failure
) -> pytest.TestReport:
    explanation = _explanation(item, result, when, failure)
    uncovered = [each for each in failure.with_others() if not _is_xfail(each, result, when)]
    if shown := (uncovered or [failure])[0].report:
        report = convert.to_report(item, shown.data | {"when": when})
        add_explanation(report, explanation, failure.headline)
        return report
    report = synthetic(item, when, "failed", explanation)
    if not uncovered:
        report.outcome = "skipped"
        report.wasxfail = next(iter(result.xfail_reasons.values())) or failure.headline
    return report


def _explanation(item: pytest.Item, result: RunResult, when: Phase, failure: Failure) -> str:
    """With many ranks it is brief, and the whole goes to a file beside their logs."""
    whole = explain(failure)
    if result.ranks <= _FEW_RANKS or result.folder is None:
        return whole
    tracebacks = {
        each.rank: convert.to_report(item, each.report.data).longreprtext
        for each in result.phases[when].step.ranks
        if each.report and each.report.failed
    }
    parts = [
        (f"Failure in {when}", whole),
        *(
            (f"Traceback ({name_ranks(of)})", text)
            for text, of in ranks_by_value(tracebacks).items()
        ),
        *sections.whole(result, when),
    ]
    path = result.folder / "report.txt"
    try:
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.writelines(f"----- {title} -----\n{text}\n" for title, text in parts)
    except OSError:
        return whole
    return (
        f"{explain(failure, brief=True)}\nThe whole report is in {path}, beside each rank's logs."
    )


def _is_xfail(failure: Failure, result: RunResult, when: Phase) -> bool:
    """A rank that has died or hung cannot apply its xfail mark itself. A peer's is no cover."""
    phase, marked = result.phases[when], result.xfail_reasons.keys()
    if failure.report or phase.at_exit or not marked:
        return False
    if failure.rank is None or failure.is_a_hang:
        return all(each.rank in marked for each in phase.step.ranks if each.stuck)
    return failure.rank in marked


def _most_telling(item: pytest.Item, when: Phase, phase: PhaseResult) -> pytest.TestReport:
    reports = phase.step.reports
    # What fails with no exception is a strict xfail that passed, perhaps on the other ranks only.
    unusual = sorted(
        (each for each in reports if each.data["outcome"] != "passed"),
        key=lambda each: (not each.xfailed, not each.failed),
    )
    if unusual:
        return convert.to_report(item, unusual[0].data)
    if silent := [outcome.rank for outcome in phase.step.ranks if outcome.report is None]:
        return synthetic(item, when, "failed", f"no report of {when} from {name_ranks(silent)}")
    return convert.to_report(item, reports[0].data) if reports else synthetic(item, when)
