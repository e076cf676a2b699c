"""From a capture to the one cause of the job's failure.

The ranks' states go through the same diagnosis as a test's. This module adds what only a job has:
output that tells of faults, ranks that vanish unseen, and an end that comes from outside.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from pytest_cudarepro._capture import states as process_states
from pytest_cudarepro._capture.bystanders import with_the_rest
from pytest_cudarepro._capture.family import Circle, Family
from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.hang_trail import HangTrail
from pytest_cudarepro._capture.leads import Leads
from pytest_cudarepro._capture.recording import Recording
from pytest_cudarepro._capture.states import Printed
from pytest_cudarepro._capture.trail import Trail
from pytest_cudarepro._capture.world import World, lone_process, worlds_of
from pytest_cudarepro._diagnosis import blame, echoes, reading
from pytest_cudarepro._diagnosis.diagnose import diagnose
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankState, RankStates
from pytest_cudarepro._facts.situation import Situation, Wait
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors

QUIET_SECONDS = 5.0
"""In a job that has been quiet for less, ranks wait for each other only as in any step."""
_MOST_FOLLOWED = 8
_FROM_OUTSIDE = "the job was ended from outside, and not by a rank"


@dataclass(frozen=True, kw_only=True)
class CaptureAnalysis:
    """All that is known of a capture."""

    capture: Capture
    family: Family
    world: World
    """That of the blamed process, or else the one that has most to tell."""
    situation: Situation
    """That of this world, and of those that share a group with it."""
    failure: Failure | None
    quiet_seconds: float | None
    """For how long ranks that had not finished had been quiet, if that was long."""

    @property
    def blamed(self) -> Recording | None:
        if self.failure is None or self.failure.number is None:
            return None
        return self.family.recordings.get(self.failure.number)


def family_of(capture: Capture, printed: Printed) -> Family:
    worlds = worlds_of(capture.recordings)
    if not worlds and not any(host.test_file for host in capture.hosts):
        worlds = [lone_process(capture.recordings)]
    return Family(capture.recordings, [world for world in worlds if world.ranks], printed)


def analyse(capture: Capture, errors: LogErrors, text: str = "") -> CaptureAnalysis:
    """`errors` are those of the job's output. Below a test, `text` is the end of that output."""
    family = family_of(capture, Printed(errors.events, text))
    failure = _Search(capture, family, find_cause(errors)).find()

    circle = _main_circle(family, failure)
    quiet = None
    is_at_work = any(one.situation.states.at_work for one in family.current_circles)
    if is_at_work and capture.quiet_seconds >= QUIET_SECONDS:
        quiet = capture.quiet_seconds
    if quiet is None and (failure is None or failure.kind is Kind.STOPPED):
        for one in family.circles:
            one.situation = replace(one.situation, waits=_long_waits(one, family, capture))

    situation = circle.situation
    for shown in failure.situations if failure else ():
        if shown.states.ranks.keys() == circle.numbers:
            situation = shown
    world = family.world_of(failure.rank if failure else None)
    if failure:
        failure = replace(failure, situations=failure.situations or (situation,))
        failure = _with_open_op(failure, family).named(family.roster)
    return CaptureAnalysis(
        capture=capture,
        family=family,
        world=world or next(iter(circle.worlds), World({}, 0)),
        situation=situation,
        failure=failure,
        quiet_seconds=quiet,
    )


def _long_waits(circle: Circle, family: Family, capture: Capture) -> dict[int, Wait]:
    """In a job that shows life, most waits are only those of an ordinary step."""
    if capture.longest_silence < QUIET_SECONDS:
        return {}
    waits = {}
    for number, wait in circle.situation.waits.items():
        recording = family.recordings[number]
        now = recording.host.seen_until
        if wait.absent and now - recording.calls[-1].at >= QUIET_SECONDS:
            waits[number] = wait
    return waits


def _main_circle(family: Family, failure: Failure | None) -> Circle:
    for situation in failure.situations if failure else ():
        if circle := family.circle_of(min(situation.states.ranks, default=None)):
            return circle

    def interest(circle: Circle) -> tuple[bool, bool, bool, int]:
        situation = circle.situation
        is_amiss = situation.mismatch is not None or situation.as_difference() is not None
        is_at_work = bool(situation.states.at_work)
        return not circle.was_restarted, is_amiss, is_at_work, situation.states.size

    return max(reversed(family.circles), key=interest, default=Circle([], family.situation_of({})))


def _with_open_op(failure: Failure, family: Family) -> Failure:
    """The failure with the op in which the blamed rank is stuck."""
    state = family.states.get(failure.rank) if failure.rank is not None else None
    if state is None or not state.is_at_work or failure.called or not failure.kind.is_of_waiting:
        return failure
    op = process_states.with_ops(state, family.recordings[state.rank]).open_op(failure.location)
    if op is None:
        return failure
    return replace(failure, op=op, called=op.name)


class _Search:
    """The search for the cause of a job's failure.

    A job that is only quiet has no failure. It has hung only if `--stall` has said so.
    """

    def __init__(self, capture: Capture, family: Family, log_cause: Failure | None) -> None:
        """`log_cause` is the cause by the job's output alone."""
        self.capture = capture
        self.family = family
        self.log_cause = log_cause
        firsts = [family.number_of(host.state.first) for host in capture.hosts]
        self.firsts = [number for number in firsts if number is not None]
        self.leads = Leads(family, top=self.firsts)
        self.status = next(filter(None, (host.state.status for host in capture.hosts)), None)
        """That of the first host whose command has failed."""
        self.has_ended_well = all(host.state.status == 0 for host in capture.hosts)

    def find(self) -> Failure | None:
        found = self._best(self._failures_that_are_open())
        if found is None and self.capture.has_stalled:
            found = self._stall()
        if found is None and (stop := self._stop()):
            return stop
        if found is None or self._says_little(*found):
            passed = self._failures_that_were_passed(with_restarted=found is None)
            found = self._best(passed) or found
        if found is None:
            return self._end_of_the_command()
        cause, trail = found
        return with_the_rest(cause, trail, has_hung=self.capture.has_stalled)

    def _trail(self) -> Trail:
        return Trail(self.family, self.leads)

    def _best(self, failures: list[Failure]) -> tuple[Failure, Trail] | None:
        """The likeliest cause behind any of them."""
        followed = []
        for failure in failures:
            trail = self._trail()
            followed.append((trail.follow(failure), trail))
        return min(followed, key=lambda pair: self._rank_of_cause(*pair), default=None)

    def _rank_of_cause(self, cause: Failure, trail: Trail) -> tuple[bool, int, float]:
        return self._says_little(cause, trail), trail.distance(trail.end or cause), cause.at

    def _says_little(self, cause: Failure, trail: Trail) -> bool:
        """Whether it is the mere exit of a process that is no rank, or an echo in one."""
        if cause.rank is None or self.family.circle_of(cause.rank):
            return False
        return echoes.is_a_bare_exit(cause) or trail.distance(trail.end or cause) > 1

    def _failures_that_are_open(self) -> list[Failure]:
        trail = self._trail()
        open_leads = [lead for lead in self.leads if not self.leads.is_handled(lead)]
        open_leads = [lead for lead in open_leads if not self.leads.is_passed_over(lead)]
        of_ranks = [lead for lead in open_leads if self._counts_by_itself(lead.numbers)]
        failures = [lead.failure for lead in sorted(of_ranks, key=trail.weight)[:_MOST_FOLLOWED]]
        if self.has_ended_well and not failures:
            return []
        if self.status and not self.capture.terminations:
            # The command may be a shell script, which tells nothing but its status.
            first_failed = [lead for lead in self.leads if set(lead.numbers) & set(self.firsts)]
            if first_failed:
                failures += [lead.failure for lead in first_failed]
            else:
                fitting = [
                    one for one in open_leads if self.leads.may_have_given(one.numbers, self.status)
                ]
                failures += [lead.failure for lead in sorted(fitting, key=trail.weight)[:1]]
        best = self._best(failures)
        has_a_fault = best is not None and self._rank_of_cause(*best)[:2] == (False, 0)
        circle = self._circle_of_the_output()
        refined = self._with_what_else_tells(circle, may_have_vanished=not has_a_fault)
        if refined is None:
            return failures
        others = [one for one in failures if self.family.circle_of(_teller(one)) is not circle]
        return [*others, refined]

    def _counts_by_itself(self, numbers: Collection[int]) -> bool:
        """A rank's failure does, whatever the command's status, if it is a rank of this job."""
        for number in filter(self.family.circle_of, numbers):
            recording = self.family.recordings[number]
            job = recording.host.state
            if recording.process.began >= job.began and self.family.is_of_job(number, job.first):
                return True
        return False

    def _failures_that_were_passed(self, *, with_restarted: bool) -> list[Failure]:
        """A script may go on after a launcher has failed, or a launcher may restart its ranks."""
        failures = []
        for circle in self.family.circles:
            if circle.was_restarted and not (with_restarted and self.status):
                continue
            if self._counts_by_itself(circle.numbers) and (failure := diagnose(circle.situation)):
                failures.append(failure)
        return sorted(failures, key=lambda failure: failure.at)[-1:]

    def _stall(self) -> tuple[Failure, Trail]:
        clock = RankStates(
            ranks={},
            stalled_after=self.capture.quiet_seconds,
            has_stalled_in_a_cycle=any(end.is_a_cycle for end in self.capture.terminations),
        )
        trail, circle = self._trail(), _main_circle(self.family, None)
        hangs = HangTrail(trail, clock)
        # Only where no rank waits for another can a process that is no rank be what keeps them.
        cause = hangs.stuck_ranks() or hangs.behind_a_wait(None)
        if cause is None:
            cause = hangs.follow_hang(hangs.hang_of_circle(circle))
        return cause, trail

    def _circle_of_the_output(self) -> Circle:
        """That in which a rank has failed or gone, for the job's output to tell more of."""
        current = self.family.current_circles
        circles = [circle for circle in current if self._counts_by_itself(circle.numbers)]
        failed = [circle for circle in circles if circle.situation.failures]
        unfinished = [one for one in circles if not all(w.has_finished for w in one.worlds)]
        return next(iter(failed + unfinished), _main_circle(self.family, None))

    def _with_what_else_tells(self, circle: Circle, *, may_have_vanished: bool) -> Failure | None:
        """The circle's failure, if the job's output or a rank that has vanished adds to it."""
        capture, situation = self.capture, circle.situation
        printed = self._printed_failures(circle)
        if capture.has_stalled:  # a job prints lost connections that it has got over
            printed = [failure for failure in printed if failure.kind is not Kind.PEER_LOST]
        failures = [*situation.failures.values(), *printed]
        has_only_lost_peers = all(
            failure.is_collateral and not failure.is_a_timeout for failure in failures
        )
        # A launcher ends the other ranks after a stall or a signal, and those vanish too.
        if failures:
            may_have_vanished &= has_only_lost_peers and not capture.has_stalled
        elif self._stop() is not None:
            may_have_vanished &= capture.is_live or bool(capture.terminations)
        if may_have_vanished and (vanished := self._vanished_rank(situation)):
            ranks = {**situation.states.ranks, vanished.rank: vanished}
            situation = self.family.situation_of(ranks, situation.states.missing)
        elif not printed:
            return None
        return diagnose(situation, printed)

    def _printed_failures(self, circle: Circle) -> list[Failure]:
        """The cause in the job's output, if it is a fault that the ranks' own records lack."""
        cause, situation = self.log_cause, circle.situation
        if cause is None or cause.kind is Kind.STOPPED:
            return []
        if cause.rank is not None and circle.worlds:
            numbers = self.family.numbers_in[circle.worlds[0]]
            is_clear = self.family.has_one_world and cause.rank < len(numbers)
            cause = replace(cause, rank=numbers[cause.rank] if is_clear else None)
        elif cause.rank is not None and self.family.recordings:
            # It is a rank that was not recorded, and the numbers here are those of other processes.
            cause = replace(cause, rank=self.family.number_for_unseen_rank(cause.rank))
        if cause.rank in situation.failures:
            return []
        has_own_fault = not all(failure.is_collateral for failure in situation.failures.values())
        if cause.rank is None and has_own_fault:
            return []
        # A job prints errors that it has handled, and an earlier run has printed its own.
        recordings = self.family.recordings
        suspects = [recordings[own] for own in circle.numbers if cause.rank in (own, None)]
        has_one_died = any(suspect.gone_at and not suspect.has_finished for suspect in suspects)
        if cause.kind.is_collateral or cause.kind.loses_context:
            counts = has_one_died or not any(world.earlier_run for world in circle.worlds)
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
        if any(recording.was_interrupted for recording in self._last_ranks()):
            return replace(stop, signal="SIGINT", message="KeyboardInterrupt")
        for termination in self.capture.terminations:
            if termination.signal:
                return replace(
                    stop, signal=termination.signal, message=f"it got {termination.signal}"
                )
        if self.log_cause and self.log_cause.kind is Kind.STOPPED:
            return replace(stop, signal=self.log_cause.signal, message=self.log_cause.message)
        return None

    def _last_ranks(self) -> list[Recording]:
        worlds = self.family.current_worlds
        return [recording for world in worlds for recording in world.ranks.values()]

    def _vanished_rank(self, situation: Situation) -> RankState | None:
        """The one rank that was gone first, if it has left no word."""
        ends = {}
        for rank in situation.states.ranks:
            recording = self.family.recordings[rank]
            if rank not in situation.failures and not recording.was_ended:
                ends[rank] = recording.ended_at or math.inf
        earliest = min(ends.values(), default=math.inf)
        first = [rank for rank, at in ends.items() if at == earliest]
        if earliest == math.inf or len(first) > 1:
            return None
        [rank] = first
        recording = self.family.recordings[rank]
        if (
            recording.ending
            or recording.has_finished
            or recording.flaw
            or self._has_a_launcher_ended(recording)
        ):
            return None
        awaited = blame.assign(Failure(Kind.HANG, None), situation).rank
        if rank in situation.waits and awaited not in (None, rank):
            return None  # it was waiting itself, and a launcher has ended it
        status = recording.exit_code
        if len(self.capture.recordings) == 1:  # so it is the job's own process
            status = self.capture.hosts[0].state.status
        state = process_states.with_ops(situation.states.ranks[rank], recording)
        return process_states.as_vanished(state, recording, status)

    def _has_a_launcher_ended(self, recording: Recording) -> bool:
        if self.log_cause is None:
            return False
        if self.log_cause.kind is Kind.STOPPED:
            return True
        pid = re.escape(recording.pid)
        return any(re.search(rf"\b{pid}\b.*SIGTERM", echo.text) for echo in self.log_cause.echoes)

    def _end_of_the_command(self) -> Failure | None:
        """The job has failed, though none of its processes is known to have."""
        capture = self.capture
        status = self.status
        if status is None:
            return None
        is_alone = len(capture.recordings) == 1 and self.family.circle_of(0) is not None
        if status > 0 and not is_alone:
            return None
        how = reading.describe_status(status)
        return Failure(
            Kind.CRASH,
            0 if is_alone else None,
            message=f"the job's command ended with {how}",
            signal=how if status < 0 else None,
        )


def _teller(failure: Failure) -> int | None:
    """A process of the circle that has this failure, even if no rank is blamed."""
    if failure.rank is None:
        return failure.seen_by
    return failure.rank
