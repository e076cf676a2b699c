"""What each rank did in one step of a test: the facts from which a failure is diagnosed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from pytest_cudarepro._isolation.protocol.messages import Refused, Report, Served, Snapshot


class HarnessError(Exception):
    """The test could not be run. It says nothing about the test, and is never a pass."""


@dataclass(frozen=True)
class RankOutcome:
    rank: int
    reply: object = None
    status: int | None = None
    """Set if the process ended when it should not have: the exit code, or minus the signal."""
    died_at: float = math.inf
    """The first sign of its death, on the monotonic clock."""
    stuck: bool = False
    """It was still at work when the step was called off."""
    stacks: str = ""
    output: str = ""
    snapshot: Snapshot | None = None
    variables: dict[str, str] = field(default_factory=dict)
    """Its CUDA, NCCL and torch settings: from the snapshot, else as it was started."""
    hash_seed: str = ""
    ran_out_of_memory: bool = False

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
    def skipped(self) -> bool:
        """Whether it has skipped or xfailed."""
        if isinstance(self.reply, Served):
            return self.reply.skip is not None
        return self.report is not None and self.report.data["outcome"] == "skipped"

    @property
    def rejected(self) -> bool:
        return isinstance(self.reply, Served) and self.reply.rejected

    @property
    def left_early(self) -> bool:
        """Whether it has given the step up, and so will not make the calls that peers wait for."""
        return self.broke or self.skipped or self.rejected


@dataclass(frozen=True)
class Vitals:
    """The signs of life of a rank's process."""

    exit_status: int | None = None
    fatal_signal: int | None = None
    """The signal for which it has begun to write its stacks."""
    died_at: float = math.inf
    ran_out_of_memory: bool = False
    """It has died of SIGKILL, and Linux has killed a process of this job for memory meanwhile."""

    def outcome(self, rank: int, reply: object, hash_seed: str, *, leaving: bool) -> RankOutcome:
        has_exited = self.exit_status is not None
        status = None if leaving and self.exit_status == 0 else self.exit_status
        # Its other threads run on while it writes its frames, and a sanitizer has its own status.
        if has_exited and self.fatal_signal:
            status = -self.fatal_signal
        stuck = not has_exited and (leaving or reply is None or bool(self.fatal_signal))
        return RankOutcome(
            rank,
            reply,
            status,
            self.died_at,
            stuck,
            hash_seed=hash_seed,
            ran_out_of_memory=self.ran_out_of_memory,
        )


@dataclass(frozen=True)
class Step:
    ranks: tuple[RankOutcome, ...]
    timed_out_after: float | None = None
    seconds: float = 0.0
    """How much of the test's time it took."""
    departed: dict[int, int] = field(default_factory=dict)
    """The ranks that have died so far with leave to do so, each with its status."""

    @cached_property
    def reports(self) -> list[Report]:
        return [outcome.report for outcome in self.ranks if outcome.report]

    @cached_property
    def went_well(self) -> bool:
        """Whether every rank can go on to the next step."""
        return not any(outcome.stuck or outcome.broke for outcome in self.ranks) and all(
            report.data["outcome"] == "passed" for report in self.reports
        )
