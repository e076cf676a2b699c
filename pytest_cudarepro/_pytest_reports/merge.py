"""One pytest report for each phase, from the reports of all ranks."""

from __future__ import annotations

import os
from typing import Any, Literal

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import PhaseResult, RunResult
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._pytest_reports import sections
from pytest_cudarepro._pytest_reports.artifacts import WHOLE_REPORT
from pytest_cudarepro._util.text import name_ranks, ranks_by_value, under_titles

_FEW_RANKS = 4


def synthetic(
    item: pytest.Item,
    when: Phase,
    outcome: Literal["passed", "failed", "skipped"] = "passed",
    text: str = "",
) -> pytest.TestReport:
    """A report that the parent makes itself, where no rank has made one."""
    longrepr: str | tuple[str, int, str] | None = None
    if outcome == "skipped":
        path, line, _ = item.reportinfo()
        if line is None:
            line = 0
        longrepr = (os.fspath(path), line + 1, f"Skipped: {text}")
    elif text:
        longrepr = text
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        nodeid=item.nodeid,
        location=item.location,
        keywords=keywords,
        outcome=outcome,
        longrepr=longrepr,
        when=when,
    )


def add_explanation(report: pytest.TestReport, text: str, headline: str | None = None) -> None:
    """Show `text` under the traceback, and `headline` in the short summary."""
    longrepr: Any = report.longrepr
    if hasattr(longrepr, "addsection"):
        longrepr.addsection("cudarepro", text)
        if headline and longrepr.reprcrash:
            message = torch_api.without_how_to_run(longrepr.reprcrash.message)
            longrepr.reprcrash.message = f"{headline}: {message}"
    else:
        report.longrepr = f"{report.longreprtext}\n\n{text}".strip()


def merge(item: pytest.Item, result: RunResult, when: Phase) -> pytest.TestReport:
    """The one report of a phase, with the output and the properties of all ranks."""
    phase = result.phases.get(when, PhaseResult())
    if phase.error:
        report = synthetic(item, when, "failed", phase.error)
    elif phase.skip:
        report = synthetic(item, when, "skipped", phase.skip)
    elif phase.failure:
        report = _of_failure(item, result, when, phase.failure)
    else:
        report = _most_telling(item, when, phase)
    report.start = phase.start
    report.stop = phase.stop
    report.duration = phase.stop - phase.start
    report.sections = sections_of(result, when)
    report.user_properties = _properties(item, result)
    return report


def sections_of(result: RunResult, when: Phase) -> list[tuple[str, str]]:
    """What the ranks have printed up to this phase. It is cut short where many ranks fail."""
    if not result.output and not any(report.data["sections"] for report in result.reports):
        return []
    failure = result.failure
    if failure is None or result.ranks <= _FEW_RANKS:
        return sections.whole(result, when)
    if failure.on_all_ranks:
        return sections.brief(result, when, blamed=None)
    return sections.brief(result, when, blamed=failure.number)


def _properties(item: pytest.Item, result: RunResult) -> list[tuple[str, object]]:
    """The properties of the parent and the ranks. Where ranks differ, the name has the rank."""
    recorded = list(item.user_properties)
    for name, values_of_ranks in _recorded_by_ranks(result).items():
        do_ranks_agree = len(set(map(repr, values_of_ranks.values()))) == 1
        for rank, values in values_of_ranks.items():
            shown_name = name
            if not do_ranks_agree:
                shown_name = f"{name} (rank {rank})"
            recorded += [(shown_name, value) for value in values]
    # A value need not be hashable, or equal to itself, but its text is.
    return list({repr(pair): pair for pair in recorded}.values())


def _recorded_by_ranks(result: RunResult) -> dict[str, dict[int, list[object]]]:
    """For the name of each property, the values that each rank has given it."""
    by_name: dict[str, dict[int, list[object]]] = {}
    for rank, report in sorted(sections.latest_reports(result, "teardown").items()):
        for name, value in report.data["user_properties"]:
            by_name.setdefault(str(name), {}).setdefault(rank, []).append(value)
    return by_name


def _of_failure(
    item: pytest.Item, result: RunResult, when: Phase, failure: Failure
) -> pytest.TestReport:
    """The report of a failure. It shows the first part that no xfail mark covers."""
    explanation = _explanation(item, result, when, failure)
    uncovered = [part for part in failure.with_others() if not _is_xfail(part, result, when)]
    shown = failure
    if uncovered:
        shown = uncovered[0]
    if shown.report:
        report = convert.to_report(item, shown.report.data | {"when": when})
        add_explanation(report, explanation, failure.headline)
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash and failure.process_number is not None:  # the test's own error may be an echo
            crash.message = failure.summary
        return report
    report = synthetic(item, when, "failed", explanation)
    if not uncovered:
        reason = next(iter(result.xfail_reasons.values()))
        if not reason:
            reason = failure.headline
        report.outcome = "skipped"
        report.wasxfail = reason
    return report


def _explanation(item: pytest.Item, result: RunResult, when: Phase, failure: Failure) -> str:
    """The failure in words. With many ranks it is brief, and the whole goes to a file."""
    whole = explain(failure)
    if result.ranks <= _FEW_RANKS or result.folder is None:
        return whole
    tracebacks = {}
    for outcome in result.phases[when].step.ranks:
        if outcome.report and outcome.report.failed:
            tracebacks[outcome.rank] = convert.to_report(item, outcome.report.data).longreprtext
    parts = [(f"Failure in {when}", whole)]
    for traceback, ranks in ranks_by_value(tracebacks).items():
        parts.append((f"Traceback ({name_ranks(ranks)})", traceback))
    parts += sections.whole(result, when)
    path = result.folder / WHOLE_REPORT
    try:
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(under_titles(parts))
    except OSError:
        return whole
    brief = explain(failure, brief=True)
    return f"{brief}\nThe whole report is in {path}, beside each rank's logs."


def _is_xfail(failure: Failure, result: RunResult, when: Phase) -> bool:
    """Whether an xfail mark covers a death or a hang, after which a rank cannot apply it itself.

    Only the mark of the rank that failed counts, and not a peer's.
    """
    phase = result.phases[when]
    marked = result.xfail_reasons.keys()
    if failure.report or phase.at_exit or not marked:
        return False
    if failure.seen_by is not None and failure.seen_by not in marked:
        return False
    is_of_a_child = failure.number not in range(result.ranks)
    if is_of_a_child or failure.is_a_hang:
        return all(outcome.rank in marked for outcome in phase.step.ranks if outcome.stuck)
    return failure.number in marked


def _most_telling(item: pytest.Item, when: Phase, phase: PhaseResult) -> pytest.TestReport:
    """The report of a phase with no failure: an xfail, a strict xpass, a skip, or else a pass."""
    reports = phase.step.reports
    unusual = [report for report in reports if report.data["outcome"] != "passed"]
    if unusual:
        # What fails with no exception is a strict xfail that passed, perhaps on some ranks only.
        chosen = max(unusual, key=lambda report: (report.xfailed, report.failed))
        return convert.to_report(item, chosen.data)
    silent = [outcome.rank for outcome in phase.step.ranks if outcome.report is None]
    if silent:
        return synthetic(item, when, "failed", f"no report of {when} from {name_ranks(silent)}")
    if reports:
        return convert.to_report(item, reports[0].data)
    return synthetic(item, when)
