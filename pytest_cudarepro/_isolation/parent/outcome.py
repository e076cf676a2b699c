"""What each rank did in one step of a test: the facts from which a failure is diagnosed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pytest_cudarepro._diagnosis import journal, reading, teams
from pytest_cudarepro._facts.calls import Call, Membership
from pytest_cudarepro._facts.rank_state import Death, Progress, RankState, RankStates
from pytest_cudarepro._facts.stacks import Stacks
from pytest_cudarepro._isolation.protocol.messages import (
    Refused,
    Report,
    Served,
    Snapshot,
    Survived,
)


class HarnessError(Exception):
    """The test could not be run. It says nothing about the test, and is never a pass."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the parent of a rank gathers of it when a step goes wrong."""

    dump: str = ""
    """What `faulthandler` has written, at a crash or when the rank was asked."""
    output: str = ""
    calls: tuple[Call, ...] | None = ()
    """None if its recording has turned off."""
    memberships: tuple[Membership, ...] = ()
    is_making_calls: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    """Its CUDA, NCCL and torch settings: from its snapshot, or else as it was started."""
    provisional: Report | None = None
    """A failure in the phase that it has not finished."""


@dataclass(frozen=True, kw_only=True)
class RankOutcome:
    """How one rank has answered its last order, or failed to."""

    rank: int
    reply: object = None
    status: int | None = None
    """Set if the process ended when it should not have: the exit code, or minus the signal."""
    died_at: float = math.inf
    """The first sign of its death, on the monotonic clock."""
    stuck: bool = False
    """It was still at work when the step was called off."""
    hash_seed: str = ""
    ran_out_of_memory: bool = False
    state: RankState | None = None
    """All that is known of it. It is gathered only where a step goes wrong."""

    def with_evidence(
        self, evidence: Evidence, snapshot: Snapshot | None, test_file: Path
    ) -> RankOutcome:
        """This outcome with its `state`. The stacks are parsed here, and nowhere else."""
        outcome = replace(self, reply=self.reply or evidence.provisional)
        calls = evidence.calls or ()
        state = RankState(
            rank=self.rank,
            progress=outcome._progress,
            stacks=self._stacks(evidence, snapshot, test_file),
            calls=[call for call in calls if not call.was_refused],
            refused_calls=[call for call in calls if call.was_refused],
            memberships=evidence.memberships,
            has_all_calls=evidence.calls is not None,
            pending_calls=journal.as_calls(snapshot.pending_calls) if snapshot else None,
            is_making_calls=evidence.is_making_calls,
            output=evidence.output,
            variables=evidence.variables,
            has_current_variables=snapshot is not None,
            hash_seed=self.hash_seed,
        )
        report = outcome.report
        if report and report.failed:
            state = replace(
                state,
                errors=report.raised,
                failed_at=report.at,
                found_dead=report.gone,
                report=report,
            )
        if survived := self._survived:
            state = replace(
                state, errors=survived.raised, failed_at=survived.at, found_dead=survived.gone
            )
        if isinstance(self.reply, Refused):
            state = replace(state, refusal=self.reply.reason)
        if self.status is not None:
            for_memory = self.ran_out_of_memory
            death = Death(status=self.status, at=self.died_at, ran_out_of_memory=for_memory)
            state = replace(state, death=death)
        return replace(outcome, state=state)

    @property
    def _progress(self) -> Progress:
        if self.stuck:
            return Progress.RUNNING
        if self.left_early:
            return Progress.GAVE_UP
        return Progress.FINISHED

    def _stacks(self, evidence: Evidence, snapshot: Snapshot | None, test_file: Path) -> Stacks:
        stacks = Stacks()
        if self.stuck or self.status is not None:
            stacks = Stacks.of_dump(evidence.dump, test_file)
        # There may be no dump yet, and faulthandler leaves out all but the innermost 100 frames.
        if self.stuck and snapshot and stacks.where is None and not stacks.is_finishing_gpu_work:
            return Stacks.of_threads([snapshot.main_thread], test_file)
        return stacks

    @property
    def report(self) -> Report | None:
        if isinstance(self.reply, Report):
            return self.reply
        return None

    @property
    def _survived(self) -> Survived | None:
        if isinstance(self.reply, Served):
            return self.reply.survived
        return None

    @property
    def has_survived(self) -> bool:
        """Whether it waits for the next example after an error that tells of no harm to it."""
        if self._survived is None or self.status is not None:
            return False
        return reading.from_errors(self._survived.raised, self.rank).kind.is_of_python

    @property
    def broke(self) -> bool:
        """Whether it died or raised, so that its peers may wait for it in vain."""
        report = self.report
        raised = report is not None and (report.xfailed or (report.failed and bool(report.raised)))
        raised = raised or self._survived is not None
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
        status = self.exit_status
        if leaving and status == 0:
            status = None
        # Its other threads run on while it writes its frames, and a sanitizer has its own status.
        if has_exited and self.fatal_signal:
            status = -self.fatal_signal
        stuck = not has_exited and (leaving or reply is None or bool(self.fatal_signal))
        return RankOutcome(
            rank=rank,
            reply=reply,
            status=status,
            died_at=self.died_at,
            stuck=stuck,
            hash_seed=hash_seed,
            ran_out_of_memory=self.ran_out_of_memory,
        )


@dataclass(frozen=True)
class Step:
    """The answers of all ranks to one order, such as that to set up."""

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

    def as_states(self, test_file: Path, seed: int) -> RankStates:
        """For the diagnosis. A step in which no rank is stuck or has broken has none."""
        return RankStates(
            ranks=states_of(self.ranks),
            timed_out_after=self.timed_out_after,
            departed=self.departed,
            file_name=test_file.name,
            seed=seed,
        )


def states_of(outcomes: Iterable[RankOutcome]) -> dict[int, RankState]:
    return teams.lined_up({outcome.rank: outcome.state for outcome in outcomes if outcome.state})
