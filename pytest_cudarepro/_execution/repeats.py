"""Running one test many times in fresh ranks, for a failure that is rare."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from pytest_cudarepro._diagnosis.rates import Rate, draws_for
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._util.unpatched import time

_T = TypeVar("_T")
_PROGRESS_SECONDS = 3.0


class Repeats(NamedTuple):
    times: int
    all_of_them: bool
    """Otherwise they stop at the first failure."""

    @classmethod
    def of(cls, bug: Bug | None, by_option: int | None) -> Repeats | None:
        """`None` for a test that runs once."""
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
    """The expected bug must not cover another failure, in any run."""

    NONE = 0
    EXPECTED = 1
    UNEXPECTED = 2


@dataclass(frozen=True, kw_only=True)
class Sample(Generic[_T]):
    result: _T
    gravity: Gravity
    has_run: bool
    has_failed: bool
    failed_to_start: bool


def sample(
    run: Callable[[Turn], Sample[_T]], repeats: Repeats, say: Callable[[str], None], rerun: int = 0
) -> tuple[_T, Rate | None]:
    """The result of the gravest run, and the rate. Consecutive runs share a draw."""
    times, draws = repeats.times, draws_for(repeats.times)
    last_draw = (rerun + 1) * draws - 1
    gravest: Sample[_T] | None = None
    rate, due = Rate(0, 0), time.monotonic() + _PROGRESS_SECONDS
    for number in range(rerun * times, (rerun + 1) * times):
        latest = run(Turn(run=number + 1, draw=number * draws // times, last_draw=last_draw))
        if gravest is None or latest.gravity > gravest.gravity:
            gravest = latest
        if latest.has_run:
            rate = Rate(rate.failed + latest.has_failed, rate.runs + 1)
        is_enough = latest.gravity and not repeats.all_of_them
        if latest.failed_to_start or not latest.has_run or is_enough:
            # A pass needs all its runs, so a skip among them is the outcome.
            gravest = gravest if gravest.gravity else latest
            break
        if time.monotonic() > due:
            due = time.monotonic() + _PROGRESS_SECONDS
            say(f"run {rate.runs} of {times}, {rate.failed} failed")
    assert gravest is not None
    return gravest.result, rate if rate.failed or rate.runs == times else None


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
    """An xfail mark changes no rate, although a strict one reports a pass as a failure."""
    return any(phase.failure or phase.error for phase in result.phases.values()) or any(
        each.xfailed or (each.failed and not each.xpassed_strictly) for each in result.reports
    )


def _gravity(result: RunResult, request: RunRequest) -> Gravity:
    phases, reports = result.phases.values(), result.reports
    if failure := result.failure:
        is_known = request.bug and is_expected(request.bug, failure)
        is_only = all(
            each.failure is None for when, each in result.phases.items() if when != "call"
        )
        is_xfail = result.xfail_reasons and not any(phase.at_exit for phase in phases)
        return Gravity.EXPECTED if (is_known and is_only) or is_xfail else Gravity.UNEXPECTED
    if any(phase.error for phase in phases) or any(report.failed for report in reports):
        return Gravity.UNEXPECTED
    return Gravity.EXPECTED if any(report.xfailed for report in reports) else Gravity.NONE
