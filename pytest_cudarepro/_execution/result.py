"""What came of running one test in ranks, phase by phase."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._diagnosis.rates import Rate
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.parent.outcome import Step
from pytest_cudarepro._isolation.protocol.messages import Report
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._util.unpatched import time


@dataclass(frozen=True, kw_only=True)
class PhaseResult:
    """What came of one phase of a test, in all its ranks."""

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


@dataclass(kw_only=True)
class RunResult:
    """What came of one run of a test. Each phase is added as it ends."""

    ranks: int = 1
    folder: Path | None = None
    """Where the ranks' logs are."""
    pids: dict[int, int] = field(default_factory=dict)
    """That of each rank on this machine, if the ranks were started for this run."""
    phases: dict[Phase, PhaseResult] = field(default_factory=dict)
    output: list[Section] = field(default_factory=list)
    example: dict[str, object] | None = None
    """A sweep's failing example, else the last that passed."""
    groups_of_failures: int | None = None
    """How many a sweep has found under `--sweep-all`."""
    statistics: str | None = None
    notices: list[str] = field(default_factory=list)
    """What the end of the run must tell the user, even if the test has passed."""
    warnings: list[str] = field(default_factory=list)
    """The findings of the plugin's own sanitizers that are only possible."""
    checked: dict[str, int] = field(default_factory=dict)
    """What those have counted, by the keys of `COUNTED`. Each that has run is a key too."""
    failed_to_start: bool = False
    """A rank died or hung while it imported, before any test was named to it."""
    last_reports: list[Report] = field(default_factory=list)
    """The reports of what happened between the teardown and the ranks' exit."""
    departed: dict[int, int] = field(default_factory=dict)
    """The status of each rank that has died, and that the test has allowed to."""
    rate: Rate | None = None
    """The rate of failure over all runs, if the test was repeated."""

    @property
    def was_called(self) -> bool:
        """Whether its body has run, and has not skipped."""
        call = self.phases.get("call")
        if call is None or call.skip or call.error:
            return False
        return not any(rank.skipped and not rank.broke for rank in call.step.ranks)

    @property
    def xfail_reasons(self) -> dict[int, str]:
        """The reason of each rank's xfail mark that accepts any failure.

        Ranks report it in set-up, because a rank that has died cannot apply the mark itself.
        """
        if "setup" not in self.phases:
            return {}
        reasons = {}
        for outcome in self.phases["setup"].step.ranks:
            if outcome.report and outcome.report.xfail is not None:
                reasons[outcome.rank] = outcome.report.xfail
        return reasons

    @property
    def reports(self) -> list[Report]:
        """The reports of every rank, in every phase."""
        reports = []
        for phase in self.phases.values():
            reports += phase.step.reports
        return reports

    @property
    def failure(self) -> Failure | None:
        """The failure of the first phase that has one."""
        for phase in self.phases.values():
            if phase.failure:
                return phase.failure
        return None

    def amend(self, failure: Failure) -> None:
        """Put this in the place of the first failure."""
        when = next(when for when, phase in self.phases.items() if phase.failure)
        self.phases[when] = replace(self.phases[when], failure=failure)

    def move_bug_to_call(self, bug: Bug) -> None:
        """Count the bug as the call's if it has shown only when the ranks cleaned up."""
        call = self.phases.get("call")
        teardown = self.phases.get("teardown")
        if call is None or teardown is None or not call.passed:
            return
        failure = teardown.failure
        if failure and failure is self.failure and is_expected(bug, failure):
            self.phases["call"] = replace(call, failure=failure)
            self.phases["teardown"] = PhaseResult()
