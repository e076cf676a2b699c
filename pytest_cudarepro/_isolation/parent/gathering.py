"""Waiting for the ranks' answers to one order, and deciding when to give up on the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._diagnosis import excuses
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._isolation.parent.outcome import Evidence, RankOutcome, Step, states_of
from pytest_cudarepro._isolation.parent.peer_deadline import (
    GRACE_SECONDS,
    PeerDeadline,
    StopReason,
    Weigh,
)
from pytest_cudarepro._isolation.parent.rank_link import RankLink, RankStage
from pytest_cudarepro._isolation.parent.rank_set import RankSet
from pytest_cudarepro._isolation.protocol.messages import HangUp, Join, Refused
from pytest_cudarepro._util.unpatched import time

_TICK_SECONDS, _SHORTEST_TICK_SECONDS = 0.5, 0.01
_QUICK_SECONDS = 0.01
"""Most steps end within this time. Weighing each answer meanwhile takes a core from the ranks."""
_DYING_SECONDS = 60.0
"""For a core dump, or for the driver to take back a dead rank's GPU memory."""
_DUMP_SECONDS = 2.0


class Gathering:
    """One wait for every remaining rank's answer to its last order. It decides every timeout.

    `run` returns in one of three ways:

    1. Every rank has answered or died.
    2. The `PeerDeadline` has passed. That is a timeout, unless a rank has failed before.
    3. A rank has stopped, and the others have since done nothing but wait for it.

    The deadline does not pass while a rank is dying, since how it dies may be the cause, and its
    clock stands for a debugger. If the step has gone wrong, each rank's state is then gathered, and
    the ranks that are stuck are ended.
    """

    def __init__(
        self,
        ranks: RankSet,
        *,
        test_file: Path,
        seconds: float,
        weigh: Weigh,
        grace: float = GRACE_SECONDS,
        leaving: bool = False,
        on_trouble: Callable[[bool], None] | None = None,
    ) -> None:
        """`weigh` says why a rank has stopped. Ranks that are `leaving` answer by their exit.

        `on_trouble` is called before any rank is ended, and is told whether one is stuck.
        """
        self._on_trouble = on_trouble
        self._set = ranks
        self._ranks = [rank for rank in ranks.members if rank.state is not RankStage.DISMISSED]
        self._test_file = test_file
        self._seconds = seconds
        self._weigh = weigh
        self._leaving = leaving
        self._began = time.monotonic()
        self._deadline = PeerDeadline(self._began, seconds, grace)
        self._deadline_of_survivors = PeerDeadline(self._began, seconds, grace)
        self._weighed: set[tuple[int, bool]] = set()
        self._has_offered_to_join = False
        self._has_timed_out = False

    def run(self) -> Step:
        outcomes, ended_at = self._wait()
        self._set.pump(0)  # what a rank wrote before it answered
        if any(outcome.stuck or outcome.broke for outcome in outcomes):
            # The outcomes are fixed by now: taking a stack can itself upset a rank.
            outcomes = self._with_all_evidence(outcomes)
            if self._on_trouble:
                self._on_trouble(any(outcome.stuck for outcome in outcomes))
            self._end_the_unfit(outcomes)
        step = Step(
            tuple(outcomes),
            seconds=self._deadline.seconds_used(ended_at),
            departed=dict(self._set.departed),
        )
        if not self._has_timed_out:
            return step
        if self._deadline.is_excusing and excuses.cover(states_of(outcomes)):
            return step
        return replace(step, timed_out_after=self._seconds)

    def _wait(self) -> tuple[list[RankOutcome], float]:
        """The outcomes, and the time at which they were taken."""
        deadline = self._deadline
        if not self._leaving:
            self._set.wait_for(self._have_all_answered, min(_QUICK_SECONDS, self._seconds))
        before, clock_stands = self._began, False
        while True:
            outcomes = self._outcomes()
            stuck = [self._link(outcome) for outcome in outcomes if outcome.stuck]
            now = time.monotonic()
            if clock_stands:
                deadline.stand_still(now - before)
            before, clock_stands = now, self._does_the_clock_stand(stuck, now)
            if not stuck and not any(rank.may_yet_abort() for rank in self._ranks):
                return outcomes, now
            self._note_stops(outcomes, now)
            if stuck and not clock_stands and not self._awaits_a_death(outcomes, now):
                if now >= deadline.limit:
                    self._has_timed_out = deadline.would_be_a_timeout
                    return outcomes, now
                if now >= deadline.next_look:
                    if self._is_settled(outcomes, stuck):
                        return outcomes, now
                    continue
                if self._set.departed and self._set.is_winding_up:
                    self._free_survivors(outcomes, stuck)
            seconds = min(deadline.limit, deadline.next_look) - now
            self._set.pump(min(max(seconds, _SHORTEST_TICK_SECONDS), _TICK_SECONDS))
            self._set.services.tick()

    def _link(self, outcome: RankOutcome) -> RankLink:
        return self._set.members[outcome.rank]

    def _have_all_answered(self) -> bool:
        return all(rank.has_replied or not rank.is_running for rank in self._ranks)

    def _outcomes(self) -> list[RankOutcome]:
        """Those that count. A rank that has died with the test's leave has none."""
        outcomes = []
        for rank in self._ranks:
            outcome = rank.outcome(leaving=self._leaving)
            status = outcome.status
            if status is None or not (self._set.has_started and self._set.may_have_ended(rank)):
                outcomes.append(outcome)
                continue
            self._set.departed[rank.index] = status
            rank.dismiss()
            if outcome.report and outcome.report.failed:  # its death does not take that back
                outcomes.append(replace(outcome, status=None))
        return outcomes

    def _does_the_clock_stand(self, stuck: Sequence[RankLink], now: float) -> bool:
        """It does while a user thinks in the debugger, and while NCCL connects in set-up."""
        if self._set.debugging in stuck:
            return True
        connecting = [rank for rank in stuck if rank.state is RankStage.CONNECTING]
        is_starting = now - self._began < self._set.services.startup_seconds
        return len(connecting) == len(self._set.members) and is_starting

    def _note_stops(self, outcomes: Sequence[RankOutcome], now: float) -> None:
        """Each rank is weighed when it stops, and again if it then dies."""
        for outcome in outcomes:
            news = outcome.rank, outcome.status is None
            if not outcome.left_early or news in self._weighed:
                continue
            self._weighed.add(news)
            alarm = self._link(outcome).alarm_at
            state = self._with_evidence(outcome).state
            assert state is not None
            reason = self._weigh(state)
            if reason is StopReason.TIMED_OUT and alarm > self._began:
                self._deadline.note(reason, alarm)  # it has been overdue since its watchdog's alarm
            else:
                self._deadline.note(reason, now)

    def _awaits_a_death(self, outcomes: Sequence[RankOutcome], now: float) -> bool:
        """A rank that is dying is not stuck, and how it dies may be the cause."""
        if any(self._link(outcome).may_yet_abort() for outcome in outcomes):
            return True
        overdue = now - self._deadline.limit
        if overdue >= min(_DYING_SECONDS, self._set.services.startup_seconds):
            return False
        found_dead = {
            rank for outcome in outcomes if outcome.report for rank in outcome.report.gone
        }
        stuck = [outcome for outcome in outcomes if outcome.stuck]
        return any(outcome.rank in found_dead or outcome.died_at < math.inf for outcome in stuck)

    def _is_settled(self, outcomes: Sequence[RankOutcome], stuck: Sequence[RankLink]) -> bool:
        """Whether the stuck ranks only wait for those that have stopped."""
        states = self._look_at(outcomes, stuck)
        is_settled = self._deadline.only_wait(states, time.monotonic())
        if is_settled and self._deadline.is_excusing:
            is_settled = excuses.cover(states)
        if not self._has_offered_to_join and self._offer_to_join(outcomes, states):
            self._has_offered_to_join = True
            return False
        return is_settled and all(rank.outcome().stuck for rank in stuck)

    def _offer_to_join(self, outcomes: Sequence[RankOutcome], states: dict[int, RankState]) -> bool:
        """Ranks that skipped before making the group would keep their peers from the test."""
        skipped = [outcome for outcome in outcomes if outcome.skipped]
        making_it = [state for state in states.values() if state.stacks.is_making_group]
        if len(skipped) + len(making_it) != len(self._set.members):
            return False
        for outcome in skipped:
            self._link(outcome).send(Join())
        return True

    def _free_survivors(self, outcomes: Sequence[RankOutcome], stuck: Sequence[RankLink]) -> None:
        """Some survivors of a death learn of it only when those that have noticed it exit."""
        hung_up, deadline = self._set.hung_up, self._deadline_of_survivors
        finished = {outcome.rank for outcome in outcomes if outcome.report} - hung_up
        if not finished:
            return
        deadline.note(StopReason.EXCUSED, time.monotonic())
        if hung_up or deadline.only_wait(self._look_at(outcomes, stuck), time.monotonic()):
            hung_up |= finished
            for rank in finished:
                self._set.members[rank].send(HangUp())

    def _look_at(
        self, outcomes: Sequence[RankOutcome], stuck: Sequence[RankLink]
    ) -> dict[int, RankState]:
        """Where the ranks are, without the signal that a full dump needs."""
        self._set.inspect(stuck, with_frames=False)
        return states_of(map(self._with_evidence, outcomes))

    def _with_evidence(self, outcome: RankOutcome) -> RankOutcome:
        rank = self._link(outcome)
        evidence = rank.evidence()  # on another host, this also brings its latest snapshot
        return outcome.with_evidence(evidence, rank.snapshot, self._test_file)

    def _with_all_evidence(self, outcomes: Sequence[RankOutcome]) -> list[RankOutcome]:
        if all(outcome.has_survived for outcome in outcomes):  # no report will rest on this step
            return [
                outcome.with_evidence(Evidence(), None, self._test_file) for outcome in outcomes
            ]
        stuck = [self._link(outcome) for outcome in outcomes if outcome.stuck]
        for rank in stuck:
            rank.dump_stacks()

        def have_all_begun() -> bool:
            return all(rank.stack_bytes or not rank.is_running for rank in stuck)

        self._set.wait_for(have_all_begun, _DUMP_SECONDS)
        # A dump has no last line to wait for, so wait until it stops growing.
        while stuck:
            sizes = [rank.stack_bytes for rank in stuck]
            self._set.stand_by(0.02)
            if sizes == [rank.stack_bytes for rank in stuck]:
                break
        self._set.inspect(self._set.inspectable, with_frames=True)
        return list(map(self._with_evidence, outcomes))

    def _end_the_unfit(self, outcomes: Sequence[RankOutcome]) -> None:
        for outcome in outcomes:
            rank = self._link(outcome)
            if outcome.stuck:
                rank.kill()
            if outcome.stuck or outcome.status is not None or isinstance(outcome.reply, Refused):
                rank.dismiss()
