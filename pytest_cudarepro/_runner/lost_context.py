"""Reporting that the parent itself has lost its CUDA context, on the test where that showed."""

from __future__ import annotations

from dataclasses import replace

import pytest

from pytest_cudarepro._diagnosis.reading import from_errors
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.locate import locate
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._plan import options
from pytest_cudarepro._pytest_reports import merge
from pytest_cudarepro._pytest_reports.judge import ReportJudge


def failure_in_parent(item: pytest.Item, call: pytest.CallInfo[None], *later: Exception) -> Failure:
    """The failure of a phase that ran in the parent, from its own error and any later ones."""
    errors: list[BaseException | None] = [None, *later]
    if call.excinfo:
        errors[0] = call.excinfo.value
    return from_errors(convert.describe(errors, item.path), None)


def blame(
    *,
    config: pytest.Config,
    report: pytest.TestReport,
    failure: Failure,
    request: RunRequest,
    executor: Executor,
    judge: ReportJudge,
) -> None:
    """Put the loss into a report, which then fails. `--cuda-locate` runs `request` in a rank."""
    failure = replace(failure, related=(), notes=())
    whole_test = replace(request, target=replace(request.target, swept_function=None))
    notes = locate(whole_test, failure, executor.run)
    notice = _notice(config, report.nodeid)
    if not report.failed and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", None
    merge.add_explanation(report, explain(failure.noting(*notes, notice)), failure.headline)
    judge.facts = replace(judge.facts, kind=failure.kind.value, notices=(notice,))
    judge.stamp(report)


def _notice(config: pytest.Config, nodeid: str) -> str:
    loss = (
        "lost the CUDA context of the pytest process, so each later test ran in a process of"
        " its own"
    )
    if options.choice(config, "cudarepro_context_probe") == "always":
        return f"{nodeid} {loss}"
    # The context was not checked after the tests that passed, and any of them may have lost it.
    return f"{nodeid} or an earlier test {loss}; -o cudarepro_context_probe=always tells which"
