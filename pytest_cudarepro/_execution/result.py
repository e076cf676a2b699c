"""What came of running one test in ranks, phase by phase."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._diagnosis.rates import Rate
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.protocol.messages import Report
from pytest_cudarepro._isolation.protocol.outcome import Step
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._util.unpatched import time


@dataclass(frozen=True)
class PhaseResult:
    step: Step = field(default_factory=lambda: Step(()))
    failure: Failure | None = None
    error: str | None = None
    """Trouble that is not the test's own."""
    skip: str | None = None
    at_exit: bool = False
    """The failure came after the test, perhaps from an earlier one, so no xfail mark covers it."""
    start: float = field(default_factory=time.time)
    stop: float = field(default_factory=time.time)

    @property
    def passed(self) -> bool:
        return self.step.went_well and not (self.failure or self.error or self.skip)


class Section(NamedTuple):
    """Text to show under a test's report."""

    title: str
    text: str
    rank: int | None = None


@dataclass
class RunResult:
    ranks: int = 1
    folder: Path | None = None
    """Where the ranks' logs are."""
    phases: dict[Phase, PhaseResult] = field(default_factory=dict)
    output: list[Section] = field(default_factory=list)
    example: dict[str, object] | None = None
    """A sweep's failing example, else the last that passed."""
    statistics: str | None = None
    notices: list[str] = field(default_factory=list)
    """What the end of the run must tell the user, even if the test has passed."""
    failed_to_start: bool = False
    """A rank died or hung while it imported, before any test was named to it."""
    last_reports: list[Report] = field(default_factory=list)
    """Of what happened between the teardown and the ranks' exit."""
    departed: dict[int, int] = field(default_factory=dict)
    """The status of each rank that has died, and that the test has allowed to."""
    rate: Rate | None = None
    """Of all runs, if the test was repeated."""

    @property
    def was_called(self) -> bool:
        """Whether its body has run, and has not skipped."""
        call = self.phases.get("call")
        if call is None or call.skip or call.error:
            return False
        return not any(each.skipped and not each.broke for each in call.step.ranks)

    @property
    def xfail_reasons(self) -> dict[int, str]:
        """For each rank whose xfail mark accepts any failure, which it cannot apply once dead."""
        outcomes = self.phases["setup"].step.ranks if "setup" in self.phases else ()
        return {
            each.rank: each.report.xfail
            for each in outcomes
            if each.report and each.report.xfail is not None
        }

    @property
    def reports(self) -> list[Report]:
        """Of every rank, in every phase."""
        return [report for phase in self.phases.values() for report in phase.step.reports]

    @property
    def failure(self) -> Failure | None:
        return next((phase.failure for phase in self.phases.values() if phase.failure), None)

    def amend(self, failure: Failure) -> None:
        """Put this in the place of the first failure."""
        when = next(when for when, phase in self.phases.items() if phase.failure)
        self.phases[when] = replace(self.phases[when], failure=failure)

    def move_bug_to_call(self, bug: Bug) -> None:
        """A bug may well show only when its ranks clean up. It then counts as the call's."""
        call, teardown = self.phases.get("call"), self.phases.get("teardown")
        failure = teardown.failure if teardown else None
        if (
            call
            and call.passed
            and failure
            and failure is self.failure
            and is_expected(bug, failure)
        ):
            self.phases |= {"call": replace(call, failure=failure), "teardown": PhaseResult()}
