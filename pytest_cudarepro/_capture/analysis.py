"""From a capture to the one cause of the job's failure.

The ranks' states go through the same diagnosis as a test's. This module adds what only a job has:
output that tells of faults, ranks that vanish unseen, and an end that comes from outside.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from pytest_cudarepro._capture import states as rank_states
from pytest_cudarepro._capture.folder import Capture, Recording
from pytest_cudarepro._capture.world import World, world_of
from pytest_cudarepro._diagnosis import blame, first_failure, reading
from pytest_cudarepro._diagnosis.diagnose import diagnose, survey
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._facts.situation import Situation
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors

QUIET_SECONDS = 5.0
"""In a job that has been quiet for less, ranks wait for each other only as in any step."""
_FROM_OUTSIDE = "the job was ended from outside, and not by a rank"


@dataclass(frozen=True, kw_only=True)
class CaptureAnalysis:
    """All that is known of a capture."""

    capture: Capture
    world: World
    situation: Situation
    failure: Failure | None
    quiet_seconds: float | None
    """For how long ranks that had not finished had been quiet, if that was long."""

    @property
    def blamed(self) -> Recording | None:
        if self.failure is None or self.failure.rank is None:
            return None
        return self.world.ranks.get(self.failure.rank)


def analyse(capture: Capture, errors: LogErrors) -> CaptureAnalysis:
    """`errors` are those of the job's output."""
    world, log_cause = world_of(capture), find_cause(errors)
    states = rank_states.of_world(capture, world, errors.events)
    ranks = dict(states.ranks)
    for rank, state in states.ranks.items():
        if state.errors or state.death:
            ranks[rank] = rank_states.with_ops(state, world.ranks[rank])
    situation = survey(replace(states, ranks=ranks))

    failure = None
    has_ended_well = all(host.state.status == 0 for host in capture.hosts)
    if situation.failures or capture.has_stalled or not has_ended_well:
        situation, failure = _Search(capture, world, log_cause).find(situation)

    quiet = None
    if situation.states.at_work and capture.quiet_seconds >= QUIET_SECONDS:
        quiet = capture.quiet_seconds
    if quiet is None and (failure is None or failure.kind is Kind.STOPPED):
        situation = replace(situation, waits={})
    if failure:
        failure = replace(_with_open_op(failure, situation, world), situations=(situation,))
    return CaptureAnalysis(
        capture=capture, world=world, situation=situation, failure=failure, quiet_seconds=quiet
    )


def _with_open_op(failure: Failure, situation: Situation, world: World) -> Failure:
    """The failure with the op in which the blamed rank is stuck."""
    state = situation.states.ranks.get(failure.rank) if failure.rank is not None else None
    if state is None or not state.is_at_work or failure.called:
        return failure
    op = rank_states.with_ops(state, world.ranks[state.rank]).open_op(failure.location)
    if op is None:
        return failure
    return replace(failure, op=op, called=op.name)


@dataclass(frozen=True)
class _Search:
    """The search for the cause in a job that has not ended well, or not yet."""

    capture: Capture
    world: World
    log_cause: Failure | None
    """The cause by the job's output alone."""

    def find(self, situation: Situation) -> tuple[Situation, Failure | None]:
        """A job that is only quiet has no failure. It has hung only if `--stall` has said so."""
        capture = self.capture
        printed = self._printed_failures(situation)
        if capture.has_stalled:  # a job prints lost connections that it has got over
            printed = [failure for failure in printed if failure.kind is not Kind.PEER_LOST]
        failures = [*situation.failures.values(), *printed]
        stop = self._stop()
        has_only_lost_peers = all(
            failure.is_collateral and not failure.is_a_timeout for failure in failures
        )
        # A launcher ends the other ranks after a stall or a signal, and those vanish too.
        if failures:
            may_have_vanished = has_only_lost_peers and not capture.has_stalled
        else:
            may_have_vanished = stop is None or capture.is_live or bool(capture.terminations)
        if may_have_vanished and (vanished := self._vanished_rank(situation)):
            ranks = {**situation.states.ranks, vanished.rank: vanished}
            situation = survey(replace(situation.states, ranks=ranks))
        elif capture.has_stalled and not failures:
            states = replace(situation.states, stalled_after=capture.quiet_seconds)
            situation = replace(situation, states=states)
        return situation, diagnose(situation, printed) or stop or self._outside_the_ranks()

    def _printed_failures(self, situation: Situation) -> list[Failure]:
        """The cause in the job's output, if it is a fault that the ranks' own records lack."""
        cause = self.log_cause
        if cause is None or cause.kind is Kind.STOPPED or cause.rank in situation.failures:
            return []
        has_own_fault = not all(failure.is_collateral for failure in situation.failures.values())
        if cause.rank is None and has_own_fault:
            return []
        # A job prints errors that it has handled, and an earlier run has printed its own.
        suspects = [own for rank, own in self.world.ranks.items() if cause.rank in (rank, None)]
        has_one_died = any(suspect.gone_at and not suspect.has_finished for suspect in suspects)
        if cause.kind.is_collateral or cause.kind.loses_context:
            counts = has_one_died or not self.world.earlier_runs
        else:
            hosts = self.capture.hosts
            counts = has_one_died or all(host.state.status and not host.state.cut for host in hosts)
        if not counts:
            return []
        at = math.inf
        if cause.rank is not None and suspects and not cause.kind.is_of_python:
            at = suspects[0].gone_at or math.inf
        return [replace(cause, at=at, printed=None)]

    def _stop(self) -> Failure | None:
        """The end that a signal or a scheduler has put to the job."""
        stop = Failure(Kind.STOPPED, None, rank_note=_FROM_OUTSIDE)
        if any(recording.was_interrupted for recording in self.world.ranks.values()):
            return replace(stop, signal="SIGINT", message="KeyboardInterrupt")
        for termination in self.capture.terminations:
            if termination.signal:
                return replace(
                    stop, signal=termination.signal, message=f"it got {termination.signal}"
                )
        if self.log_cause and self.log_cause.kind is Kind.STOPPED:
            return replace(stop, signal=self.log_cause.signal, message=self.log_cause.message)
        return None

    def _vanished_rank(self, situation: Situation) -> RankState | None:
        """The one rank that was gone first, if it has left no word."""
        ends = {}
        for rank, recording in self.world.ranks.items():
            if rank not in situation.failures and not recording.was_interrupted:
                ends[rank] = recording.ended_at or math.inf
        earliest = min(ends.values(), default=math.inf)
        first = [rank for rank, at in ends.items() if at == earliest]
        if earliest == math.inf or len(first) > 1:
            return None
        [rank] = first
        recording = self.world.ranks[rank]
        if recording.ending or recording.flaw or self._has_a_launcher_ended(recording):
            return None
        awaited = blame.assign(Failure(Kind.HANG, None), situation).rank
        if rank in situation.waits and awaited not in (None, rank):
            return None  # it was waiting itself, and a launcher has ended it
        status = recording.exit_code
        if len(self.capture.recordings) == 1:  # so it is the job's own process
            status = self.capture.hosts[0].state.status
        state = rank_states.with_ops(situation.states.ranks[rank], recording)
        return rank_states.as_vanished(state, recording, status)

    def _has_a_launcher_ended(self, recording: Recording) -> bool:
        if self.log_cause is None:
            return False
        if self.log_cause.kind is Kind.STOPPED:
            return True
        pid = re.escape(recording.path.name.partition("-")[0])
        return any(re.search(rf"\b{pid}\b.*SIGTERM", echo.text) for echo in self.log_cause.echoes)

    def _outside_the_ranks(self) -> Failure | None:
        """The job has failed, though none of its ranks is known to have."""
        capture, ranks = self.capture, self.world.ranks
        status = next(filter(None, (host.state.status for host in capture.hosts)), None)
        if status is None:
            return None
        failures = []
        for recording in capture.recordings:
            if recording.process.rank is None and not recording.is_a_launcher:
                state = rank_states.with_ops(rank_states.of_process(0, recording), recording)
                if failure := reading.of_rank(state):
                    failures.append(replace(failure, rank=None, rank_note="the process is no rank"))
        if failures:
            return first_failure.earliest(failures)
        is_alone = len(ranks) == len(capture.recordings) == 1
        if status > 0 and not is_alone:
            return None
        how = reading.describe_status(status)
        return Failure(
            Kind.CRASH,
            min(ranks) if is_alone else None,
            message=f"the job's command ended with {how}",
            signal=how if status < 0 else None,
        )
