"""Running one test many times in fresh ranks, for a failure that is rare."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from pytest_cudarepro._diagnosis.rates import Rate, draws_for
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.progress import ProgressTimer
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._plan.markers import Bug

_T = TypeVar("_T")


class Repeats(NamedTuple):
    """How often a test is to run."""

    times: int
    all_of_them: bool
    """Whether the runs go on after a failure, to measure its rate."""

    @classmethod
    def of(cls, bug: Bug | None, by_option: int | None) -> Repeats | None:
        """The repeats that the option or the marker asks for, or `None` for a single run."""
        if bug and bug.hazard:
            return None
        if by_option:
            return cls(by_option, all_of_them=True)
        if bug and bug.repeat > 1:
            return cls(bug.repeat, all_of_them=False)
        return None


class Turn(NamedTuple):
    """One of the repeats, as `RunRequest` numbers it."""

    run: int
    draw: int
    last_draw: int

    def of(self, request: RunRequest) -> RunRequest:
        return replace(request, run=self.run, draw=self.draw, last_draw=self.last_draw)


class Gravity(IntEnum):
    """How bad a run was. The worst is reported, so the expected bug covers no other failure."""

    NONE = 0
    EXPECTED = 1
    UNEXPECTED = 2


@dataclass(frozen=True, kw_only=True)
class Sample(Generic[_T]):
    """One run of a repeated test: its result, and how that counts."""

    result: _T
    gravity: Gravity
    has_run: bool
    has_failed: bool
    failed_to_start: bool


def sample(
    run: Callable[[Turn], Sample[_T]], repeats: Repeats, say: Callable[[str], None], rerun: int = 0
) -> tuple[_T, Rate | None]:
    """Repeat `run`, and return the result of the gravest run with the rate of failure.

    Consecutive runs share a draw. The rate is `None` if the runs stopped early with no failure.
    """
    times = repeats.times
    draws = draws_for(times)
    last_draw = (rerun + 1) * draws - 1
    gravest: Sample[_T] | None = None
    runs = failures = 0
    timer = ProgressTimer()
    for number in range(rerun * times, (rerun + 1) * times):
        latest = run(Turn(run=number + 1, draw=number * draws // times, last_draw=last_draw))
        if gravest is None or latest.gravity > gravest.gravity:
            gravest = latest
        if latest.has_run:
            runs += 1
            if latest.has_failed:
                failures += 1
        is_enough = latest.gravity is not Gravity.NONE and not repeats.all_of_them
        if latest.failed_to_start or not latest.has_run or is_enough:
            # A pass needs all its runs, so a skip among them is the outcome.
            if gravest.gravity is Gravity.NONE:
                gravest = latest
            break
        if timer.is_due():
            say(f"run {runs} of {times}, {failures} failed")
    assert gravest is not None
    if failures == 0 and runs < times:
        return gravest.result, None
    return gravest.result, Rate(failed=failures, runs=runs)


def repeated(executor: Executor, request: RunRequest, repeats: Repeats) -> RunResult:
    """The gravest run of an isolated test, with the rate."""
    spec = replace(request.spec, reuse=False)

    def run(turn: Turn) -> Sample[RunResult]:
        result = executor.run(turn.of(replace(request, spec=spec)))
        return Sample(
            result=result,
            gravity=_gravity(result, request),
            has_run=result.was_called or result.failure is not None,
            has_failed=_has_failed(result),
            failed_to_start=result.failed_to_start,
        )

    def say(progress: str) -> None:
        executor.progress.say(f"{request.target.nodeid}: {progress}")

    gravest, gravest_rate = sample(run, repeats, say, rerun=request.run - 1)
    gravest.rate = gravest_rate
    return gravest


def _has_failed(result: RunResult) -> bool:
    """Whether the run counts as failed in the rate, which no xfail mark changes."""
    for phase in result.phases.values():
        if phase.failure or phase.error:
            return True
    for report in result.reports:
        # A strict xfail mark reports a pass as a failure.
        if report.xfailed or (report.failed and not report.xpassed_strictly):
            return True
    return False


def _gravity(result: RunResult, request: RunRequest) -> Gravity:
    if result.failure:
        if _shows_only_the_bug(result, request.bug) or _is_covered_by_xfail(result):
            return Gravity.EXPECTED
        return Gravity.UNEXPECTED
    if any(phase.error for phase in result.phases.values()):
        return Gravity.UNEXPECTED
    if any(report.failed for report in result.reports):
        return Gravity.UNEXPECTED
    if any(report.xfailed for report in result.reports):
        return Gravity.EXPECTED
    return Gravity.NONE


def _shows_only_the_bug(result: RunResult, bug: Bug | None) -> bool:
    for when, phase in result.phases.items():
        if when != "call" and phase.failure:
            return False
    return bug is not None and result.failure is not None and is_expected(bug, result.failure)


def _is_covered_by_xfail(result: RunResult) -> bool:
    if any(phase.at_exit for phase in result.phases.values()):
        return False
    return bool(result.xfail_reasons)
