"""All that is known of each rank at one moment. A live rank and a capture both give it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from pytest_cudarepro._facts.raised import Chain
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._facts.stacks import Stacks

if TYPE_CHECKING:  # a rank imports this module, and has no use for msgspec
    from pytest_cudarepro._facts.calls import Call, Membership, Op

A_MOMENT_SECONDS = 0.25
"""The age of a call up to which its rank `is_making_calls`."""


class Progress(Enum):
    """How far a rank has got, in the words of a report."""

    RUNNING = "still running"
    ENDED = "ended"
    """Its launcher has ended it, so it would have gone on."""
    LAST_SEEN = "last seen"
    """Its capture breaks off."""
    FINISHED = "finished"
    GAVE_UP = "gave up"
    """It has failed, skipped or rejected an example, and will make no more calls."""


@dataclass(frozen=True, kw_only=True)
class Death:
    """The end of a process that should have gone on."""

    status: int | None
    """The exit code, or minus the signal. None if nobody saw it."""
    at: float = math.inf
    ran_out_of_memory: bool = False
    """Linux has killed a process of this job for lack of memory."""


@dataclass(frozen=True, kw_only=True)
class RankState:
    """What one rank has called, where it stands, and how it has ended."""

    rank: int
    """Its number, which `roster.py` explains."""
    progress: Progress
    stacks: Stacks = field(default_factory=Stacks)

    calls: Sequence[Call] = ()
    """Its last collectives, sends and receives, as the watcher has recorded them."""
    refused_calls: Sequence[Call] = ()
    """Those that never reached a peer, as the backend raised an error. They are not in `calls`."""
    memberships: Sequence[Membership] = ()
    """The last worlds that it has joined, and the groups that it shares with others."""
    has_all_calls: bool = True
    """False if its recording is damaged or was turned off, so that it may have made later calls."""
    pending_calls: Sequence[Call] | None = None
    """Those that torch's flight recorder, if it was asked, has not seen finish, by its numbers."""
    is_making_calls: bool = False
    """It has made a call a moment ago."""
    open_ops: Sequence[Op] = ()
    """The ops that its threads have begun and not finished, if ops were recorded."""
    failed_ops: Mapping[int, Op] = field(default_factory=dict)
    """The ops that have raised, by the position that `Raised.op` names."""

    errors: Sequence[Chain] = ()
    """The exceptions with which it has failed, oldest first."""
    failed_at: float = 0.0
    found_dead: Sequence[int] = ()
    """The ranks that were dead already when it failed."""
    refusal: str | None = None
    """Why it could not run the test at all."""
    death: Death | None = None
    output: str = ""
    report: Any = None
    """The `Report` with its traceback, which the diagnosis only passes on."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """Its CUDA, NCCL and torch settings."""
    has_current_variables: bool = True
    """False if they are known only as they were at its start."""
    hash_seed: str = ""

    @property
    def is_at_work(self) -> bool:
        return self.progress not in (Progress.FINISHED, Progress.GAVE_UP)

    @property
    def has_finished(self) -> bool:
        return self.progress is Progress.FINISHED

    def open_op(self, where: str | None) -> Op | None:
        """The op that it is in at this line. Its other threads may be in ops too."""
        for op in reversed(self.open_ops):
            if where is None or op.where in (where, None):
                return op
        return None


@dataclass(frozen=True, kw_only=True)
class RankStates:
    """The ranks of one test or job, and what whoever watched them knows besides."""

    ranks: Mapping[int, RankState]
    missing: Sequence[int] = ()
    """The ranks of which a capture has nothing."""
    timed_out_after: float | None = None
    """The test's limit, if its time has run out."""
    stalled_after: float | None = None
    """For how long the job had been quiet, if it was ended for that."""
    has_stalled_in_a_cycle: bool = False
    """It was ended because some ranks waited for each other that long, while others went on."""
    departed: Mapping[int, int] = field(default_factory=dict)
    """The status of each rank that has died, and that the test has allowed to."""
    has_one_clock: bool = True
    file_name: str | None = None
    """The test's file, which a headline names where no line is known."""
    seed: int | None = None
    roster: Roster = field(default_factory=Roster)

    @property
    def is_of_a_test(self) -> bool:
        return self.file_name is not None

    @property
    def have_hung(self) -> bool:
        return self.timed_out_after is not None or self.stalled_after is not None

    @property
    def at_work(self) -> list[RankState]:
        return [state for state in self.ranks.values() if state.is_at_work]

    @property
    def standing_still(self) -> set[int]:
        """The ranks that have not made a call a moment ago."""
        return {rank for rank, state in self.ranks.items() if not state.is_making_calls}

    @property
    def all_go_on(self) -> bool:
        """Then a rank that waits has only been caught in an ordinary step."""
        return all(state.is_making_calls for state in self.at_work)

    @property
    def size(self) -> int:
        return len(self.ranks) + len(self.missing)
