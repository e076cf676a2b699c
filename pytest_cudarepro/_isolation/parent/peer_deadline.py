"""How long to wait for the other ranks, once one has stopped."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto

from pytest_cudarepro._diagnosis import excuses
from pytest_cudarepro._facts.rank_state import RankState

GRACE_SECONDS = 1.0


class StopReason(Enum):
    """Why a rank has stopped before its peers."""

    FAILURE = auto()
    """It fails the test, whatever the others do."""
    EXCUSED = auto()
    """A skip, an xfail, a rejected example or a repro's bug. It must not cover another failure."""
    TIMED_OUT = auto()
    """It waited in vain for a peer, which may be about to say why."""
    LOST_A_PEER = auto()
    """A peer has closed its connections, and is likely to be on its way to an error."""


Weigh = Callable[[RankState], StopReason]
_SECONDS_FOR_THE_CAUSE = {StopReason.TIMED_OUT: 2.0, StopReason.LOST_A_PEER: 30.0}
_FIRST_LOOK_SECONDS, _LONGEST_GAP_SECONDS = 0.05, 0.25


class PeerDeadline:
    """The moment at which the parent gives up on the ranks that have not finished one step.

    At first it is the test's own timeout. Each rank that stops is `note`d, and moves the `limit`:

    - After a failure, the others have only the grace time.
    - After an excuse, they keep the test's time, as they may yet fail by themselves.
    - After a timeout or a lost peer, they have a while to show the cause.

    Unless there is a failure, the parent also looks at them from `next_look` on, and may give up
    early once they `only_wait`.
    """

    def __init__(self, now: float, seconds: float, grace: float) -> None:
        self.next_look = math.inf
        self._deadline = now + seconds
        self._seconds = seconds
        self._grace = grace
        self._since: dict[StopReason, float] = {}
        self._last_seen: object = None
        self._unchanged_since = now

    @property
    def is_excusing(self) -> bool:
        return StopReason.EXCUSED in self._since and StopReason.FAILURE not in self._since

    @property
    def would_be_a_timeout(self) -> bool:
        """Whether ranks that are still stuck at the limit have hung."""
        return self.is_excusing or not self._since

    @property
    def limit(self) -> float:
        if StopReason.FAILURE in self._since:
            return self._since[StopReason.FAILURE] + self._grace
        if self.would_be_a_timeout:
            return max([self._deadline, *(at + self._grace for at in self._since.values())])
        limits = []
        for reason, at in self._since.items():
            at_the_latest = max(self._deadline, at + 5 * GRACE_SECONDS)
            limits.append(min(at + _SECONDS_FOR_THE_CAUSE[reason], at_the_latest))
        return max(limits)

    def seconds_used(self, now: float) -> float:
        return self._seconds - (self._deadline - now)

    def note(self, reason: StopReason, at: float) -> None:
        if not self._since:
            self.next_look = at + _FIRST_LOOK_SECONDS
        self._since.setdefault(reason, at)
        if StopReason.FAILURE in self._since:
            self.next_look = math.inf

    def stand_still(self, seconds: float) -> None:
        """Do not count this time, which a user has spent in the debugger, say."""
        self._deadline += seconds
        self._since = {reason: at + seconds for reason, at in self._since.items()}

    def only_wait(self, ranks: Mapping[int, RankState], now: float) -> bool:
        """Whether the stuck ranks have stood in the same calls for long enough to give up."""
        stuck = [state for state in ranks.values() if state.is_at_work]
        seen = [(state.stacks, state.calls[-1:], state.pending_calls) for state in stuck]
        if seen != self._last_seen:
            self._last_seen, self._unchanged_since = seen, now
        gap = max(now - min(self._since.values()), _FIRST_LOOK_SECONDS)
        self.next_look = now + min(gap, _LONGEST_GAP_SECONDS)
        # Several may be busy with each other, and one outside a blocking call with its own work.
        enough = GRACE_SECONDS
        if len(stuck) == 1 and stuck[0].stacks.collective:
            enough = self._grace
        return now - self._unchanged_since >= enough and excuses.all_wait(ranks)
