"""The pytest plugin that turns the reports of a test into a `TrialResult`."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._pytest_reports import step_summary
from pytest_cudarepro._pytest_reports.facts import ReportFacts, has_code_failed, reason_for_skip
from pytest_cudarepro._trials.result import Outcome, TrialResult
from pytest_cudarepro._util import places
from pytest_cudarepro._util.exceptions import message_of


class TrialObserver:
    """A pytest plugin that watches one test at a time, and gives its result.

    `result` is None until the test's teardown has been reported. Call `reset` before another test.
    It also works in a run that has not loaded pytest-cudarepro itself.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.result: TrialResult | None = None
        self._decisive_report: pytest.TestReport | None = None
        self._failure_in_this_process: Failure | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[step_summary.IS_OFF] = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_first = self._failure_in_this_process is None
        if is_first and call.excinfo and has_code_failed(report) and not _is_called_off(call):
            self._failure_in_this_process = _failure_of(call.excinfo, item.path)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._decisive_report is None and (report.skipped or has_code_failed(report)):
            self._decisive_report = report
        if report.when != "teardown":
            return
        facts = ReportFacts.of(report)
        # The plugin diagnoses only the tests that ask something of it.
        if facts.symptom is None and self._failure_in_this_process:
            facts = facts.with_failure(self._failure_in_this_process)
        self.result = _result_of(facts, self._decisive_report)


def _result_of(facts: ReportFacts, decisive_report: pytest.TestReport | None) -> TrialResult:
    """`decisive_report` is the test's first report that failed or was skipped."""
    kind = verdict = None
    if facts.kind:
        kind = Kind(facts.kind)
    if facts.verdict:
        verdict = Verdict(facts.verdict)
        outcome, reason = _outcome_of_verdict(verdict), facts.reason or ""
    else:
        outcome, reason = _outcome_of_report(decisive_report, is_diagnosed=kind is not None)
    return TrialResult(
        outcome=outcome,
        verdict=verdict,
        kind=kind,
        rank=facts.rank,
        lines=frozenset(facts.lines),
        error_type=facts.error_type,
        symptom=facts.symptom,
        reason=reason,
        rate=facts.rate,
    )


def _outcome_of_verdict(verdict: Verdict) -> Outcome:
    if verdict is Verdict.NOT_RUN:
        return "skipped"
    if verdict in (Verdict.FIXED, Verdict.NOT_REPRODUCED):
        return "passed"
    return "failed"


def _outcome_of_report(
    report: pytest.TestReport | None, *, is_diagnosed: bool
) -> tuple[Outcome, str]:
    """The outcome of a test that is no repro, and the reason for it."""
    if report is None:
        return "passed", ""
    if not has_code_failed(report):
        return "skipped", reason_for_skip(report)
    if is_diagnosed:
        return "failed", ""
    # What an xfail mark accepts in a rank is not diagnosed, nor is the refusal to run a test.
    reason = f"an error in {report.when}"
    if report.when == "call":
        return "failed", reason
    return "unknown", reason


def _is_called_off(call: pytest.CallInfo[None]) -> bool:
    """Whether `xfail(run=False)`, or a fixture's `pytest.xfail()`, has stopped the test."""
    if call.when != "setup" or call.excinfo is None:
        return False
    return call.excinfo.errisinstance(pytest.xfail.Exception)


def _failure_of(raised: pytest.ExceptionInfo[BaseException], test_file: Path) -> Failure:
    frames = [(str(entry.path), entry.lineno + 1) for entry in reversed(raised.traceback)]
    kind = Kind.EXCEPTION
    if raised.errisinstance((AssertionError, pytest.fail.Exception)):
        kind = Kind.WRONG_RESULT
    return Failure(
        kind=kind,
        rank=None,
        location=places.location(frames, test_file) or test_file.name,
        message=f"{raised.typename}: {message_of(raised.value)}",
    )
