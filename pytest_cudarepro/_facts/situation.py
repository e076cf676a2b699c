"""How the ranks stand to each other: who waits for whom, and whose calls do not fit together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankStates
from pytest_cudarepro._facts.roster import Roster

if TYPE_CHECKING:
    from pytest_cudarepro._facts.calls import Call
    from pytest_cudarepro._facts.failure import Failure


@dataclass(frozen=True, kw_only=True)
class Wait:
    """What one rank waits in."""

    name: str
    call: Call | None = None
    """None where only its stack or its error tells, as for `new_group`."""
    absent: frozenset[int] = frozenset()
    """The ranks that have not made the call. Empty if all have, or if that is not known."""
    is_lined_up: bool = False
    """The call is one of the watcher's, so its number can be compared with other ranks' calls."""


@dataclass(frozen=True)
class Mismatch:
    """The first place at which the ranks' calls do not fit together."""

    calls: Mapping[int, Call]
    absent: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """For each rank, those that have not made its call. Empty if the calls met and do not fit."""
    culprit: int | None = None
    can_complete: bool = False
    """They differ only in dtype or reduction, which gives a wrong result and need not hang."""

    @property
    def is_a_mismatch(self) -> bool:
        return not self.absent


@dataclass(frozen=True, kw_only=True)
class Situation:
    """The states of the ranks, with what follows from comparing them. Each mapping is by rank."""

    states: RankStates
    failures: Mapping[int, Failure]
    """How each rank has failed by itself, before any is blamed."""
    waits: Mapping[int, Wait]
    mismatch: Mismatch | None

    @property
    def roster(self) -> Roster:
        return self.states.roster

    def line_of(self, rank: int) -> str | None:
        """Where a rank has failed or stands. NCCL blocks late, so its call's line comes first."""
        wait = self.waits.get(rank)
        if wait and wait.call and wait.call.where:
            return wait.call.where
        state = self.states.ranks[rank]
        if rank in self.failures and not state.is_at_work:
            return self.failures[rank].line
        return state.stacks.where

    def as_difference(self, culprit: int | None = None) -> Mismatch | None:
        """The calls in which ranks wait for others that have not made them, if there are any."""
        calls = {rank: wait.call for rank, wait in self.waits.items() if wait.call and wait.absent}
        if not calls:
            return None
        return Mismatch(calls, {rank: self.waits[rank].absent for rank in calls}, culprit)

    def first_difference(self, failure: Failure | None) -> Mismatch | None:
        """The one to show: the failure's cause, or else any calls that do not fit, or any waits."""
        if failure and failure.difference:
            return failure.difference
        if self.mismatch or (failure and failure.kind is not Kind.STOPPED):
            return self.mismatch
        return self.as_difference()
