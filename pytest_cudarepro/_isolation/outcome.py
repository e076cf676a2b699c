"""What each rank did in one step of a test: the facts from which a failure is diagnosed."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from pytest_cudarepro._isolation.messages import Refused, Report, Served, Snapshot


class HarnessError(Exception):
    """The test could not be run. It says nothing about the test, and is never a pass."""


@dataclass(frozen=True)
class RankOutcome:
    rank: int
    reply: object = None
    status: int | None = None
    """Set if the process ended when it should not have: the exit code, or minus the signal."""
    at: float = 0.0
    stuck: bool = False
    """It was still at work when the step was called off."""
    stacks: str = ""
    output: str = ""
    snapshot: Snapshot | None = None
    variables: dict[str, str] = field(default_factory=dict)
    """Its CUDA, NCCL and torch settings: from the snapshot, else as it was started."""

    @property
    def report(self) -> Report | None:
        return self.reply if isinstance(self.reply, Report) else None

    @property
    def broke(self) -> bool:
        """Whether it died or raised, so that its peers may wait for it in vain."""
        report = self.report
        raised = report is not None and (report.xfailed or (report.failed and bool(report.raised)))
        return raised or self.status is not None or isinstance(self.reply, Refused)

    @property
    def rejected(self) -> bool:
        return isinstance(self.reply, Served) and self.reply.rejected


@dataclass(frozen=True)
class Step:
    ranks: tuple[RankOutcome, ...]
    timed_out_after: float | None = None

    @cached_property
    def reports(self) -> list[Report]:
        return [outcome.report for outcome in self.ranks if outcome.report]

    @cached_property
    def went_well(self) -> bool:
        """Whether every rank can go on to the next step."""
        return not any(outcome.stuck or outcome.broke for outcome in self.ranks) and all(
            report.data["outcome"] == "passed" for report in self.reports
        )
