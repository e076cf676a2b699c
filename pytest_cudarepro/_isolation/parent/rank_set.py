"""The ranks of one test, driven step by step from the parent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_cudarepro._isolation.parent.peer_deadline import (
    GRACE_SECONDS,
    PeerDeadline,
    StopReason,
    Weigh,
)
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.rank_link import Hosts, RankLink, RankStage
from pytest_cudarepro._isolation.protocol import excuses, stacks
from pytest_cudarepro._isolation.protocol.messages import (
    Call,
    HangUp,
    Join,
    LiveText,
    Quit,
    Refused,
    SetUp,
    TearDown,
    TerminalGrant,
    WantTerminal,
)
from pytest_cudarepro._isolation.protocol.outcome import HarnessError, RankOutcome, Step
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._util.unpatched import os, time

_TICK_SECONDS = 0.5
_QUICK_SECONDS = 0.01
"""Most steps end within this time. Weighing each answer meanwhile takes a core from the ranks."""
_DYING_SECONDS = 60.0
"""For a core dump, or for the driver to take back a dead rank's GPU memory."""


@dataclass(frozen=True)
class ParentServices:
    """What a set of ranks needs from the rest of the parent."""

    stdin: Callable[[], AbstractContextManager[int]]
    tick: Callable[[], None]
    startup_seconds: float
    show: Callable[[LiveText, int | None], None]
    """It gets the rank too, unless the test has no group."""


class RankSet:
    def __init__(self, hosts: Hosts, services: ParentServices, spec: RankSpec) -> None:
        self.members = hosts.ranks
        self.departed: dict[int, int] = {}
        """The status of each rank that has died, and that the test has allowed to."""
        self._hosts = hosts
        self._services = services
        self._is_group = spec.has_peers
        self._may_die = spec.may_die
        self._may_exit_with = spec.may_exit_with
        self._has_started = False
        self._is_winding_up = False
        """Whether a launched rank that had finished this step would go on to its exit."""
        self._hung_up: set[int] = set()
        self._debugging: RankLink | None = None
        self._last_alarm = -math.inf
        self._closed = False

    @property
    def is_whole(self) -> bool:
        if not self._closed:
            with suppress(HarnessError):
                self._pump(0)
                return all(rank.is_running or self._may_have_ended(rank) for rank in self.members)
        return False

    @property
    def pids_to_watch(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self._hosts.pids.items() if rank not in self._may_die}

    def wait_until_ready(self) -> Step:
        step = self.gather(self._services.startup_seconds, lambda _: StopReason.FAILURE)
        self._has_started = True
        return step

    def log_to(self, folder: Path) -> None:
        for rank in self.members:
            assert isinstance(rank, RankHandle), "ranks on several hosts are never reused"
            rank.log_to(folder)

    def order_set_up(self, order: SetUp) -> None:
        self._debugging = None
        self.order(replace(order, pids=self.pids_to_watch))

    def order(self, order: object) -> None:
        self._is_winding_up = isinstance(order, Call | TearDown)
        for rank in self.members:
            rank.order(order)

    def stand_by(self, seconds: float) -> None:
        self._wait_for(lambda: False, seconds)

    def close(self) -> None:
        """Return once the ranks, and all that they started, are gone."""
        if not self._closed:
            self._closed = True
            self._hosts.close()

    def gather(
        self, seconds: float, weigh: Weigh, grace: float = GRACE_SECONDS, leaving: bool = False
    ) -> Step:
        """Every remaining rank's answer to its last order. Stuck ranks are ended."""
        ranks = [rank for rank in self.members if rank.state is not RankStage.DISMISSED]
        began = before = time.monotonic()
        deadline, with_survivors = (
            PeerDeadline(began, seconds, grace),
            PeerDeadline(began, seconds, grace),
        )
        weighed: set[tuple[int, bool]] = set()
        timed_out = joined = stood = False
        if not leaving:
            quick = min(_QUICK_SECONDS, seconds)
            self._wait_for(lambda: all(r.has_replied or not r.is_running for r in ranks), quick)
        while True:
            outcomes = list(self._of_those_that_count(ranks, leaving))
            stuck = [self.members[each.rank] for each in outcomes if each.stuck]
            now = time.monotonic()
            if stood:
                deadline.stand_still(now - before)
            before, stood = now, self._clock_stands(stuck, now - began)
            if not (stuck or any(rank.may_yet_abort() for rank in ranks)):
                break
            for each in outcomes:
                news = each.rank, each.status is None
                if (each.broke or each.rejected or each.skipped) and news not in weighed:
                    weighed.add(news)
                    rank = self.members[each.rank]
                    alarm, trouble = rank.alarm_at, weigh(rank.with_evidence(each))
                    is_overdue = trouble is StopReason.TIMED_OUT and alarm > began
                    deadline.note(trouble, alarm if is_overdue else now)
            if stuck and not stood and not self._awaits_a_death(outcomes, now - deadline.limit):
                if now >= deadline.limit:
                    timed_out = deadline.would_be_a_timeout
                    break
                if now >= deadline.next_look:
                    look = self._look_at(stuck)
                    is_settled = deadline.only_wait(look, time.monotonic())
                    if is_settled and deadline.is_excusing:
                        is_settled = excuses.cover(look, outcomes)
                    if not joined and self._offer_to_join(outcomes, look):
                        joined = True
                    elif is_settled and all(rank.outcome().stuck for rank in stuck):
                        break
                    continue
                if self.departed and self._is_winding_up:
                    self._free_survivors(outcomes, stuck, with_survivors)
            self._pump(min(max(min(deadline.limit, deadline.next_look) - now, 0.01), _TICK_SECONDS))
            self._services.tick()
        step = self._conclude(
            Step(tuple(outcomes), seconds=deadline.seconds_used(now), departed=dict(self.departed))
        )
        unfinished = [each for each in step.ranks if each.stuck]
        if deadline.is_excusing and excuses.cover(unfinished, step.ranks):
            return step
        return replace(step, timed_out_after=seconds) if timed_out else step

    def _of_those_that_count(self, ranks: list[RankLink], leaving: bool) -> Iterator[RankOutcome]:
        for rank in ranks:
            outcome = rank.outcome(leaving=leaving)
            if self._has_started and outcome.status is not None and self._may_have_ended(rank):
                self.departed[rank.index] = outcome.status
                rank.dismiss()
                if outcome.report and outcome.report.failed:  # its death does not take that back
                    yield replace(outcome, status=None)
            else:
                yield outcome

    def _may_have_ended(self, rank: RankLink) -> bool:
        return rank.index in self._may_die or rank.outcome().status in self._may_exit_with

    def _clock_stands(self, stuck: list[RankLink], elapsed: float) -> bool:
        """It does while a user thinks in the debugger, and while NCCL connects in set-up."""
        connecting = len(stuck) == len(self.members) and all(
            rank.state is RankStage.CONNECTING for rank in stuck
        )
        return self._debugging in stuck or (connecting and elapsed < self._services.startup_seconds)

    def _awaits_a_death(self, outcomes: list[RankOutcome], overdue: float) -> bool:
        """A rank that is dying is not stuck, and how it dies may be the cause."""
        gone = {rank for each in outcomes if each.report for rank in each.report.gone}
        return any(self.members[each.rank].may_yet_abort() for each in outcomes) or (
            overdue < min(_DYING_SECONDS, self._services.startup_seconds)
            and any(
                each.stuck and (each.rank in gone or each.died_at < math.inf) for each in outcomes
            )
        )

    def _offer_to_join(self, outcomes: list[RankOutcome], look: list[RankOutcome]) -> bool:
        """Ranks that skipped before making the group would keep their peers from the test."""
        skipped = [each for each in outcomes if each.skipped]
        is_due = len(skipped) + len(look) == len(self.members) and all(
            map(stacks.is_making_group, look)
        )
        for each in skipped if is_due else ():
            self.members[each.rank].send(Join())
        return is_due

    def _free_survivors(
        self, outcomes: list[RankOutcome], stuck: list[RankLink], deadline: PeerDeadline
    ) -> None:
        """Some survivors of a death learn of it only when those that have noticed it exit."""
        finished = {each.rank for each in outcomes if each.report} - self._hung_up
        if finished:
            deadline.note(StopReason.EXCUSED, time.monotonic())
            if self._hung_up or deadline.only_wait(self._look_at(stuck), time.monotonic()):
                self._hung_up |= finished
                for rank in finished:
                    self.members[rank].send(HangUp())

    def _look_at(self, ranks: list[RankLink]) -> list[RankOutcome]:
        """Where they are, without the signal that a full dump needs."""
        self._inspect(ranks, with_frames=False)
        return [
            replace(
                rank.outcome(),
                snapshot=rank.snapshot,
                stacks=rank.snapshot.stack if rank.snapshot else "",
            )
            for rank in ranks
        ]

    def _inspect(
        self, ranks: list[RankLink], seconds: float = 0.5, with_frames: bool = True
    ) -> None:
        for rank in ranks:
            rank.inspect(with_frames=with_frames)
        # A rank that holds the GIL never answers.
        self._wait_for(lambda: all(rank.snapshot or not rank.is_running for rank in ranks), seconds)

    def _conclude(self, step: Step) -> Step:
        self._pump(0)  # what a rank wrote before it answered
        if not any(each.stuck or each.broke for each in step.ranks):
            return step
        # The outcomes are fixed by now: taking a stack can itself upset a rank.
        step = replace(step, ranks=tuple(self._with_evidence(step.ranks)))
        for outcome in step.ranks:
            rank = self.members[outcome.rank]
            if outcome.stuck:
                rank.kill()
            if outcome.stuck or outcome.status is not None or isinstance(outcome.reply, Refused):
                rank.dismiss()
        return step

    def _with_evidence(self, outcomes: Sequence[RankOutcome]) -> list[RankOutcome]:
        stuck = [self.members[outcome.rank] for outcome in outcomes if outcome.stuck]
        for rank in stuck:
            rank.dump_stacks()
        self._wait_for(lambda: all(rank.stack_bytes or not rank.is_running for rank in stuck), 2.0)
        # A dump has no last line to wait for, so wait until it stops growing.
        sizes = None
        while stuck and sizes != (sizes := [rank.stack_bytes for rank in stuck]):
            self._wait_for(lambda: False, 0.02)
        self._inspect(self._inspectable)
        return [self.members[outcome.rank].with_evidence(outcome) for outcome in outcomes]

    @property
    def _inspectable(self) -> list[RankLink]:
        return [rank for rank in self.members if rank.is_running and self._is_group]

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._pump(left)

    def _pump(self, seconds: float) -> None:
        self._hosts.wait(seconds)
        for rank in self.members:
            for request in rank.poll():
                self._answer(rank, request)
        # Once the watchdog has aborted a rank, it can no longer say what it waited in.
        if (alarm := max(rank.alarm_at for rank in self.members)) > self._last_alarm:
            self._last_alarm = alarm
            self._inspect(self._inspectable, 0)

    def _answer(self, rank: RankLink, request: object) -> None:
        if isinstance(request, LiveText):
            self._services.show(request, rank.index if self._is_group else None)
        elif isinstance(request, WantTerminal):
            self._lend_terminal(rank)
        elif isinstance(request, Quit):
            pytest.exit(request.reason, request.returncode)

    def _lend_terminal(self, rank: RankLink) -> None:
        if self._debugging and self._debugging is not rank:
            rank.send(TerminalGrant(f"rank {self._debugging.index} has it", taken=True))
            return
        with self._services.stdin() as stdin:
            if os.isatty(stdin):
                self._debugging = rank
                rank.send(TerminalGrant(), [stdin, 1])
            else:
                rank.send(
                    TerminalGrant("pytest is not reading from a terminal, or runs under xdist")
                )
