"""Running one test in children, and logging its reports in the parent."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace

import pytest

from pytest_cudarepro import _options, _pytest_api
from pytest_cudarepro._catalogue.verdicts import is_expected
from pytest_cudarepro._diagnosis.failure import Failure
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._isolation import plain_data
from pytest_cudarepro._isolation.messages import TestKey, Warned
from pytest_cudarepro._isolation.outcome import HarnessError
from pytest_cudarepro._markers import Bug
from pytest_cudarepro._pytest_api import Phase
from pytest_cudarepro._wiring import merged_reports
from pytest_cudarepro._wiring.attempt import PhaseResult, Result
from pytest_cudarepro._wiring.children import Children, Job
from pytest_cudarepro._wiring.ruling import Ruling
from pytest_cudarepro._wiring.terminal import Terminal

EXAMPLE: pytest.StashKey[dict[str, object] | None] = pytest.StashKey()
"""A sweep's failing example, else the last that passed."""


def run(
    job: Job, bug: Bug | None, children: Children, terminal: Terminal, next_test: TestKey | None
) -> Result:
    began = time.time()
    try:
        if job.swept and not job.item.config.getoption("setuponly", False):
            from pytest_cudarepro._wiring.swept import SweptTest

            result = SweptTest(job, bug, children, terminal).run(next_test)
        else:
            result = _run_once(job, children, next_test)
    except (HarnessError, BadInput, OSError) as error:
        children.end_crew()
        return Result(
            phases={"setup": PhaseResult(error=f"could not run the test: {error}", start=began)}
        )
    if (failure := result.failure) and failure.kind.loses_context:
        result.amend(failure.noting(*locate(job, bug, children, failure, result.example)))
    teardown = result.phases.get("teardown")
    # A bug may well show only when its ranks clean up.
    if (
        bug
        and teardown
        and (failure := result.failure) is teardown.failure
        and failure
        and is_expected(bug, failure)
    ):
        call = result.phases.get("call")
        if call and call.passed:
            result.phases |= {"call": replace(call, failure=failure), "teardown": PhaseResult()}
    return result


def locate(
    job: Job,
    bug: Bug | None,
    children: Children,
    failure: Failure,
    example: dict[str, object] | None = None,
) -> list[str]:
    """Where the kernel that lost the context was launched, or how to find out."""
    blocking = job.launch.with_variable("CUDA_LAUNCH_BLOCKING", "1")
    if blocking == job.launch:
        return []
    if bug and bug.hazard:
        return ["the error may have surfaced later than its cause; a hazard is not run again"]
    if not _options.flag(job.item.config, "--cuda-locate"):
        return ["the error may have surfaced later than its cause; --cuda-locate finds the launch"]
    try:
        again = _run_once(replace(job, launch=blocking), children, None, example).failure
    except (HarnessError, BadInput, OSError) as error:
        children.end_crew()
        return [f"--cuda-locate could not run the test again: {error}"]
    if again is None or not again.kind.loses_context:
        outcome = f"gave {again.summary}" if again else "did not fail, which suggests a race"
        return [f"with CUDA_LAUNCH_BLOCKING=1 the test {outcome}"]
    return [
        f"surfaced at {failure.location}",
        f"launched at {again.location} (rank {again.rank}, run again with CUDA_LAUNCH_BLOCKING=1)",
    ]


def reports(item: pytest.Item, result: Result, ruling: Ruling) -> list[pytest.TestReport]:
    made: list[pytest.TestReport] = []
    phases: list[Phase] = ["setup", "call", "teardown"]
    for when in phases:
        if when != "call" or when in result.phases:
            report = merged_reports.merge(item, result, when)
            ruling.apply(report, result.phases[when].failure if when in result.phases else None)
            if not hasattr(report, "wasxfail"):
                made += merged_reports.subtests(item, result, when)
            made.append(report)
    if result.statistics:
        from pytest_cudarepro._sweeps.hypothesis_api import STATISTICS_ATTRIBUTE

        setattr(made[-1], STATISTICS_ATTRIBUTE, result.statistics)
    return made


def relay_warnings(item: pytest.Item, result: Result) -> None:
    """Each warning as often as the rank that gave it most often."""
    warnings: Counter[Warned] = Counter()
    for phase in result.phases.values():
        for report in phase.step.reports:
            if report.warnings:
                warnings |= Counter(report.warnings)
    for warned in warnings.elements():
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": plain_data.to_warning(warned),
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )


def log(
    item: pytest.Item, made: list[pytest.TestReport], ruling: Ruling, nextitem: pytest.Item | None
) -> None:
    """Log the reports, and leave the scopes that this process entered for earlier tests."""
    if call := _pytest_api.leave_scopes(item, nextitem):
        failed = pytest.TestReport.from_item_and_call(item, call)
        if made[-1].failed:
            merged_reports.add_explanation(made[-1], failed.longreprtext)
        else:
            made[-1].outcome, made[-1].longrepr = "failed", failed.longrepr
    for report in made:
        ruling.stamp(report)
        item.ihook.pytest_runtest_logreport(report=report)


def _run_once(
    job: Job,
    children: Children,
    next_test: TestKey | None,
    example: dict[str, object] | None = None,
) -> Result:
    attempt = children.set_up(job)
    wanted = attempt.result.phases["setup"].passed and not job.item.config.getoption(
        "setuponly", False
    )
    if wanted and attempt.call() and example is not None:
        from pytest_cudarepro._sweeps.trial import pack

        attempt.example(pack(example), job.timeout)
    attempt.finish(next_test)
    return attempt.result
